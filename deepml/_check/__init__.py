"""`deepml check`: whether a device gives the CPU's results, and how fast."""
