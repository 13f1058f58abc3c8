"""Two folders of masks -> a report."""
