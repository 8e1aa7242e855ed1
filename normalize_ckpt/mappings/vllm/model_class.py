"""How a model class of vLLM is described, and the series of releases that descriptions cover."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeVar

from normalize_ckpt.dtypes import DType
from normalize_ckpt.mappings.architectures import Architecture, Row, Settings
from normalize_ckpt.mappings.vllm.splits import stage_layers

T = TypeVar("T")
Series = tuple[int, int]
OLDEST_LAYOUT, NEWEST_LAYOUT = (0, 20), (0, 35)
# Rank files that fit all of these need no --gpu-arch. The probe starts as the first.
GPUS = ("sm90", "sm80", "sm100")
STAGE_FILES_SINCE = (0, 32)

# Pairs of a pattern and its replacement, for the stems of names. Weights that end up under one
# name are fused, in the order of their table, and experts are stacked.
Renames = tuple[tuple[str, str], ...]
FUSE: Renames = (
    (r"\.[qkv]_proj\.", ".qkv_proj."),
    (r"\.(gate|up)_proj\.", ".gate_up_proj."),
    (r"\.\{expert\}\.(gate_up_proj|w1|w3)\.", ".w13_"),
    (r"\.\{expert\}\.(down_proj|w2)\.", ".w2_"),
)
FIRST_RANK_ONLY = r"experts\.down_proj_bias$"  # each rank's sum gets it, so the others have zeros
AT_THE_START = r"embed_tokens|embeddings|\.w[tp]e\."  # of a pipeline; the rest is at its end
ENDS = r"(?!.*\{layer\})"
NO_BIAS = (("attention_bias", False),)
FLOAT32 = r"e_score_correction_bias$|\.A_log$"
FLOAT32_ROUTER = rf"{FLOAT32}|\.gate\."
# How many units a rank's part of an expert is rounded up to, by GPU and model dtype.
Rounding = Callable[[Settings, str, DType], int]


def unrounded(settings: Settings, gpu: str, dtype: DType) -> int:
    return 1


class ModelClass(NamedTuple):
    """One of vLLM's classes. The patterns match the stems of the checkpoint's names.

    `scales` is the attention module of a layer, if it has four constants. Fused weights that are
    `chunked` are cut as one axis. What is `everywhere` is on each stage of a pipeline. What is
    `unsplit` is whole on each rank. The class builds without the weights that are `unused`.

    It agrees with transformers only where the switches that it `assumes` are set so. `ties` says
    whether it can, must or cannot share the head with the embedding. Unless it `reads_head_size`,
    that must be the hidden size over the heads. `objection` tells of any other limit.

    If it `maps_experts`, each rank has a table of those that it holds. It keeps some weights in
    `float32`, and on the GPUs of `wide_router` its router too. `by_layer` gives other names to the
    weights of some layers. It reorders the rows of those that it `unpairs`, for its own form of
    RoPE. It loads in a pipeline only if it `takes` the layers of each stage.
    """

    renames: Renames = FUSE
    scales: str = "self_attn.attn"
    chunked: str = "$^"
    everywhere: str = "$^"
    unsplit: str = "$^"
    unused: Callable[[Settings, Row], bool] | None = None
    assumes: tuple[tuple[str, bool], ...] = ()
    ties: Literal["can", "must", "cannot"] = "can"
    reads_head_size: bool = True
    objection: Callable[[Settings], str | None] | None = None
    rounding: Rounding = unrounded
    maps_experts: bool = False
    tower_everywhere: bool = False
    float32: str = FLOAT32
    wide_router: tuple[str, ...] = ()
    unpairs: str = "$^"
    by_layer: Callable[[Settings, int], Renames] | None = None
    takes: Callable[[Settings, range], bool] | None = None

    def renaming(self, *pairs: tuple[str, str]) -> "ModelClass":
        return self._replace(renames=(*self.renames, *pairs))

    def renamed(self, stem: str) -> str:
        for pattern, replacement in self.renames:
            stem = re.sub(pattern, replacement, stem)
        return stem

    def on_gpu(self, gpu: str) -> "ModelClass":
        return self._replace(float32=FLOAT32_ROUTER) if gpu in self.wide_router else self

    def in_layer(self, settings: Settings, layer: int | None) -> "ModelClass":
        more = self.by_layer(settings, layer) if self.by_layer and layer is not None else ()
        return self.renaming(*more) if more else self

    def misfit(self, architecture: Architecture, tied: bool) -> str | None:
        """Why the class would build another model than the checkpoint's, whatever the layout."""
        for key, value in self.assumes:
            if bool(architecture.settings.get(key)) != value:
                return f"matches the checkpoint only if {key} is {str(value).lower()}"
        if self.ties == "must" and not tied:
            return "always ties lm_head, so it cannot load a separate one"
        if not self.reads_head_size and architecture.size("q") != architecture.size("hidden"):
            return "ignores head_dim, and uses hidden_size / num_attention_heads"
        return self.objection(architecture.settings) if self.objection else None

    def takes_stages(self, architecture: Architecture, pp: int) -> bool:
        takes, stages = self.takes, stage_layers(architecture.layers, pp)
        return pp == 1 or not takes or all(takes(architecture.settings, own) for own in stages)


Classes = Mapping[Series, ModelClass | None]


def latest(changes: Mapping[Series, T], series: Series) -> T:
    return changes[max(first for first in changes if first <= series)]


def renaming(classes: Classes, *renames: tuple[str, str]) -> dict[Series, ModelClass | None]:
    return {series: own and own.renaming(*renames) for series, own in classes.items()}
