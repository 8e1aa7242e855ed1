"""Quantized safetensors: which tensors are packed, and recipes that decode them."""
