"""Everything known about a model and an engine before any tensor exists."""
