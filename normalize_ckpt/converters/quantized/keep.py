"""Lets adapters change quantized weights, which then get new codes on their old scales.

To round to nearest would erase a change that is smaller than half a step, as most are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import lcm
from typing import NamedTuple

from normalize_ckpt.converters.quantized import tiles
from normalize_ckpt.converters.quantized.layers import Names, UndecodableError, find_layers
from normalize_ckpt.converters.quantized.peers import CODES
from normalize_ckpt.converters.quantized.settings import all_settings
from normalize_ckpt.converters.quantized.settle import decode_layers, unfollowed
from normalize_ckpt.dtypes import NUMBERS, DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.mappings.schemes import E2M1, E4M3, E5M2, Grid, integers
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import (
    Codec,
    Component,
    Computed,
    Delta,
    Encoded,
    Encoding,
    Gathered,
    Packed,
    Tensor,
    cast,
    constant,
    joined,
    recipes,
    reshaped,
    strided,
    transposed,
)

OTHERWISE = "pass --dequantize instead, or give the unquantized base"
TRANSPOSED = ("gptq", "gptq_indexed", "awq", "fp4_transposed")  # the codecs of such formats


class Codes(NamedTuple):
    """`one` is a byte of codes that stand for the level 1. `pack` packs them, if they need it."""

    grid: Grid
    one: int
    pack: str = ""


@contextmanager
def keeping_format(model: Model, replicating: bool) -> Iterator[None]:
    """Within it the model has plain weights. Those that did not change come back as they were."""
    if not model.packed:
        message = f"--quantize keep needs quantized safetensors, and {model.path} has none"
        fix = "leave it out, or name a scheme such as --quantize fp8"
        raise InputError(message, fix, "quantize-unfit")
    if replicating:
        raise _refusal(model, "an adapter sets layer_replication")
    layers, settings = find_layers(model, True), all_settings(model)
    if unknown := unfollowed(settings):
        raise _refusal(model, f"no decoder follows its settings {some(unknown)}")
    try:
        decoded = decode_layers(model, layers, settings)
    except UndecodableError as error:
        raise _refusal(model, error.message, "give the unquantized base") from None
    packed, parts = model.packed, {name: model.weights.pop(name) for name in sorted(model.packed)}
    model.weights, model.packed = model.weights | decoded, set()
    try:
        yield
    finally:
        merged = {name: model.weights.pop(name) for name in decoded if name in model.weights}
        model.weights, model.packed = model.weights | parts, packed
    changed = [name for name in decoded if merged[name] is not decoded[name]]
    for name in changed:
        codes = _name_of_codes(layers[name])
        model.weights[codes] = _recoded(model, name, parts[codes], decoded[name], merged[name])
        model.unmerged.pop(name, None)
    if changed:
        message = f"kept {count(len(changed), 'merged weight')} in {settings['quant_method']}"
        model.log.note("format-kept", f"{message}, by stochastic rounding on its scales", changed)


def _refusal(model: Model, why: str, fix: str = OTHERWISE) -> InputError:
    return InputError(f"{model.path} cannot stay in its format: {why}", fix, "quantize-unfit")


def _name_of_codes(names: Names) -> str:
    return next(names[part] for part in CODES if part in names)


def _recoded(model: Model, name: str, codes: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """A stack of experts is taken one matrix at a time."""
    if after.shape != before.shape:
        raise _refusal(model, f"an adapter gives {name} another shape")
    after, matrices = cast(after, DType.F32), list(recipes(cast(before, DType.F32)))
    if isinstance(before, Gathered) and before.transposes:  # a Conv1D
        after = transposed(after)
    results = []
    for i, matrix in enumerate(matrices):
        assert isinstance(matrix.source, Packed)
        own: Tensor = after
        if len(after.shape) > 2:
            own = reshaped(after, matrix.shape, i * matrix.size)
        if matrix.source.codec.name in TRANSPOSED:
            matrix, own = _as_stored(matrix, matrix.source), _turned(own)
        results.append(_encoded(model, f"{name} {i}" if i else name, matrix, own))
    return joined(results, codes.shape)


def _encoded(model: Model, name: str, before: Computed, after: Tensor) -> Encoded:
    """The format's own decoder says what each value would be at the levels 0 and 1."""
    packed = before.source
    assert isinstance(packed, Packed)
    first, *others = packed.components
    stored, columns = first.tensor, before.shape[1]
    if not (codes := _codes_of(packed.codec)):
        raise _refusal(model, f"{name} is not in a 4-bit or 8-bit format with evenly scaled levels")
    if columns % tiles.RUN:
        raise _refusal(model, f"{name} is {columns} wide, which is no multiple of {tiles.RUN}")

    def with_codes(byte: int) -> Computed:
        width = stored.shape[1]
        row = constant(stored.dtype, (width,), bytes([byte]) * (width * stored.dtype.size))
        own = first._replace(tensor=strided(row, stored.shape, (0, 1)))
        return replace(before, source=packed._replace(components=(own, *others)))

    operands = after, before, with_codes(0), with_codes(codes.one)
    pack = Codec(codes.pack, (codes.grid.bits,)) if codes.pack else None
    codec, granule = Codec("stochastic", codes.grid.constants), lcm(before.granule, columns)
    return Encoded(stored.dtype, stored.shape, Encoding(name, operands, codec, granule, pack))


def _codes_of(codec: Codec) -> Codes | None:
    def unsigned(bits: int, pack: str) -> Codes | None:
        return Codes(integers(bits, 0), {4: 0x11, 8: 1}[bits], pack) if bits in (4, 8) else None

    match codec:
        case "fp8", (*_, kind):
            return Codes(E4M3, 0x38) if NUMBERS[kind] is DType.F8_E4M3 else Codes(E5M2, 0x3C)
        case "fp4" | "fp4_multiplied" | "fp4_divided", _:
            return Codes(E2M1, 0x22, "pack_nibbles")
        case "integers" | "integers_indexed", (*_, 0, _):
            return Codes(integers(8, -128), 1)
        case "integers" | "integers_indexed", (*_, bits, _):
            return unsigned(bits, "pack_nibbles" * (bits == 4))
        case "gptq_as_stored" | "gptq_indexed_as_stored", (bits, *_):
            return unsigned(bits, "pack_gptq")
        case "awq_as_stored", _:
            return unsigned(4, "pack_awq")
    return None


def _as_stored(matrix: Computed, packed: Packed) -> Computed:
    """The transpose of a decoded matrix, which is read in the order of its bytes."""
    (rows, columns), (name, constants) = matrix.shape[::-1], packed.codec
    tensors = [part.tensor for part in packed.components]
    if name == "fp4_transposed":
        tiling = tiles.Tiles((rows, columns), tiles.MX, replace(tensors[1], dtype=DType.F8_E8M0))
        source = Packed(tiling.codec("fp4"), tiling.parts(tensors[0]))
        return Computed(DType.F32, (rows, columns), source)
    # How many inputs a row of the codes, the zeros, the scales and g_idx serves; 0 is all.
    group = 0 if name == "gptq_indexed" or tensors[2].shape[0] == 1 else constants[-1]
    served = zip(tensors, (rows // tensors[0].shape[0], group, group, 1), strict=False)
    parts = (Component(t, inputs * columns, t.size // t.shape[0]) for t, inputs in served)
    source = Packed(Codec(f"{name}_as_stored", constants), tuple(parts))
    return Computed(DType.F32, (rows, columns), source)


def _turned(matrix: Tensor) -> Tensor:
    """Its transpose. A recipe is turned step by step, or each band would need all of its values."""
    source: Tensor | Packed
    match matrix:
        case Gathered(pieces=[(source, piece)]) if (
            source.shape == matrix.shape and piece.is_dense()
        ):
            return _turned(source)
        case Computed(source=Packed() as packed, maps=()) if packed.codec.name in TRANSPOSED:
            source = _as_stored(matrix, packed).source
        case Computed(source=inner, maps=()) if not isinstance(inner, Packed):
            source = _turned(inner)
        case _:
            return transposed(matrix)
    deltas = (
        Delta(transposed(up), transposed(down), scale, lengths, bool(lengths) and not by_column)
        for down, up, scale, lengths, by_column in matrix.deltas
    )
    return Computed(matrix.dtype, matrix.shape[::-1], source, tuple(deltas))
