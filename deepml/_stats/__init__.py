"""Intervals and tests of any score that can be computed under sample weights.

`resampling` scores a test set again and measures the spread. `intervals` turns that into our
interval, `textbook` has the methods that `method=` asks for, and `differences` compares two scores.
Nothing here knows of metrics. SciPy is imported where it is first needed.
"""
