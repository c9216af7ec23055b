"""Deciding what each step computes. Integers only."""
