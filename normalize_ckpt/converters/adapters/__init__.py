"""Adapters: find them, read them, and fold them into a model's recipes."""

from normalize_ckpt.converters.adapters.adapter import Adapter
from normalize_ckpt.converters.adapters.sources import (
    declared_base,
    find_within,
    is_adapter,
    read_adapter,
)

__all__ = ["Adapter", "declared_base", "find_within", "is_adapter", "read_adapter"]
