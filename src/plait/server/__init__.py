"""The HTTP server: one module or package a protocol."""
