"""adapter_config.json: what each field means for a merge."""

import math
import re
from pathlib import Path
from typing import Any

from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.files import ADAPTER_CONFIG
from normalize_ckpt.model import Config

NAME = ADAPTER_CONFIG
THROUGH_PEFT = "merge it with PEFT's merge_and_unload, and convert the result"
# Field: the types that it may have, where it is set.
READ: dict[str, tuple[type, ...]] = {
    "r": (int,), "lora_alpha": (int, float), "use_rslora": (bool,), "use_dora": (bool,),
    "rank_pattern": (dict,), "alpha_pattern": (dict,), "init_lora_weights": (bool, str),
    "modules_to_save": (list,), "trainable_token_indices": (list, dict), "task_type": (str,),
    "layer_replication": (list,), "target_parameters": (list,), "target_modules": (list, str),
    "base_model_name_or_path": (str,), "revision": (str,), "peft_version": (str,),
    "peft_type": (str,), "ensure_weight_tying": (bool,), "token_indices": (list,),
}  # fmt: skip
# These affect only training, or which tensors were saved.
IGNORED = {
    "auto_mapping", "bias", "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode",
    "layers_pattern", "layers_to_transform", "lora_bias", "lora_dropout", "megatron_config",
    "megatron_core", "merge_weights", "qalora_group_size", "runtime_config", "init_weights",
}  # fmt: skip
OWN_KINDS = ("LORA", "TRAINABLE_TOKENS")
# The other types that are merged, through PEFT, and how the names of their tensors start.
OTHER_KINDS = {"IA3": "ia3_", "LOHA": "hada_", "LOKR": "lokr_", "OFT": "oft_"}
NEVER_MERGEABLE = {
    "alora_invocation_tokens": "an aLoRA adapter applies only after its invocation tokens",
    "arrow_config": "Arrow chooses among adapters for each token",
}
PLAIN_STARTS = (None, True, False, "gaussian", "orthogonal", "eva", "mica", "nora")
# Methods that take a part out of the base before training.
RESIDUAL_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
RESIDUAL_FIELDS = {"corda_config", "astra_config", "loftq_config", "lora_ga_config"}


class AdapterSettings:
    def __init__(self, path: Path, fields: Config) -> None:
        self.path, self.fields = path, {k: v for k, v in fields.items() if v is not None}
        for key, types in READ.items():
            if key in self.fields and type(self.fields[key]) not in types:
                raise self.invalid(key)
        self.kind = self.get("peft_type", "LORA").upper()

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields.get(key, default)

    def invalid(self, key: str) -> InputError:
        found = f"is {self.fields[key]!r}" if key in self.fields else "is missing"
        return InputError(f"{self.path}: {key} {found}", "set it to the value used in training")

    def require_mergeable(self, residual_base: bool) -> None:
        if self.kind in OTHER_KINDS:
            return
        if self.kind not in OWN_KINDS:
            message = f"{self.path}: the peft_type {self.kind} is not supported"
            raise InputError(message, f"if it has weights to merge, {THROUGH_PEFT}")
        for key, why in NEVER_MERGEABLE.items():
            if self.get(key):
                fix = "serve the base model, and load the adapter at run time"
                raise InputError(f"{self.path} sets {key}: {why}, so it cannot be merged", fix)
        known = READ.keys() | IGNORED | RESIDUAL_FIELDS
        if unknown := [key for key, value in self.fields.items() if value and key not in known]:
            message = f"{self.path} sets {some(unknown)}, whose effect on a merge is unknown"
            raise InputError(message, THROUGH_PEFT)
        if (start := self.get("init_lora_weights")) in PLAIN_STARTS:
            return
        if not start.lower().startswith(RESIDUAL_STARTS):
            raise InputError(f"{self.path}: init_lora_weights {start} is unknown", THROUGH_PEFT)
        if not residual_base:
            raise InputError(
                f"{self.path}: init_lora_weights {start} changed the base model before training, "
                "so merging the adapter into the original base would be wrong",
                "give the residual base model and pass --residual-base, or save the adapter with "
                "PEFT's path_initial_model_for_weight_conversion",
            )

    def scale(self, module: str, rank: int) -> float:
        """For a module whose tensors have this rank."""
        if (declared := self._for_module("r", "rank_pattern", module, rank)) != rank:
            message = f"{self.path} gives {module} rank {declared}, but its tensors have {rank}"
            raise InputError(message, "use the config that was saved with these tensors")
        alpha = self._for_module("lora_alpha", "alpha_pattern", module, None)
        if type(alpha) not in (int, float) or not alpha or not math.isfinite(alpha):
            found = "missing" if alpha is None else alpha
            message = f"{self.path}: lora_alpha is {found}, so {module} has no usable scale"
            raise InputError(message, f"set lora_alpha in {NAME} to the value used in training")
        return float(alpha / (math.sqrt(rank) if self.get("use_rslora") else rank))

    def _for_module(self, key: str, patterns: str, module: str, default: Any) -> Any:
        """As in PEFT, the first pattern that matches the end of the path wins."""
        try:
            for pattern, value in self.get(patterns, {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
        except re.error as error:
            raise self.invalid(patterns) from error
        return self.get(key, default)

    def saves_apart(self, name: str) -> bool:
        """Whether this tensor was trained as a copy, which leaves the weight tied to it alone."""
        module = name.rpartition(".")[0]
        listed = any(module.endswith(str(end)) for end in self.get("modules_to_save", ()))
        return listed and not self.get("ensure_weight_tying")
