"""Two folders of masks -> a report. Files are paired, read, aligned and decoded, in that order."""
