"""Tests between models: `compare` for two, and `table` for several."""
