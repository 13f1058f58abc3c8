"""What is kept of a detection or an object. A stored format.

A mark is an int32: the label from bit 8 up, and below it the bits named here. A detection that has
matched also has an outcome, a byte for each threshold. Bit `size` of that says that it hit an
object of that range of sizes, and bit `IGNORED + size` that its match is ignored there.
"""

# Bits 0 to 3: whether its area is in each range. COCO's ranges hold both their ends.
ALL, SMALL, MEDIUM, LARGE = range(4)
RANGES = (0.0, 1e10), (0.0, 32.0**2), (32.0**2, 96.0**2), (96.0**2, 1e10)

# Whether it is among the best 1, the best 10, or all that the cap leaves, of its image and class.
BEST_1, BEST_10, KEPT = 16, 32, 64
MATCHED = 128
LABEL = 8
MOST_CLASSES = 2**20

IGNORED = 4
