"""vLLM: its rules, its rank layout and its LoRA."""
