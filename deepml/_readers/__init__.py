"""Reads files into arrays, without torch and with no knowledge of metrics or reports.

Masks are listed, paired, read, put on one grid and decoded, in that order.
"""
