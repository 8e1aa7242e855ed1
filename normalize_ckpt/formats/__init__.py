"""File formats: parse and validate headers, and say where the bytes are."""
