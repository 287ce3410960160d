"""The limits of the integers that kernels multiply."""

LARGEST = 127
SMALLEST = -128
# An all-zero row still needs a scale that can be divided by.
SMALLEST_SCALE = 1e-30
# The widest product whose sum of codes fits an int32.
MAX_WIDTH = 2**17
