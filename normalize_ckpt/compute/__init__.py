"""Reads and computes values. This file imports nothing, so that `verify` needs no numpy."""
