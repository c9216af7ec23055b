"""Runs transformers' own layers on plait's paged attention, for decoders that plait has no file for."""
