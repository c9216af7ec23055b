"""Running a step plan on the device."""
