"""Adapters made by real PEFT, with every trainable value disturbed."""

import peft
import torch

from tests.support.models import randomize

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def lora(**settings):
    return peft.LoraConfig(**({"r": 4, "lora_alpha": 6, "target_modules": LINEAR} | settings))


def adapted(model, folder, config=None, seed=1, **saving):
    """Saves the adapter, and returns the live, unmerged model."""
    torch.manual_seed(seed)
    live = peft.get_peft_model(model, config or lora())
    randomize((name, p) for name, p in live.named_parameters() if p.requires_grad)
    live.save_pretrained(folder, **saving)
    return live.eval()
