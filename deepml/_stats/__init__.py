"""Intervals and tests of any score that is a function of one weight a sample.

`resampling` scores a test set again and measures the spread. `intervals` turns that into our
interval, `textbook` has the methods that `method=` asks for, and `differences` compares two scores.
Nothing here knows of metrics. SciPy is imported where it is first needed.
"""
