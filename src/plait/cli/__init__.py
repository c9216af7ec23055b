"""The plait command: argument parsing and printing only."""
