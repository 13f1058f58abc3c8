"""Scores that count each connected part of a mask for itself."""
