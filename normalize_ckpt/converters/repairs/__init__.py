"""The repairs that any source gets."""
