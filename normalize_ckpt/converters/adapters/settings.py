"""adapter_config.json: what each field means for a merge."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from normalize_ckpt.converters.adapters.module_patterns import AFTER_A_DOT, AT_THE_END, PatternKeys
from normalize_ckpt.diagnostics import Diagnostics
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings import adapter_keys as keys
from normalize_ckpt.mappings.files import ADAPTER_CONFIG
from normalize_ckpt.model import Config
from normalize_ckpt.patterns import Matcher

NAME = ADAPTER_CONFIG
THROUGH_PEFT = "merge it with PEFT's merge_and_unload, and convert the result"
OWN_KINDS = ("LORA", "TRAINABLE_TOKENS")
# The other types that are merged, through PEFT, and how the names of their tensors start.
OTHER_KINDS = {"IA3": "ia3_", "LOHA": "hada_", "LOKR": "lokr_", "OFT": "oft_"}
PATTERNS = {"rank_pattern": "r", "alpha_pattern": "lora_alpha"}  # and the default of each
Version = tuple[int, ...]
# PEFT writes all its keys, set or not, so a config that has no version shows its age by them.
ALWAYS_WRITTEN = {"inference_mode", "init_lora_weights", "modules_to_save"}
SINCE_0_14, SINCE_0_15 = {"lora_bias", "exclude_modules"}, "corda_config"


class AdapterSettings:
    """`trainer` is set where the fields were translated from its own. It may say that only so many
    `last_layers` were adapted.
    """

    last_layers: object = None

    def __init__(self, path: Path, fields: Config, trainer: str = "") -> None:
        self.path, self.written, self.trainer = path, fields, trainer
        self.fields = {key: value for key, value in fields.items() if value is not None}
        for key, types in keys.READ.items():
            if key in self.fields and type(self.fields[key]) not in types:
                raise self.invalid(key)
        for key in keys.LISTS_OF_NAMES:
            if not all(isinstance(name, str) for name in self.get(key, ())):
                raise self.invalid(key)
        self.kind = self.get("peft_type", "LORA").upper()

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields.get(key, default)

    def invalid(self, key: str) -> InputError:
        found = f"is {self.fields[key]!r}" if key in self.fields else "is missing"
        return InputError(f"{self.path}: {key} {found}", "set it to the value used in training")

    @cached_property
    def version(self) -> Version | None:
        """Of the PEFT that wrote this, or of one that computes alike. None if no PEFT did."""
        if match := re.match(r"(\d{1,4})\.(\d{1,4})\.?(\d{0,4})", self.get("peft_version", "")):
            return tuple(int(number or 0) for number in match.groups())
        if not self.written.keys() >= ALWAYS_WRITTEN:
            return None
        if not self.written.keys() & SINCE_0_14:
            return 0, 13
        return (0, 17) if SINCE_0_15 in self.written else (0, 14)

    def require_supported(self) -> None:
        if self.kind not in (*OWN_KINDS, *OTHER_KINDS):
            message = f"{self.path}: the peft_type {self.kind} is not supported"
            raise InputError(message, f"if it has weights to merge, {THROUGH_PEFT}")
        for key, why in keys.NEVER_MERGEABLE.items():
            if self.get(key):
                fix = "serve the base model, and load the adapter at run time"
                raise InputError(f"{self.path} sets {key}: {why}, so it cannot be merged", fix)

    def require_mergeable(self, log: Diagnostics, residual_base: bool) -> None:
        if self.kind in OTHER_KINDS:
            return
        start = self.get("init_lora_weights")
        method = start.lower() if isinstance(start, str) else start
        residual = str(method).startswith(keys.RESIDUAL_STARTS)
        known = residual or method in keys.PLAIN_STARTS
        self.report_unknown(log, keys.LORA | {"init_lora_weights": keys.ANY if known else ()})
        if residual and not residual_base:
            raise InputError(
                f"{self.path}: init_lora_weights {start} changed the base model before training, "
                "so merging the adapter into the original base would be wrong",
                "give the residual base model and pass --residual-base, or save the adapter with "
                "PEFT's path_initial_model_for_weight_conversion",
            )

    def report_unknown(self, log: Diagnostics, table: Mapping[str, Any]) -> None:
        """Each release of PEFT adds keys, and writes them as null or false when they are unused."""
        unknown = dict(keys.unlisted(self.written, table))
        idle = [k for k, value in unknown.items() if value is False or value in (None, "", [], {})]
        if active := [key for key in unknown if key not in idle]:
            told = some((f"{key} to {unknown[key]!r:.60}" for key in active), 10)
            wrong = f"{self.path} sets {told}, whose effect on the adapter's output is unknown"
            log.refuse_unless_allowed("adapter-setting-unknown", wrong, THROUGH_PEFT, active)
        # PEFT took any word for a task, and wrapped the model as it does for none.
        idle += ["task_type"] * (self.get("task_type") not in (None, *keys.TASK_TYPES))
        if idle:
            message = f"ignored {some(idle, 10)} in {self.path.name}: unknown, but not in use"
            log.note("adapter-setting-ignored", message, idle)

    def scale(self, module: str, rank: int) -> float:
        """For a module whose tensors have this rank."""
        declared, alpha = self.rank_and_alpha(module, self.version)
        if declared not in (None, rank):
            message = f"{self.path} gives {module} rank {declared}, but its tensors have {rank}"
            raise InputError(message, "use the config that was saved with these tensors")
        if type(alpha) not in (int, float) or not 0 < abs(alpha) < 1e38:
            found = "missing" if alpha is None else alpha
            message = f"{self.path}: lora_alpha is {found}, so {module} has no usable scale"
            raise InputError(message, f"set lora_alpha in {NAME} to the value used in training")
        return float(alpha / (math.sqrt(rank) if self.get("use_rslora") else rank))

    def rank_and_alpha(self, module: str, version: Version | None, form: str = "") -> list[Any]:
        """As this release of PEFT finds them, or with None as the newest does."""
        form = form or (AFTER_A_DOT if version and version < (0, 15) else AT_THE_END)
        found = [self._keys[setting].first(module, form) for setting in PATTERNS]
        if version and version < (0, 14):  # the first key of either table was looked up in both
            found = [found[0] or found[1]] * 2
        return [
            self.get(setting, {}).get(key or module, self.get(default))
            for (setting, default), key in zip(PATTERNS.items(), found, strict=True)
        ]

    @cached_property
    def _keys(self) -> dict[str, PatternKeys]:
        return {k: PatternKeys(self.get(k, ()), Matcher(f"{self.path}: {k}")) for k in PATTERNS}

    def saves_apart(self, name: str) -> bool:
        """Whether this tensor was trained as a copy, which leaves the weight tied to it alone."""
        module = name.rpartition(".")[0]
        listed = any(map(module.endswith, self.get("modules_to_save", ())))
        return listed and not self.get("ensure_weight_tying")
