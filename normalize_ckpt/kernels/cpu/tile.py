"""The merge keeps STRIP rows of PANEL sums in registers: twelve of AVX2's sixteen.

AVX-512 has room for WIDEST panels side by side. The tile's shape changes no result.
"""

STRIP, PANEL, WIDEST = 6, 16, 4
SQUARE = 8  # the side of a tile that is transposed in registers
MOST_PARTS = 8  # that a kernel is given
ENTRY = "kernel"  # its name
