"""Writes a plan's files, and publishes them whole or not at all."""
