"""A quantized weight is components whose axes carry divisors. Each format is a table of those."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import compress, count
from math import lcm
from typing import Any, NamedTuple

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.layout import Shape
from normalize_ckpt.mappings.architectures import Architecture, Row
from normalize_ckpt.model import Config, Model

KEY = "quantization_config"
KEYS = (KEY, "compression_config")  # compressed-tensors used the second at first
WHOLE = 0  # as a divisor: one item serves the whole axis
WORDS, BYTES, FP8 = (DType.I32,), (DType.I8,), (DType.F8_E4M3, DType.F8_E5M2)
EXPONENTS = (DType.U8, DType.F8_E8M0)
SCALES = (*FLOATS, *EXPONENTS)
# What DeepSeek's own code calls the scales of FP8, and what transformers does without blocks.
BLOCK_SPELLINGS = {"weight_scale_inv": "scale"}
TENSOR_SPELLINGS = {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"}


class Part(NamedTuple):
    """`in/8 out` has an item for every 8 inputs of each output. Nothing reads an `idle` one.

    Vendors turn their stacks either way, so those have `rows` and `columns` instead.
    """

    axes: str
    dtypes: tuple[DType, ...] = SCALES
    idle: bool = False


class Packing(NamedTuple):
    """`form` names the codes. `group` inputs of `block` outputs share a scale.

    `experts` are the parts of an expert's weight where they differ, and `stacks` those of a tensor
    that holds all the experts. `spellings` has the checkpoint's own names for some parts.
    """

    method: str
    form: str
    parts: Mapping[str, Part]
    group: int
    block: int = 1
    experts: Mapping[str, Part] = {}
    stacks: Mapping[str, Part] = {}
    spellings: Mapping[str, str] = {}

    def parts_of(self, row: Row) -> Mapping[str, Part]:
        """For a weight, or for one of its components."""
        if "stack" in row.axes:
            return self.stacks
        return self.experts if self.experts and row.expert is not None else self.parts


def in_config(model: Model) -> Iterator[Config]:
    """The settings that the config has."""
    found = (config.get(key) for config in (model.config, model.text_config) for key in KEYS)
    return (record for record in found if isinstance(record, dict))


def settings_of(model: Model) -> Config:
    return next(filter(None, in_config(model)), {})


def method_of(model: Model) -> str:
    return str(settings_of(model).get("quant_method")).lower()


def packing_of(model: Model) -> Packing | None:
    """None, unless the model has packed weights, all in one format that has a table."""
    table = TABLES.get(method_of(model)) if model.packed else None
    return table(settings_of(model), model) if table else None


def stored_rows(architecture: Architecture, most: int | None = None) -> Iterator[Row]:
    """Of a layer's experts that are stored alike, it gives at `most` so many."""
    return (row for pattern in stored_patterns(architecture) for row in pattern.expanded(most))


def stored_patterns(architecture: Architecture) -> Iterator[Row]:
    """Its patterns, with the components in the place of each weight that is stored packed."""
    model, packing = architecture.model, packing_of(architecture.model)

    def among(names: Container[str], row: Row) -> set[int]:
        return set(compress(count(), map(names.__contains__, row.names)))

    def narrowed(row: Row, experts: set[int]) -> list[Row]:
        if len(experts) == len(row.experts) > 0:
            return [row]
        return [row.of(tuple(sorted(experts)))] if experts else []

    for row in architecture.patterns():
        components = list(_components(row, packing)) if packing else []
        every, packed = set(row.experts or [0]), set[int]()
        for component, _ in components:
            packed |= among(model.packed, component) if packed != every else packed
        yield from narrowed(row, every - packed)
        for component, idle in components if packed else ():
            yield from narrowed(
                component, packed & among(model.weights, component) if idle else packed
            )


def _components(row: Row, packing: Packing) -> Iterator[tuple[Row, bool]]:
    """Those that the weight has if it is packed, and whether each is idle."""
    for part, own in packing.parts_of(row).items() if is_matrix(row) or is_stack(row) else ():
        axes, shape, divisors, outputs = _divided(row.axes, row.shape, own.axes)
        name, stem = (
            _part_name(row.name, packing.spellings.get(part, part)),
            _part_name(row.stem, part),
        )
        place = row.layer, row.expert, row.visual, row.inputs_first
        traits = part, divisors, outputs, row.experts
        yield Row(name, row.gguf, axes, shape, stem, *place, *traits), own.idle


def is_matrix(row: Row) -> bool:
    return len(row.axes) == 2 and row.name.endswith(".weight") and not row.inputs_first


def is_stack(row: Row) -> bool:
    return row.axes[:1] == ("stack",) and row.name.endswith("_proj")


def _part_name(weight: str, part: str) -> str:
    """The `weight_scale` of the stack `down_proj` is `down_proj_scale`."""
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + part
    return weight + part.removeprefix("weight")


def multiples(rows: Iterable[Row]) -> dict[str, int]:
    """What a rank's share of each axis must be a multiple of, so that no item is cut."""
    found: defaultdict[str, int] = defaultdict(lambda: 1)
    for axes, divisors in {(r.axes, r.divisors) for r in rows if r.part}:
        for spelled, divisor in zip(axes, divisors, strict=True):
            for axis in spelled.split("+"):
                found[axis] = lcm(found[axis], divisor or 1)
    return {axis: n for axis, n in found.items() if n > 1}


@lru_cache(maxsize=256)
def _divided(
    axes: tuple[str, ...], shape: Shape, spelled: str
) -> tuple[tuple[str, ...], Shape, Shape, int]:
    """A component's axes, shape and divisors, and where its outputs are."""
    sides, _, numbers = zip(*(axis.partition("/") for axis in spelled.split()), strict=True)
    words = ("out", "in") if len(axes) == 2 else ("stack", "rows", "columns")
    named = dict(zip(words, zip(axes, shape, strict=True), strict=True))
    axes, sizes = zip(*(named.get(side) or (side, int(side)) for side in sides), strict=True)
    divisors = tuple(int(number or 1) for number in numbers)
    shape = tuple(-(-size // (n or size)) for size, n in zip(sizes, divisors, strict=True))
    return axes, shape, divisors, sides.index("out") if "out" in sides else 0


def _size(value: Any) -> int | None:
    """Of a group. Configs say -1 for a whole row."""
    return max(value, WHOLE) if type(value) is int and (value > 0 or value == -1) else None


def _word(bits: Any) -> int | None:
    """How many codes one has, if none of them crosses into the next."""
    return 32 // bits if type(bits) is int and bits in (2, 4, 8) else None


def block_of(value: Any) -> tuple[int, int] | None:
    """The outputs and inputs that share a scale, if a config's field gives them."""
    match value:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    return None


def _says(settings: Config, keys: str, *known: str) -> bool:
    return all(str(settings.get(key) or known[0]).lower() in known for key in keys.split())


def _gptq(settings: Config, model: Model) -> Packing | None:
    word, group = _word(settings.get("bits")), _size(settings.get("group_size"))
    rules = settings.get("dynamic") or {}
    uniform = isinstance(rules, dict) and all(rule.startswith("-:") for rule in rules)
    usual = _says(settings, "checkpoint_format format", "gptq", "gptq_v2")
    if not word or group is None or not uniform or not usual or settings.get("is_marlin_format"):
        return None
    parts = {
        "qweight": Part(f"in/{word} out", WORDS),
        "qzeros": Part(f"in/{group} out/{word}", WORDS),
        "scales": Part(f"in/{group} out", FLOATS),
        "g_idx": Part("in", (DType.I32, DType.I64), idle=True),
    }
    return Packing("gptq", f"int{32 // word}", parts, group)


def _awq(settings: Config, model: Model) -> Packing | None:
    group = _size(settings.get("group_size", settings.get("q_group_size")))
    bits = settings.get("bits", settings.get("w_bit"))
    if bits != 4 or group is None or not _says(settings, "version format", "gemm"):
        return None
    parts = {
        "qweight": Part("in out/8", WORDS),
        "qzeros": Part(f"in/{group} out/8", WORDS),
        "scales": Part(f"in/{group} out", FLOATS),
    }
    return Packing("awq", "int4", parts, group)


def _tiled(block: int, group: int) -> Part:
    return Part(f"out/{block}" if block == group == WHOLE else f"out/{block} in/{group}")


def _fp8(settings: Config, model: Model) -> Packing | None:
    """Tools that write this method also use other scales, which only the tensors show."""
    tile = block_of(settings.get("weight_block_size"))
    name = "weight_scale_inv" if tile else "weight_scale"

    def has(part: str) -> bool:
        ends = f".{part}", _part_name("_proj", part)
        return any(own.endswith(ends) for own in model.packed)

    others = BLOCK_SPELLINGS if tile else TENSOR_SPELLINGS
    spellings = {part: own for part, own in others.items() if not has(part) and has(own)}
    end = f".{spellings.get(name, name)}"
    single = (model.weights[own].size <= 1 for own in model.packed if own.endswith(end))
    known = (spellings or has(name)) if tile else any(single)
    if not known or not _says(settings, "expert_dtype", "fp8"):
        return None
    block, group = tile or (WHOLE, WHOLE)
    parts = {
        "weight": Part("out in", FP8),
        name: _tiled(block, group),
        "input_scale": Part("out/0", idle=settings.get("activation_scheme") != "static"),
    }
    fp4 = {"weight": Part("out in/2", (DType.I8, DType.U8)), name: Part("out in/32", EXPONENTS)}
    stacks = {
        "weight": Part("stack rows columns", FP8),
        name: Part(f"stack rows/{block} columns/{group}"),
    }
    narrow = model.model_type == "deepseek_v4" and _says(model.config, "expert_dtype", "fp4")
    experts = fp4 if narrow else {}
    return Packing("fp8", "float8", parts, group, block, experts, stacks if tile else {}, spellings)


def _mxfp4(settings: Config, model: Model) -> Packing:
    """gpt-oss has only its experts so. They are turned, and 32 codes fill 16 bytes."""
    stacks = {
        "weight_blocks": Part("stack columns rows/32 16", (DType.U8,)),
        "weight_scales": Part("stack columns rows/32", EXPONENTS),
    }
    return Packing("mxfp4", "float4", {}, 32, stacks=stacks)


def only_scheme(settings: Config) -> tuple[Config, Config, Config] | None:
    """compressed-tensors' one group, with what it says of weights and of inputs."""
    groups = settings.get("config_groups")
    match list(groups.values()) if isinstance(groups, dict) else None:
        case [{"weights": dict(weights)} as group]:
            inputs = group.get("input_activations")
            return group, weights, inputs if isinstance(inputs, dict) else {}
    return None


def _compressed(settings: Config, model: Model) -> Packing | None:
    sparsity = settings.get("sparsity_config")
    sparse = isinstance(sparsity, dict) and not _says(sparsity, "format", "dense")
    if not (scheme := only_scheme(settings)) or sparse or settings.get("transform_config"):
        return None
    own, weights, inputs = scheme
    size, word = _size(weights.get("group_size")), _word(bits := weights.get("num_bits"))
    tile = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, size) if size else None,
        "tensor_group": (1, size) if size else None,
        "block": block_of(weights.get("block_structure")),
    }.get(str(weights.get("strategy")))
    form, stored = f"{weights.get('type')}{bits}", str(own.get("format") or settings.get("format"))
    if not tile or not word or own.get("output_activations"):
        return None
    symmetric, scales = weights.get("symmetric", True), _tiled(*tile)
    if stored == "pack-quantized" and form.startswith("int") and tile[0] == 1:
        form, parts = f"packed {form}", {"weight_packed": Part(f"out in/{word}", WORDS)}
        parts["weight_shape"] = Part("2", (DType.I64, DType.I32))
        zeros = Part(f"out/{word} in/{tile[1]}", WORDS)
    elif (stored, tile) in FP4 and form == "float4" and not inputs:
        form, parts = stored.partition("-")[0], dict(FP4[stored, tile])
        zeros, scales = scales, parts["weight_scale"]
    elif stored in UNPACKED and form in CODES:
        parts, zeros = {"weight": Part("out in", CODES[form])}, Part(scales.axes, BYTES)
    else:
        return None
    dynamic = not inputs or bool(inputs.get("dynamic"))
    idle_zeros = Part(scales.axes, tuple(DType), idle=True)  # early versions saved them anyway
    parts |= {
        "weight_scale": scales,
        "weight_zero_point": idle_zeros if symmetric else zeros,
        "weight_g_idx": Part("in", (DType.I32, DType.I64), idle=True),
        "input_scale": Part("out/0", idle=dynamic),
        "input_zero_point": Part("out/0", tuple(DType), dynamic or inputs.get("symmetric", True)),
    }
    return Packing("compressed-tensors", form, parts, tile[1], tile[0])


UNPACKED = ("int-quantized", "float-quantized", "naive-quantized")
NIBBLES = {"weight_packed": Part("out in/2", (DType.U8,))}
FP4 = {
    ("mxfp4-pack-quantized", (1, 32)): NIBBLES | {"weight_scale": Part("out in/32", (DType.U8,))},
    ("nvfp4-pack-quantized", (1, 16)): NIBBLES
    | {"weight_scale": Part("out in/16", (*FP8, *FLOATS)), "weight_global_scale": Part("out/0")},
}
CODES = {"int8": BYTES, "float8": FP8}
TABLES: Mapping[str, Callable[[Config, Model], Packing | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed,
}
