"""Jobs over files: reading, resuming, writing."""
