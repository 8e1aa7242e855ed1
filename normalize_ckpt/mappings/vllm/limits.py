"""What vLLM cannot do with a quantized model, and what our tables do not know that it does."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.architectures import Architecture, Axis, Row
from normalize_ckpt.mappings.packings import (
    WHOLE,
    Packing,
    is_matrix,
    multiples,
    only_scheme,
    packing_of,
    settings_of,
    stored_patterns,
)
from normalize_ckpt.mappings.vllm.classes import class_of
from normalize_ckpt.mappings.vllm.model_class import NEWEST_LAYOUT, ModelClass, Series, latest
from normalize_ckpt.mappings.vllm.quantized import METHODS, WHOLE_GATES_SINCE, Holding, refinement
from normalize_ckpt.mappings.vllm.splits import outputs_of, shares_of
from normalize_ckpt.model import Config
from normalize_ckpt.parallel import Parallel

MARLIN_GROUPS = (WHOLE, 32, 64, 128)
# These are by model type, which may be followed by a method or by the form of its scales.
UNPROVED = ("gpt2", "gpt_oss", "chameleon")
PROVED_LATER, PROVED_SINCE = ("nemotron_h", "llama4 awq", "llama4_text awq"), (0, 28)
# vLLM's default loader has failed on these, though their tensors were right.
DOUBTED = (
    "granitemoehybrid",
    "gemma4 gptq",
    "gemma4_text gptq",
    "minimax_m2 gptq",
    "mistral3 weight_scale_inv",
)
MISGUESSES = ("glm4", "qwen3_moe")
QUANTIZES_ROUTERS = ("qwen3_moe", "qwen3_vl_moe")
OWN_SCALE_NAMES = ("mistral3", "deepseek_v4")
# The classes that are known to apply the config's method to their towers, or not to.
QUANTIZES_TOWER = (
    "mistral3",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma4 compressed-tensors",
)
PLAIN_TOWER = ("llama4", "kimi_k25 compressed-tensors")
LOOKED_UP = ("vocab", "layer_vocab", "positions")  # the axes of embeddings, and of the head
# Mistral's patch merger, DeepSeek V4's compressors, and the weights of an indexer's heads.
NEVER_QUANTIZED = r"merging_layer|compressor\.|indexer\.weights_proj"
ONLY_FP8 = r"indexer\.wk\."


class SplitGroup(NamedTuple):
    """A rank's `share` of an axis is no whole number of what quantization keeps `together`."""

    axis: Axis
    share: int
    together: int


class Quantized:
    """A model whose format has a table."""

    def __init__(self, architecture: Architecture, packing: Packing) -> None:
        self.architecture, self.packing = architecture, packing

    @cached_property
    def _patterns(self) -> list[Row]:
        return list(stored_patterns(self.architecture))

    @cached_property
    def _kinds(self) -> list[Row]:
        """With one expert of each layer to stand for those that are stored like it."""
        return [row for pattern in self._patterns for row in pattern.expanded(1)]

    @cached_property
    def _variants(self) -> list[Row]:
        """A component of each stem and stored type."""
        weights, found = self.architecture.model.weights, dict[object, Row]()
        for row in filter(lambda row: row.part, self._patterns):
            last = {weights[name].dtype: name for name in row.names if name in weights}
            found |= {(row.stem, dtype): row._replace(name=name) for dtype, name in last.items()}
        return list(found.values())

    @cached_property
    def _absent(self) -> set[str]:
        weights = self.architecture.model.weights
        return {name for row in self._patterns for name in row.names if name not in weights}

    @cached_property
    def _multiples(self) -> dict[str, int]:
        return multiples(self._patterns)

    @staticmethod
    def of(architecture: Architecture | None) -> "Quantized | None":
        packing = architecture and packing_of(architecture.model)
        return Quantized(architecture, packing) if architecture and packing else None

    def is_among(self, table: Collection[str]) -> bool:
        kind, forms = (
            self.architecture.family.model_type,
            (self.packing.method, *self.packing.parts),
        )
        return any(key in table for key in (kind, *(f"{kind} {form}" for form in forms)))

    def _is_quantizable(self, row: Row) -> bool:
        """Whether it is a plain weight that vLLM might want quantized."""
        if row.part or not is_matrix(row) or row.axes[0] in LOOKED_UP or not self.packing.parts:
            return False
        return not is_built_plain(row.stem, self.packing.form == "float8")

    def cuts(self, parallel: Parallel, series: Series) -> Iterator[SplitGroup]:
        """Those that vLLM refuses."""
        if self.packing.method == "mxfp4":  # it deals out whole groups, and pads the last rank
            return
        axes = self.architecture.axes
        for name, share in shares_of(axes, parallel, 0).items():
            together = self._multiples.get(name, 1)
            cut = share and share.room % together and share.room < axes[name].size
            refined = name == "expert" and self._refined(parallel, series)
            whole = name == "value_heads" and self.has_whole_gates(series)
            if share and cut and not refined and not whole:
                yield SplitGroup(axes[name], share.room, together)

    def misplaces_states(self, parallel: Parallel) -> bool:
        """Where ranks share Mamba's one group, vLLM reorders only a `weight` and its row scales."""
        states, packing = self.architecture.axes.get("states"), self.packing
        by_row = "weight" in packing.parts and packing.block <= 1
        if not states or states.units > 1 or parallel.tp == 1 or by_row:
            return False
        return any(row.part and "states" in "".join(row.axes) for row in self._kinds)

    def has_whole_gates(self, series: Series) -> bool:
        since = WHOLE_GATES_SINCE.get(self.packing.method)
        return bool(since and series >= since) and "value_heads" in self.architecture.axes

    def mixed(self, model_class: ModelClass, also_decoded: bool = False) -> tuple[str, str] | None:
        """A quantized module and a plain one that vLLM would fuse.

        With one that is never quantized that is no fault: the default loader decodes the other.
        """
        renamed = cache(model_class.renamed)
        fused: defaultdict[object, dict[bool, str]] = defaultdict(dict)
        for row in self._kinds:
            if row.part or (is_matrix if also_decoded else self._is_quantizable)(row):
                stem = renamed(row.stem.rpartition(".")[0] + ".weight")
                fused[stem, row.layer].setdefault(bool(row.part), row.name.rpartition(".")[0])
        return next(((own[True], own[False]) for own in fused.values() if len(own) > 1), None)

    def expected(self) -> Iterator[str]:
        """The plain modules that vLLM builds as quantized ones, unless the config exempts them."""
        routers = self.is_among(QUANTIZES_ROUTERS)
        for row in filter(self._is_quantizable, self._kinds):
            if not row.visual and (routers or not _is_router(row)):
                yield row.name.removesuffix(".weight")

    def is_misguessed(self, series: Series) -> bool:
        """Whether vLLM, given no list of modules, takes some quantized ones for plain."""
        settings = settings_of(self.architecture.model)
        if self.packing.method == "awq" and not settings.get("modules_to_not_convert"):
            # It exempts all that is within a module with a plain tensor, such as Mamba's A_log.
            rows = [row for row in self._kinds if not row.of_experts]
            bare = (r for r in rows if not r.part and not r.name.endswith((".weight", ".bias")))
            exempt = tuple(row.name.rpartition(".")[0] + "." for row in bare)
            return any(row.part and row.name.startswith(exempt) for row in rows)
        known = self.is_among(MISGUESSES) and series >= NEWEST_LAYOUT
        guessed = self.packing.method == "gptq" and not settings.get("modules_in_block_to_quantize")
        return known and guessed and "ffn" in self.architecture.axes

    def towers(self, surely: bool) -> Iterator[str]:
        """Their plain matrices that vLLM `surely` builds as quantized ones, or else perhaps."""
        known = self.is_among(QUANTIZES_TOWER), self.is_among(PLAIN_TOWER)
        for row in self._kinds if (known[0] if surely else not any(known)) else ():
            if row.visual and (surely or row.layer is not None) and self._is_quantizable(row):
                yield row.name.removesuffix(".weight")

    def holding(self, parallel: Parallel, series: Series) -> Holding | None:
        if not (methods := METHODS.get((self.packing.method, self.packing.form))):
            return None
        return Holding(self.packing, latest(methods, series), self._refined(parallel, series))

    def unknown(self, parallel: Parallel, series: Series, dtype: DType) -> Iterator[str]:
        """What it has that the tables have not been held against."""
        packing, model = self.packing, self.architecture.model
        if not (holding := self.holding(parallel, series)):
            yield f"{packing.method} with codes of {packing.form}"
            return
        if dtype is DType.F32:
            yield "quantized weights in a float32 model"
        if setting := _unusual_setting(packing, settings_of(model)):
            yield f"{packing.method} with this {setting}"
        if self.is_among(UNPROVED + DOUBTED + PROVED_LATER * (series < PROVED_SINCE)):
            yield f"{model.architecture} in this form of {packing.method}"
        if (own := class_of(self.architecture, series)) and (pair := self.mixed(own, True)):
            yield f"a quantized {pair[0]}, which vLLM decodes as it loads"
        if own and own.by_layer and not own.unused and any(self.architecture.omitted()):
            yield "a quantized model without K and V in its KV-shared layers"
        if "expert" in self.architecture.axes:
            yield from self._unknown_experts(holding, parallel)
        for row in self._variants:
            if what := self._unknown_part(holding, row):
                yield f"{row.name}, {what}"
        idle = [part for part, held in holding.method.linear.items() if held.even_idle]
        parts = (row for row in self._patterns if row.part and idle)
        names = {n.removesuffix(r.part) + part for r in parts for n in r.names for part in idle}
        if absent := sorted(self._absent | (names - model.weights.keys())):
            yield f"a quantized model that does not have {some(absent)} under that name"

    def lost(self, ignored: list[str]) -> list[str]:
        """Those among the weights in no rank file that vLLM's default loader might have used."""
        unknown = set(ignored).difference(*(row.names for row in self._patterns))
        return [
            name for name in ignored if name in unknown and not self.architecture.is_spare(name)
        ]

    def _refined(self, parallel: Parallel, series: Series) -> int:
        share = shares_of(self.architecture.axes, parallel, 0).get("expert")
        unit = self._multiples.get("expert", 1)
        if not share or not share.room % unit or self.architecture.size("expert") % unit:
            return 0
        return refinement(self.packing, series, share.room, self.architecture.size("hidden"))

    def _unknown_experts(self, holding: Holding, parallel: Parallel) -> Iterator[str]:
        packing, share = self.packing, shares_of(self.architecture.axes, parallel, 0)["expert"]
        assert share
        if not holding.method.experts or packing.experts:
            yield f"experts in this form of {packing.method}"
        if plain := [row.name for row in self._kinds if row.of_experts and not row.part]:
            yield f"a quantized model in which {some(plain)} are unquantized"
        # Where Marlin's kernel does not fit, vLLM holds these experts in another form.
        marlin = packing.method in ("gptq", "awq")
        unit = max(64, packing.group) if marlin else self._multiples.get("expert", 1)
        if marlin and self.architecture.size("hidden") % 128:
            yield f"{packing.method} experts with a hidden size that is no multiple of 128"
        if share.room % unit and (marlin or not holding.refined):
            whole = "" if parallel.ep else "; with --ep each rank has whole experts"
            yield f"{packing.method} experts that are {share.room} wide on each rank{whole}"
        if packing.form == "int8" and "input_scale" in _needed(packing):
            yield "int8 experts with static activations"

    def _unknown_part(self, holding: Holding, row: Row) -> str | None:
        weight = self.architecture.model.weights[row.name]
        if row.visual or row.layer is None or _is_router(row):
            return "since lm_head, routers and vision towers are known only unquantized"
        if self.packing.parts_of(row)[row.part].idle:
            return None
        if not (held := holding.held(row)):
            return "which only some schemes have"
        cast = weight.dtype in FLOATS or row.part == "weight_shape"
        if weight.dtype is not held.dtype and not cast:
            return f"which is {weight.dtype.label}"
        # A block may be short, but only the last of those that are fused.
        for spelled, divisor in zip(row.axes, row.divisors, strict=True):
            sizes = [self.architecture.size(axis) for axis in outputs_of(spelled)]
            short = self.packing.block > 1 and len(sizes) == 1
            if divisor > 1 and not short and any(size % divisor for size in sizes):
                return "whose last group is short"
        return None


def is_built_plain(weight: str, fp8: bool) -> bool:
    return bool(re.search(NEVER_QUANTIZED, weight) or (not fp8 and re.search(ONLY_FP8, weight)))


def _is_router(row: Row) -> bool:
    return "experts" in row.axes or "1" in row.axes


def _needed(packing: Packing) -> set[str]:
    return {name for name, part in packing.parts.items() if not part.idle}


def _unusual_setting(packing: Packing, settings: Config) -> str | None:
    """One that makes vLLM choose another class or kernel than those that the table describes."""
    own, weights, inputs = only_scheme(settings) or ({}, {}, {})
    cache, packed = settings.get("kv_cache_scheme"), packing.form.startswith("packed")
    usual = {
        "gptq": {
            "sym": settings.get("sym") is True,
            "desc_act": settings.get("desc_act") is False,
            "group_size": packing.group in MARLIN_GROUPS,
            "lm_head": not settings.get("lm_head"),
        },
        "awq": {
            "zero_point": settings.get("zero_point") is True,
            "group_size": packing.group in MARLIN_GROUPS[1:],
            "lm_head": not settings.get("lm_head"),
        },
        "fp8": {
            "activation_scheme": settings.get("activation_scheme")
            in ("dynamic", "static")[: 1 if packing.group else 2],
            "weight_block_size": packing.group == packing.block in (WHOLE, 128),
        },
        "compressed-tensors": {
            "targets": own.get("targets") == ["Linear"],
            "actorder": weights.get("actorder") not in (True, "group", "dynamic"),
            "strategy": packing.group in MARLIN_GROUPS
            if packed
            else (packing.block, packing.group) in TILES.get(packing.form, ()),
            "input_activations": not inputs
            if "weight_packed" in packing.parts
            else f"{inputs.get('type')}{inputs.get('num_bits')}" == packing.form,
            "symmetric": packed or weights.get("symmetric", True),
            "kv_cache_scheme": not cache
            or (isinstance(cache, dict) and cache.get("strategy") == "tensor"),
        },
    }[packing.method]
    return next((key for key, holds in usual.items() if not holds), None)


TILES = {"float8": ((WHOLE, WHOLE), (1, WHOLE), (128, 128)), "int8": ((1, WHOLE),)}
TILES |= {"mxfp4": ((1, 32),), "nvfp4": ((1, 16),)}
