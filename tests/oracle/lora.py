"""vLLM's own LoRA manager loads an adapter. What it would apply is then added to the weights.

That stands in for its Triton kernels, and shows what was skipped. For one rank only.
"""

from typing import Any
from unittest.mock import patch

import torch


def apply_adapter(model: Any, config: Any, folder: str) -> dict[str, torch.Tensor]:
    """Returns the change to each layer."""
    from vllm.config import set_current_vllm_config
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager

    with set_current_vllm_config(config), patch("vllm.lora.model_manager.get_punica_wrapper"):
        worker = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        worker.create_lora_manager(model, config)
        worker.add_adapter(LoRARequest("adapter", 1, folder))
    deltas = {}
    for name, layer in worker._adapter_manager.modules.items():
        downs, ups = layer.lora_a_stacked, layer.lora_b_stacked
        if isinstance(downs, tuple | list):
            weight = layer.base_layer.weight
            delta = torch.cat([up[0, 0] @ down[0, 0] for up, down in zip(ups, downs, strict=True)])
        elif name.endswith("lm_head"):
            name, weight, delta = "logits_processor", model.lm_head.weight, ups[0, 0] @ downs[0, 0]
        else:
            weight, delta = layer.base_layer.weight, downs[0] @ ups[0, 0].T
        rows = min(len(weight), len(delta))  # the rest is padding
        weight[:rows] += delta[:rows]
        deltas[name] = delta.contiguous()
        if name == "logits_processor" or hasattr(model.get_submodule(name), "base_layer"):
            model.set_submodule(name, layer.base_layer)
    return deltas
