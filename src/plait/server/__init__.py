"""The HTTP server: one module a protocol."""
