"""Drafting tokens, and keeping those that the target would have chosen."""
