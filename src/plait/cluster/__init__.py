"""Replicas and batch jobs on Ray, which is an optional extra."""
