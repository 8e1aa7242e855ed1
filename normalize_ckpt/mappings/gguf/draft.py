"""A config in the making: what a GGUF file records, what is assumed, and what is still unread."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from normalize_ckpt.errors import InputError
from normalize_ckpt.layout import Shape
from normalize_ckpt.model import Config

USE_BASE = "pass --base with the folder of the original model's config and tokenizer"
USE_ORIGINAL = "convert the original Hugging Face checkpoint instead"
SCALING = "rope_scaling."
# Keys with these endings hold whole numbers.
WHOLE = ("count", "count_kv", "length", "length_mla", "rank", "size", "kernel", "window")


def under(prefix: str, entries: Mapping[str, Any]) -> Config:
    """The entries whose keys have this prefix, without it."""
    return {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}


class Draft:
    """Settings are flat, as in `rope_scaling.factor`. So is `base`, the config that --base gave.

    `floats` reads a short tensor that is really a setting, and takes it out of the file.
    """

    def __init__(
        self,
        path: Path,
        metadata: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        floats: Callable[[str], list[float]],
        base: Config,
    ) -> None:
        self.path, self.shapes, self.floats, self.base = path, shapes, floats, base
        self.prefix = f"{metadata['general.architecture']}."
        self.unread = under(self.prefix, metadata)
        self.recorded: Config = {}
        self.assumed: Config = {}

    def __getitem__(self, name: str) -> Any:
        return self.recorded[name] if name in self.recorded else self.assumed[name]

    def number(self, key: str, default: Any = None, zero: bool = False) -> Any:
        """A key's value, which counts as read from now on. Without a default it is required."""
        if key not in self.unread and default is not None:
            return default
        value = self.unread.pop(key, "missing")
        if isinstance(value, list) and len(set(value)) == 1:  # the same for every layer
            value = value[0]
        whole = key.endswith(WHOLE)
        kinds = (int,) if whole else (int, float)
        if type(value) in kinds and (0 < value < math.inf or (zero and not value)):
            return value
        wanted = f"is {value}; expected a positive {'integer' if whole else 'number'}"
        raise self.refusal(key, wanted, USE_BASE if value == "missing" else USE_ORIGINAL)

    def read(self, key: str, name: str, assume: Any = None) -> None:
        """A key that the file lacks is assumed, or else taken from the base."""
        if key not in self.unread and assume is not None:
            self.assumed[name] = assume
            return
        if self.base.get(name) is not None:
            self.unread.setdefault(key, self.base[name])
        self.recorded[name] = self.number(key)

    def refusal(self, key: str, problem: str, fix: str = USE_ORIGINAL) -> InputError:
        return InputError(f"{self.path}: {self.prefix}{key} {problem}", fix)

    def config(self) -> Config:
        """With the RoPE settings in the spelling that transformers 4 and 5 both read."""
        flat = self.assumed | self.recorded
        config = {name: value for name, value in flat.items() if not name.startswith(SCALING)}
        scaling = under(SCALING, flat)
        if scaling.get("rope_type") == "longrope":  # Phi-3 in transformers 4 takes no other name
            scaling["type"] = scaling.pop("rope_type")
        if scaling and scaling != {"rope_type": "default"}:
            config["rope_scaling"] = scaling
        return config
