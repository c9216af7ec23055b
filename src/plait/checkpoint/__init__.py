"""Finding, checking and streaming weights."""
