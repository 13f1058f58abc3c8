"""Intervals and tests of a score that is a function of one weight a sample.

Nothing here knows of metrics. SciPy is imported where it is first needed.
"""
