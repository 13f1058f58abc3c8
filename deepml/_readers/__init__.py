"""Files -> arrays. This knows no metric and no report, and does without torch.

Masks are listed, paired, read, put on one grid and decoded, in that order.
"""
