"""What lives on the device between steps, and what a layer is told about the current one."""
