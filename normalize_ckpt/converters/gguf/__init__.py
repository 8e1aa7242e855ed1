"""GGUF models, and the names and layout that GGUF adapters share with them."""

from normalize_ckpt.converters.gguf.adapter import decoded, permuted_heads, table_for

__all__ = ["decoded", "permuted_heads", "table_for"]
