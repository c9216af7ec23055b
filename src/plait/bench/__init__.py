"""Workloads, and the hardware's limit on each."""
