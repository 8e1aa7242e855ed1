"""GGUF models, and the names and layout that GGUF adapters share with them."""
