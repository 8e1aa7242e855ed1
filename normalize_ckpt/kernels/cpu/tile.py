"""The merge keeps STRIP rows of PANEL sums in registers: twelve of AVX2's sixteen."""

STRIP, PANEL = 6, 16
