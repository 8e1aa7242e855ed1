"""An adapter's tensors, sorted by what they do."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from normalize_ckpt.converters.adapters.settings import OTHER_KINDS, THROUGH_PEFT, AdapterSettings
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.model import Source
from normalize_ckpt.tensors import Tensor

PREFIX = "base_model.model."
# A whole state dict has the adapter's name in each key; a saved adapter does not.
NAMED = r"(?:\.(?P<adapter>(?!weight$|bias$)[^.]+))?"
ROLES = {
    role: re.compile(rf"(?P<module>.+)\.{suffix}")
    for role, suffix in {
        "down": rf"lora_A{NAMED}\.weight",
        "up": rf"lora_B{NAMED}\.weight",
        "bias": rf"lora_B{NAMED}\.bias",
        "embedding down": rf"lora_embedding_A{NAMED}",
        "embedding up": rf"lora_embedding_B{NAMED}",
        "magnitude": rf"lora_magnitude_vector{NAMED}(?:\.weight)?",
        "tokens": rf"(?:token_adapter\.)?trainable_tokens_delta{NAMED}",
    }.items()
}
TORCHTUNE_ROLES = {
    role: re.compile(rf"(?P<module>.+)\.{suffix}{NAMED}")
    for role, suffix in {
        "down": r"lora_a\.weight",
        "up": r"lora_b\.weight",
        "magnitude": "magnitude",
    }.items()
}
# VeLoRA and MonteCLoRA use these only while they train.
TRAINING_ONLY = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
TRAINED_COPY = re.compile(rf"\.modules_to_save{NAMED}(?=\.)")
FROZEN = re.compile(r"\.(?:base_layer|original_module|token_adapter)(?=\.)")
Factors = dict[str, Tensor]  # by role


@dataclass
class Adapter:
    """`modules` holds low-rank factors by module path; `whole` holds tensors saved entire.

    `keys` are the names as they are stored, if they are in a file of the adapter's own.
    `trained_as` has the paths that a trainer gave the modules. An engine would apply the stored
    adapter to the `misscaled` modules with another scale than the training did. `trainer` is set
    where the stored names are that trainer's own, which neither PEFT nor an engine follows.
    """

    source: Source
    settings: AdapterSettings
    weight: float = 1.0
    modules: dict[str, Factors] = field(default_factory=dict)
    whole: dict[str, Tensor] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)
    trained_as: dict[str, str] = field(default_factory=dict)
    misscaled: list[str] = field(default_factory=list)
    from_torchtune: bool = False
    trainer: str = ""

    @property
    def path(self) -> Path:
        return self.source.path

    def scale(self, module: str, rank: int, parameter: str = "") -> float:
        """`parameter` starts with a dot. It is given where PEFT's patterns see its name too."""
        path = self.trained_as.get(module, module) + parameter
        return self.weight * self.settings.scale(path, rank)

    def add(self, tensors: dict[str, Tensor]) -> None:
        self.settings.require_supported()
        self.from_torchtune = any(key.endswith(".lora_a.weight") for key in tensors)
        modules: defaultdict[str, Factors] = defaultdict(dict)
        names, trained = set(), {}
        start = OTHER_KINDS.get(self.settings.kind)
        for key, tensor in tensors.items():
            key = key.removeprefix(PREFIX)
            if start and f".{start}" in key:
                module, _, rest = key.partition(f".{start}")
                modules[module][start + rest] = tensor
            elif found := role_of(key, TORCHTUNE_ROLES if self.from_torchtune else ROLES):
                role, match = found
                names.add(match["adapter"])
                modules[match["module"].replace(".token_adapter", "")][role] = tensor
            elif copy := TRAINED_COPY.search(key):
                names.add(copy["adapter"])
                trained[TRAINED_COPY.sub("", key, 1)] = tensor
            elif TRAINING_ONLY.search(key):
                continue
            elif ".lora_" in key:
                raise InputError(f"{self.path}: unknown LoRA tensor {key}", THROUGH_PEFT)
            else:
                self.whole[FROZEN.sub("", key)] = tensor
        if len(names := names - {None}) > 1:
            message = f"{self.path} holds several adapters: {some(sorted(names))}"
            fix = "save each with PEFT's save_pretrained, and pass it to --lora"
            raise InputError(message, fix)
        if self.from_torchtune:  # its config does not say
            self.settings.fields["use_dora"] = any("magnitude" in f for f in modules.values())
        self.modules |= modules
        self.whole |= trained


def role_of(
    key: str, roles: dict[str, re.Pattern[str]] = ROLES
) -> tuple[str, re.Match[str]] | None:
    if "lora_" in key or "trainable_tokens" in key or "magnitude" in key:  # spares most names
        for role, pattern in roles.items():
            if match := pattern.fullmatch(key):
                return role, match
    return None
