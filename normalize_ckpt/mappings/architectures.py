"""An architecture is a table of shapes in named axes. `families` has the tables."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple

from normalize_ckpt.errors import InputError
from normalize_ckpt.layout import Shape
from normalize_ckpt.mappings.drafts import draft_prefixes
from normalize_ckpt.model import Config, Model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
MOST_LAYERS = 10_000  # and experts: a damaged config must not make an endless table

# An axis is so many units of some width. Both are settings or numbers, or sums or products of them.
AxisFormula = tuple[str, str, str]
COMMON_AXES = {
    "hidden": ("hidden_size", "1", "hidden units"),
    "q": ("num_attention_heads", "head_dim", "attention heads"),
    "kv": ("num_key_value_heads", "head_dim", "key/value heads"),
    "heads": ("num_attention_heads", "1", "attention heads"),
    "kv_heads": ("num_key_value_heads", "1", "key/value heads"),
    "head": ("1", "head_dim", "head"),
    "ffn": ("intermediate_size", "1", "MLP units"),
    "vocab": ("vocab_size", "1", "vocabulary rows"),
    "experts": ("num_experts", "1", "experts"),
    "expert": ("moe_intermediate_size", "1", "units of an expert"),
    "stack": ("num_experts", "1", "experts"),  # of a tensor that holds them all
}
# No weight has these axes. They only limit the TP sizes of the families that define them.
LIMITS = ("kv_unrepeated", "experts_evenly")
Derive = Callable[["Settings"], Any]
COMMON_DERIVED: dict[str, Derive] = {
    "num_key_value_heads": lambda s: s.number("num_attention_heads"),
    "head_dim": lambda s: s.number("hidden_size") // s.number("num_attention_heads"),
}


class Module(NamedTuple):
    """`bias` is True, False, or the setting that switches it on. It has the axis of the outputs.

    `q+kv` is one axis after the other. A name with `{expert}` stands for each expert. The names of
    a `bare` parameter take no `.weight`. A matrix stored `inputs_first` has its outputs last.
    It exists only `when` that setting is on. A checkpoint need not have an `optional` one.
    """

    axes: str
    gguf: str = ""
    bias: bool | str = False
    bare: bool = False
    inputs_first: bool = False
    when: str = ""
    optional: bool = False


Modules = Mapping[str, Module]
TOP = {
    "model.embed_tokens": Module("vocab hidden", "token_embd"),
    "model.norm": Module("hidden", "output_norm"),
    "lm_head": Module("vocab hidden", "output"),
}


def alike(shapes: Mapping[str, str], prefix: str = "", **traits: Any) -> dict[str, Module]:
    """Modules that differ only in their axes."""
    return {prefix + name: Module(axes, **traits) for name, axes in shapes.items()}


def changed(modules: Modules, old: str = "", new: str = "", **traits: Any) -> dict[str, Module]:
    """A block under another name, or with other traits."""
    return {name.replace(old, new, 1): own._replace(**traits) for name, own in modules.items()}


class Tower(NamedTuple):
    """A vision or audio encoder, which exists only `when` that setting is on.

    `top` has its projector too.
    """

    top: Modules
    layer: Modules
    prefix: str
    depth: str = "vision.num_hidden_layers"
    when: str = ""


class Family(NamedTuple):
    """`defaults` are its config class's. `derived` settings follow from others where they are null.

    `varying` gives the modules that only some layers have. `spellings` has its own names for
    settings. `root` comes before the names of the language model; a checkpoint may lack
    `optional_root`. `unlisted` matches weights that belong to it but have no table, and `spare`
    gives a pattern of those that checkpoints carry and that serving does without. Draft
    layers need none: `drafts` has them.
    """

    model_type: str
    layer: Mapping[str, Module] = {}
    defaults: Mapping[str, Any] = {}
    derived: Mapping[str, Derive] = {}
    axes: Mapping[str, AxisFormula] = {}
    varying: Callable[["Settings", int], Modules] | None = None
    spellings: Mapping[str, str] = {}
    top: Modules = TOP
    prefix: str = "model.layers.{layer}."
    root: str = ""
    optional_root: str = ""
    towers: tuple[Tower, ...] = ()
    language: str = ""  # beside a tower, the model type of the language model
    unlisted: str = ""
    spare: Callable[["Settings"], str] | None = None

    def root_lacking(self, model: Model) -> str:
        root, names = self.optional_root, model.weights
        return root if names and not any(name.startswith(root) for name in names) else ""

    def ends(self, model: Model) -> tuple[str, str]:
        """The names of the embedding and the head."""
        embedding, head = (
            f"{self.root}{name}.weight".removeprefix(self.root_lacking(model))
            for name, module in self.top.items()
            if module.axes == "vocab hidden"
        )
        return embedding, head


class Settings:
    """A config as its class reads it. `vision.` and `audio.` lead to towers, `outer.` upwards."""

    def __init__(self, family: Family, model: Model) -> None:
        self._family, self._model = family, model

    def place(self, key: str) -> tuple[Config, str]:
        """The part of the config that has this setting, or would, and its name there."""
        section, _, name = key.rpartition(".")
        sections = {"": self._model.text_config, "outer": self._model.config}
        config = sections.get(section, self._model.config.get(f"{section}_config"))
        config = config if isinstance(config, dict) else {}
        own = self._family.spellings.get(key, name)
        return config, own if own in config or name not in config else name

    def get(self, key: str) -> Any:
        config, name = self.place(key)
        value = config.get(name, self._family.defaults.get(key))
        derive = self._family.derived.get(key) or COMMON_DERIVED.get(key)
        return derive(self) if value is None and derive else value

    def number(self, key: str, most: int | None = None, least: int = 1) -> int:
        value = self.get(key)
        if type(value) is int and least <= value <= (most or value):
            return value
        raise self.refusal(key, "a positive integer")

    def numbers(self, key: str, least: int = 0) -> list[int]:
        """A list with at least so many entries."""
        value = self.get(key)
        if isinstance(value, list) and len(value) >= least and {*map(type, value)} <= {int}:
            return value
        raise self.refusal(key, "a list of integers")

    def of_layer(self, key: str, layer: int) -> Any:
        """Its entry in a list or string that has one for each layer, or else None."""
        entries = self.get(key)
        return entries[layer] if isinstance(entries, list | str) and layer < len(entries) else None

    def has_experts_apart(self, layer: int) -> bool:
        """Some families store a layer's experts in stacks or one by one, and vLLM takes either."""
        return (self._family.root + self._family.prefix).format(layer=layer) in self._layers_apart

    @cached_property
    def _layers_apart(self) -> set[str]:
        firsts = (name for name in self._model.weights if ".experts.0." in name)
        return {match[0] for name in firsts if (match := re.match(r".*?\.\d+\.", name))}

    def refusal(self, key: str, wanted: str) -> InputError:
        config, name = self.place(key)
        found = f"is {config[name]!r}" if name in config else "is missing"
        section = key.rpartition(".")[0].replace("outer", "")
        message = f"{self._model.path}: {name} {found} in the {section and f'{section}_'}config"
        path = f"{section}_config.{name}" if section else name
        return InputError(message, f"give it {wanted}, with --set {path}=VALUE", subjects=[path])

    def total(self, spelled: str) -> int:
        terms = (term.split("*") for term in spelled.split("+"))
        return sum(prod(int(k) if k.isdigit() else self.number(k) for k in keys) for keys in terms)


class Axis(NamedTuple):
    """`units` things, each `width` long, that a split may not cut."""

    units: int
    width: int
    noun: str

    @property
    def size(self) -> int:
        return self.units * self.width


class Row(NamedTuple):
    """One weight that a config calls for. `stem` is its name with `{layer}` and `{expert}` in it.

    The weights of any tower are `visual`, and their `layer` counts within it. A `part` of a
    quantized weight has an item for so many elements of each axis as `divisors` say, and its
    `outputs` on any axis.

    A pattern is one row for some `experts` of a layer. Its names still have `{expert}` in them.
    """

    name: str
    gguf: str
    axes: tuple[str, ...]
    shape: Shape
    stem: str = ""
    layer: int | None = None
    expert: int | None = None
    visual: bool = False
    inputs_first: bool = False
    part: str = ""
    divisors: tuple[int, ...] = ()
    outputs: int = 0
    experts: Sequence[int] = ()

    @property
    def of_experts(self) -> bool:
        return self.expert is not None or "stack" in self.axes

    @property
    def names(self) -> Iterator[str]:
        """Of the weights that it stands for."""
        before, each, after = self.name.partition("{expert}")
        return map(before.__add__, _endings(self.experts, after)) if each else iter((before,))

    def of(self, experts: Sequence[int]) -> "Row":
        """The pattern for only these."""
        return self._replace(expert=experts[0], experts=experts) if self.experts else self

    def expanded(self, most: int | None = None) -> list["Row"]:
        """A row for each of a pattern's experts, or for the first few."""
        if not self.experts:
            return [self]
        return [
            self._replace(name=name, gguf=self._gguf_of(i), expert=i, experts=())
            for i, name in zip(self.experts[:most], self.names, strict=False)
        ]

    def _gguf_of(self, expert: int) -> str:
        return self.gguf.replace("{expert}", str(expert)) if "{expert}" in self.gguf else ""


@lru_cache(maxsize=64)
def _endings(experts: Sequence[int], after: str) -> list[str]:
    return [f"{expert}{after}" for expert in experts]


class ModuleGroup(NamedTuple):
    """Modules whose names start with `prefix`."""

    prefix: str
    modules: Modules
    layer: int | None = None
    visual: bool = False


def squeezed(shape: Shape) -> Shape:
    """Tools differ in whether they keep an axis of one item."""
    return tuple(size for size in shape if size != 1)


class Architecture:
    """A family's table, with the sizes of one config."""

    def __init__(self, family: Family, model: Model) -> None:
        self.family, self.model, self.settings = family, model, Settings(family, model)
        self.layers = self.settings.number("num_hidden_layers", MOST_LAYERS)
        self._groups = [self._switched(group) for group in self._find_groups()]
        spelled = {module.axes for group in self._groups for module in group.modules.values()}
        used = {"head", *LIMITS, *" ".join(spelled).replace("+", " ").split()}
        self.axes = {
            name: Axis(self.settings.total(units), self.settings.total(width), noun)
            for name, (units, width, noun) in {**COMMON_AXES, **family.axes}.items()
            if name in used
        }
        self.embedding, self.head = family.ends(model)
        self._lacking = family.root_lacking(model)

    def size(self, axis: str) -> int:
        return sum(int(a) if a.isdigit() else self.axes[a].size for a in axis.split("+"))

    def rows(self, every_bias: bool = False) -> Iterator[Row]:
        """With `every_bias`, also the biases that this config switches off."""
        for pattern in self.patterns(every_bias):
            yield from pattern.expanded()

    def patterns(self, every_bias: bool = False) -> Iterator[Row]:
        """The rows, with one pattern for all of a layer's experts."""
        return self._patterns(every_bias, self._is_stored)

    def omitted(self) -> Iterator[Row]:
        """The optional weights that the checkpoint does not have."""
        stored = {row.name for row in self.patterns()}
        return (row for row in self._patterns(False, bool) if row.name not in stored)

    def _patterns(self, every_bias: bool, wanted: Callable[[Row], bool]) -> Iterator[Row]:
        for group in self._groups:
            for name, module in group.modules.items():
                ends = {"" if module.bare else ".weight": tuple(module.axes.split())}
                bias = module.bias
                if bias is True or (bias and (every_bias or self.settings.get(bias))):
                    ends[".bias"] = (module.axes.split()[-module.inputs_first],)
                for end, axes in ends.items():
                    row = self._row(group, name + end, module, end, axes)
                    if not module.optional or wanted(row):
                        yield row
        for name, weight in self.model.weights.items() if self.family.unlisted else ():
            if re.match(self.family.unlisted, name):
                yield Row(name, "", tuple(map(str, weight.shape)), weight.shape, name, visual=True)

    def _is_stored(self, row: Row) -> bool:
        module, weights = row.name.removesuffix("weight"), self.model.weights
        return any(module + codes in weights for codes in ("weight", "qweight", "weight_packed"))

    def _row(
        self, group: ModuleGroup, name: str, module: Module, end: str, axes: tuple[str, ...]
    ) -> Row:
        stem, shape, layer = group.prefix + name, tuple(map(self.size, axes)), group.layer
        own = stem.removeprefix(self._lacking).replace("{layer}", str(layer))
        gguf = module.gguf and f"blk.{layer}." * (layer is not None) + module.gguf + end
        inputs_first = module.inputs_first and len(axes) > 1
        row = Row(own, gguf, axes, shape, stem, layer, None, group.visual, inputs_first)
        if "{expert}" not in name:
            return row
        return row._replace(
            expert=0, experts=range(self.settings.number("num_experts", MOST_LAYERS))
        )

    def is_spare(self, name: str) -> bool:
        return name.startswith(self._drafts) or bool(self._spare and re.match(self._spare, name))

    def switches(self) -> dict[str, str]:
        """The setting that switches each optional bias on, by its GGUF name."""
        return {
            f"blk.{group.layer}.{module.gguf}.bias": module.bias
            for group in self._groups
            for module in group.modules.values()
            if isinstance(module.bias, str)
        }

    @cached_property
    def _drafts(self) -> tuple[str, ...]:
        return draft_prefixes(self.model)

    @cached_property
    def _spare(self) -> str:
        return self.family.spare(self.settings) if self.family.spare else ""

    def _find_groups(self) -> Iterator[ModuleGroup]:
        family = self.family
        yield ModuleGroup(family.root, family.top)
        for i in range(self.layers):
            varying = family.varying(self.settings, i) if family.varying else {}
            yield ModuleGroup(family.root + family.prefix, {**family.layer, **varying}, i)
        for tower in filter(self._is_on, family.towers):
            yield ModuleGroup("", tower.top, visual=True)
            for i in range(self.settings.number(tower.depth, MOST_LAYERS, least=0)):
                yield ModuleGroup(tower.prefix, tower.layer, i, visual=True)

    def _is_on(self, part: Module | Tower) -> bool:
        return not part.when or bool(self.settings.get(part.when))

    def _switched(self, group: ModuleGroup) -> ModuleGroup:
        return group._replace(modules={n: m for n, m in group.modules.items() if self._is_on(m)})
