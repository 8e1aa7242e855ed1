"""The changes that a user asks for."""
