"""GGUF models, and the names and layout that GGUF adapters share with them."""

from normalize_ckpt.converters.gguf.adapter import decoded, permuted_heads, table_for
from normalize_ckpt.converters.gguf.files import models_in
from normalize_ckpt.converters.gguf.model import read_gguf_model

__all__ = ["decoded", "models_in", "permuted_heads", "read_gguf_model", "table_for"]
