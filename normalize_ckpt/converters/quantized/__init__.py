"""Quantized safetensors: which tensors are packed, and recipes that decode them."""

from normalize_ckpt.converters.quantized.settle import settle_quantization

__all__ = ["settle_quantization"]
