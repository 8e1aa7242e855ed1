"""Tinker's adapters: PEFT's files and settings, with the service's own names for some modules."""

import re

from normalize_ckpt.converters.adapters.adapter import PREFIX, Adapter
from normalize_ckpt.converters.repairs.names import renamed
from normalize_ckpt.mappings.names import canonical_name, head_of
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Tensor

OWN = re.compile(
    r"(?!.*vision_tower)"
    r"(.*\.(?:unembed_tokens|experts\.w[123]|in_proj_[qkv]|mixer\.x_proj|layers\.\d+\.attn\.._proj))"
    r"\.lora_A\.weight"
)
EXPERTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
UNGATED = ("nemotron_h",)  # its w1 is the up projection, and its w3 is empty


def is_own(adapter: Adapter, model: Model) -> bool:
    """Without those names, or on a base that has them, it is an ordinary PEFT adapter."""
    modules = [match[1] for key in adapter.keys if (match := OWN.fullmatch(key))]
    known = {canonical_name(name, model.model_type) for name in model.weights} if modules else ()
    names = (f"{module.removeprefix(PREFIX)}.weight" for module in modules)
    return any(canonical_name(name, model.model_type) not in known for name in names)


def as_peft(adapter: Adapter, model: Model, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied head is changed alone, as in training. The merge then unties it."""
    head = (head_of(model) or "lm_head").removesuffix(".weight")
    experts = EXPERTS | ({"w1": "up_proj", "w3": "w3"} if model.model_type in UNGATED else {})

    def rule(key: str) -> str:
        key = re.sub(r"(?<=\.experts\.)w[123](?=\.)", lambda match: experts[match[0]], key)
        key = re.sub(r"(?<=\d)\.attn\.", ".self_attn.", key)
        _, unembeds, rest = key.partition(".unembed_tokens.")
        return f"{head}.{rest}" if unembeds else key

    kept = {key: tensor for key, tensor in tensors.items() if tensor.size or ".w3." not in key}
    return renamed(adapter.path, kept, rule, "without Tinker's names")
