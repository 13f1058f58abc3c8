"""Each kind of input to `deepml score`. Its `study` feeds a report, and says what to show of it."""
