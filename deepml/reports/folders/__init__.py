"""Scores two folders of masks into a report."""
