"""Plain data that passes between the parts of the engine, and between processes."""
