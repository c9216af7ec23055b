"""The step loop, and the callers' side of it."""
