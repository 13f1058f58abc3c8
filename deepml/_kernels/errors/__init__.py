"""Sums of errors."""
