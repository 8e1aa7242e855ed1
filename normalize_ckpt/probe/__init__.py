"""Runs in the engine's interpreter, and is the only code that touches vLLM's internals.

Of this package it may import only what needs nothing but the standard library.
"""
