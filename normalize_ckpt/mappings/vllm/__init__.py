"""How vLLM divides a model among its GPUs, and what it calls the parts."""
