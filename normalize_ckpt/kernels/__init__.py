"""Decode, merge and cast: one interface (`device`), with a CPU and a CUDA back end."""
