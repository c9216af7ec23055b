"""Accounting for the arena: slabs, pages and the prefix tree. Integers only."""
