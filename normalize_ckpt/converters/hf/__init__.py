"""Hugging Face folders: weights, config and side files."""
