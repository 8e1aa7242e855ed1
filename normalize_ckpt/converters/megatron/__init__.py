"""Megatron-Core's torch_dist checkpoints."""
