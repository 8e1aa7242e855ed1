"""The smallest sizes, no smaller than a model's own, that vLLM can split among its ranks."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import count, product
from typing import Any

from normalize_ckpt.mappings import packings
from normalize_ckpt.mappings.architectures import COMMON_AXES, Architecture, Axis, Settings
from normalize_ckpt.mappings.blanks import blank_inputs
from normalize_ckpt.mappings.release import Release, label
from normalize_ckpt.mappings.vllm.classes import class_of, classes_of, uses_transformers_backend
from normalize_ckpt.mappings.vllm.model_class import OLDEST_LAYOUT
from normalize_ckpt.mappings.vllm.remote import has_own_model
from normalize_ckpt.mappings.vllm.splits import indivisible, shares_of
from normalize_ckpt.parallel import Parallel

HEADS, KV_HEADS, HEAD_SIZE = "num_attention_heads", "num_key_value_heads", "head_dim"
VOCABULARY = "vocab_size"
WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_expert_intermediate_size",
    "vision.intermediate_size",
)
ALIGNMENT = 16  # of a rank's part of a width that grows: fast matrix kernels need it
# Config classes that refuse a number of heads which does not divide the hidden size.
HEADS_DIVIDE_HIDDEN = ("llama", "gemma2", "gemma3_text", "deepseek_v2")
Sizes = dict[str, int]


class UnpaddableError(Exception):
    """Why zeros would not leave the model's answers as they are. `fix` is another way to go."""

    def __init__(self, why: str, fix: str = "") -> None:
        self.why, self.fix = why, fix


class _Resized(Settings):
    def __init__(self, architecture: Architecture, sizes: Sizes) -> None:
        super().__init__(architecture.family, architecture.model)
        self._sizes = sizes

    def get(self, key: str) -> Any:
        return self._sizes.get(key) or super().get(key)


class PaddedSizes:
    """No rank may get a part of a head, nor of a quantization group or block."""

    def __init__(self, architecture: Architecture, parallel: Parallel) -> None:
        self._architecture, self._parallel = architecture, parallel
        self._multiples = packings.multiples(packings.stored_patterns(architecture))
        spellings = {**COMMON_AXES, **architecture.family.axes}
        self._spellings = {name: spellings[name] for name in architecture.axes}

    @cached_property
    def needs_heads(self) -> bool:
        """Raises if it does, and the model itself rules that out."""
        if needed := self._splits_badly({}, HEADS, KV_HEADS):
            self._require_paddable_heads()
        return needed

    def sizes(self, vocabulary_step: int = 1) -> Sizes:
        """The settings that have to change."""
        sizes = self._heads() if self.needs_heads else {}
        for key in (key for key in WIDTHS if self._splits_badly({}, key)):
            sizes[key] = self._width(key, ALIGNMENT * self._parallel.tp)
        if (rows := self._width(VOCABULARY, vocabulary_step)) > self._number(VOCABULARY):
            sizes[VOCABULARY] = rows
        if left := indivisible(self._axes(sizes), self._parallel):
            raise UnpaddableError(f"its {left[0].units} {left[0].noun} cannot be padded")
        return sizes

    def _number(self, key: str) -> int:
        return self._architecture.settings.number(key)

    def _axes(self, sizes: Sizes) -> dict[str, Axis]:
        total = _Resized(self._architecture, sizes).total
        return {
            name: Axis(total(units), total(width), noun)
            for name, (units, width, noun) in self._spellings.items()
        }

    def _following(self, *keys: str) -> list[str]:
        """The axes whose units these settings count."""
        spelled = self._spellings.items()
        return [name for name, (units, *_) in spelled if set(keys) & set(re.split("[*+]", units))]

    def _splits_badly(self, sizes: Sizes, *keys: str) -> bool:
        axes = self._axes(sizes)
        shares = shares_of(axes, self._parallel, 0)

        def is_cut(name: str) -> bool:
            if not (share := shares[name]):
                return True
            left_alone = share.room == axes[name].size == self._architecture.size(name)
            return not left_alone and bool(share.room % self._multiples.get(name, 1))

        return any(map(is_cut, self._following(*keys)))

    def _width(self, key: str, step: int) -> int:
        widths = count((width := self._number(key)) + -width % step, step)
        return next(width for width in widths if not self._splits_badly({key: width}, key))

    def _heads(self) -> Sizes:
        """The cheapest for a GPU, which holds at least one key/value head."""
        heads, tp, axes = self._number(HEADS), self._parallel.tp, self._architecture.axes
        groups = axes["kv"].units if "kv" in axes else heads
        if heads % groups:
            raise UnpaddableError(f"its {groups} key/value heads do not divide its {heads} heads")
        pinned = {HEAD_SIZE: axes["q"].width} if self._spellings["q"][1] == HEAD_SIZE else {}
        shapes = product(range(groups, 2 * groups + tp + 1), self._group_sizes(heads // groups))
        pairs = [(n * each, n) for n, each in shapes if not n * each % tp]
        pairs.sort(key=lambda pair: (pair[0] + max(pair[1], tp), pair[1]))
        choices = ({HEADS: total, KV_HEADS: n} | pinned for total, n in pairs)
        hidden, text = self._number("hidden_size"), self._architecture.model.text_config
        strict = text.get("model_type", "llama") in HEADS_DIVIDE_HIDDEN
        for sizes in choices:
            refused = strict and hidden % sizes[HEADS]
            if not refused and not self._splits_badly(sizes, HEADS, KV_HEADS):
                return sizes
        rule = f"its config class takes only numbers of heads that divide the hidden size, {hidden}"
        raise UnpaddableError(rule if strict else "no nearby number of heads fits this TP size")

    def _group_sizes(self, each: int) -> Iterator[int]:
        """A head in an old group sees its values, so the output's weights for it must be zero."""
        yield each
        axes, multiple = self._architecture.axes, self._multiples.get("q", 1)
        model = self._architecture.model
        if "kv" in axes and blank_inputs(model) and not each * axes["q"].width % multiple:
            larger = range(each + 1, 2 * each + self._parallel.tp + 1)
            yield from (n for n in larger if not n * axes["q"].width % multiple)

    def _require_paddable_heads(self) -> None:
        architecture = self._architecture
        spanning = {(axis,) for axis in self._following(HEADS, KV_HEADS)}
        for row in architecture.rows():
            if row.axes in spanning and row.name.endswith(".weight"):
                raise UnpaddableError(f"{row.name} is a norm across all heads")
        if "full_q" in architecture.axes:
            raise UnpaddableError("its two kinds of attention group their heads differently")
        if _has_rope_factors(architecture.settings):
            raise UnpaddableError("its config class derives the RoPE size from num_attention_heads")


def require_head_dim_obeyed(architecture: Architecture, release: Release) -> str | None:
    """Returns a warning if older releases would not."""
    name, since = architecture.model.architecture, _obeyed_since(architecture)
    if not (model_class := class_of(architecture, release.series)):
        raise UnpaddableError(f"whether {name} of {release} honours {HEAD_SIZE} is not known")
    transformers_backend = uses_transformers_backend(architecture, release.series)
    if transformers_backend and has_own_model(architecture.model):
        raise UnpaddableError(
            f"{release} would run the code in its auto_map, which may ignore {HEAD_SIZE}",
            "if that code is the same as transformers', remove auto_map and pass --pad-for-tp",
        )
    if not model_class.reads_head_size:
        fix = f"convert it for vLLM {since} or later, with --pad-for-tp" if since else ""
        raise UnpaddableError(f"{name} of {release} ignores {HEAD_SIZE}", fix)
    if since == label(OLDEST_LAYOUT):
        return None
    if release.guessed:
        raise UnpaddableError(
            f"{name} of vLLM before {since} ignores {HEAD_SIZE}, "
            "and --engine-version was not given",
            "pass --pad-for-tp and --engine-version, with the release that will serve it",
        )
    return f"vLLM before {since} would load the padded heads wrongly, perhaps with no error"


def _obeyed_since(architecture: Architecture) -> str | None:
    """The series from which on vLLM's class takes the size of a head from the config."""
    since = None
    for series, model_class in sorted(classes_of(architecture).items(), reverse=True):
        if model_class and not model_class.reads_head_size:
            break
        since = label(series) if model_class else since
    return since


def _has_rope_factors(settings: Settings) -> bool:
    """Phi-3's config counts them against the hidden size over the heads."""
    ropes = map(settings.get, ("rope_scaling", "rope_parameters"))
    return any(isinstance(rope, dict) and "short_factor" in rope for rope in ropes)
