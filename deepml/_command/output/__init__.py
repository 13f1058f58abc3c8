"""What a command shows of a report, and the files that it writes."""
