"""Workloads, the hardware's limit on each, and a load generator."""
