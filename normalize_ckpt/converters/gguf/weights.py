"""Gives each row of an architecture's table its GGUF tensors, and leaves none over."""

import math
import re
import struct
from collections.abc import Callable, Mapping

from normalize_ckpt.converters.gguf.blocks import floats_of, slab, values_of
from normalize_ckpt.converters.gguf.files import HEAD
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.formats.gguf import Blocks
from normalize_ckpt.layout import Shape
from normalize_ckpt.mappings.architectures import Architecture, Row, squeezed
from normalize_ckpt.mappings.gguf.dialects import LOGARITHM, Dialect
from normalize_ckpt.mappings.gguf.draft import USE_ORIGINAL
from normalize_ckpt.mappings.gguf.storage import GgufPart, Storage, in_strips, module_of, transposes
from normalize_ckpt.mappings.names import KEEP_FLOAT32
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Elementwise, Gathered, Tensor, cast, mapped

# The tables name each expert as the earliest files did. Later ones stack them, or gate on up.
EXPERT = re.compile(r"(blk\.\d+\.ffn)_(gate|up|down)\.(\d+)\.weight")
HALVES = ("gate", "up")
STRIP = 32  # columns, or else a block: few enough that transposing them stays in the cache


class Weights:
    def __init__(
        self, model: Model, tensors: Mapping[str, Blocks], dialect: Dialect, table: Architecture
    ) -> None:
        self._model, self._tensors, self._dialect, self._table = model, tensors, dialect, table
        self._left = dict.fromkeys(tensors)
        self._factors: dict[str, list[float]] = {}

    def add(self, dtype: DType, extra_layers: int) -> None:
        model, zeros = self._model, []
        for row in self._table.rows():
            absent = row.gguf not in self._tensors
            if absent and row.name.endswith(".bias") and self._dialect.optional_biases:
                model.weights[row.name] = Gathered(dtype, row.shape)  # configs switch whole groups
                zeros.append(row.name)
            elif not (absent and row.gguf == HEAD):
                model.weights[row.name] = self._weight(row, dtype)
        if zeros:
            model.log.note("biases-added", f"added zeros for the missing {some(zeros)}", zeros)
        extra = tuple(f"blk.{self._table.layers + i}." for i in range(extra_layers))
        if names := self._take_out(lambda name: name.startswith(extra)):
            layers = count(extra_layers, "MTP layer")
            model.log.note("mtp-dropped", f"dropped {layers} (for speculative decoding)", names)
        if names := self._take_out(lambda name: name.endswith(".input_scale")):
            model.log.note("scales-dropped", f"dropped the activation scales {some(names)}", names)
        if names := self._take_out(lambda name: name.startswith(("v.", "mm."))):
            message = "dropped the vision tower: the output is a text-only model"
            model.log.warn("vision-dropped", message, names)
        if self._left:
            message = f"{model.path}: {model.architecture} has no parameter for {some(self._left)}"
            raise InputError(message, USE_ORIGINAL, "unmapped-tensors", self._left)

    def _take_out(self, matches: Callable[[str], bool]) -> list[str]:
        for name in (names := list(filter(matches, self._left))):
            del self._left[name]
        return names

    def _weight(self, row: Row, dtype: DType) -> Tensor:
        storage = self._dialect.stored.get(module_of(row.gguf), Storage())
        parts = storage.parts(row, self._table)
        if row.gguf in self._tensors and all(part.name != row.gguf for part in parts):
            parts = [GgufPart(row.gguf, row.shape)]  # from before the converter took it apart
        if KEEP_FLOAT32.search(row.name):
            was_bfloat16 = self._was_bfloat16(row, storage)
            dtype = dtype if was_bfloat16 and dtype is DType.BF16 else DType.F32
        if [part.shape for part in parts] == [row.shape] and not transposes(parts[0]):
            return cast(mapped(self._values(row, parts[0]), storage.undo), dtype)
        pieces, granule = [], 1
        for part in parts:
            blocks = self._tensors.get(part.name)
            strips = in_strips(part, max(STRIP, blocks.kind.values if blocks else 0))
            values = self._values(row, part._replace(pieces=strips.gather))
            values = cast(mapped(values, storage.undo), dtype)
            pieces += [(values, piece) for piece in strips.place]
            granule = max(granule, strips.granule)
        return Gathered(dtype, row.shape, tuple(pieces), granule)

    def _values(self, row: Row, part: GgufPart) -> Tensor:
        name, shape, index, expert = self._locate(part)
        if not (blocks := self._tensors.get(name)):
            message = f"{self._model.path} lacks {row.name}, which GGUF calls {name}"
            fix = f"check that the file is complete, or {USE_ORIGINAL}"
            raise InputError(message, fix, "tensor-missing", [name])
        if squeezed(blocks.shape) != squeezed(shape):
            raise InputError(
                f"{self._model.path}: {name} is {list(blocks.shape)}, "
                f"but the metadata implies {list(shape)} (for {row.name})",
                USE_ORIGINAL,
                "shape-wrong",
                [name],
            )
        self._left.pop(name, None)
        values = values_of(slab(blocks, part.shape, index), part.pieces)
        return mapped(values, self._factor(name, expert, math.prod(shape[: -len(part.shape)])))

    def _locate(self, part: GgufPart) -> tuple[str, Shape, int, int]:
        """The tensor that holds a part, its due shape, the part's index in it, and its expert."""
        if part.name in self._tensors or not (match := EXPERT.fullmatch(part.name)):
            return part.name, part.shape, 0, 0
        block, side, expert = match[1], match[2], int(match[3])
        experts, (rows, columns) = self._table.size("experts"), part.shape
        if side in HALVES and (fused := f"{block}_gate_up_exps.weight") in self._tensors:
            return fused, (experts, 2 * rows, columns), 2 * expert + HALVES.index(side), expert
        return f"{block}_{side}_exps.weight", (experts, rows, columns), expert, expert

    def _factor(self, name: str, expert: int, experts: int) -> Elementwise | None:
        """NVFP4 keeps one more factor for each matrix in a tensor beside it."""
        scale = name.removesuffix(".weight") + ".scale"
        if scale not in self._tensors or self._tensors[scale].shape != (experts,):
            return None
        if scale not in self._factors:
            self._factors[scale] = floats_of(scale, self._tensors[scale])
            del self._left[scale]
        return Elementwise("multiply", self._factors[scale][expert])

    def _was_bfloat16(self, row: Row, storage: Storage) -> bool:
        """GGUF has every vector in float32. Only its values tell if the original had too."""
        blocks = self._tensors.get(row.gguf)
        if not blocks or blocks.kind.name != "F32":
            return False
        values = floats_of(row.gguf, blocks)
        if storage.undo != LOGARITHM:
            return all(struct.pack("<f", value)[:2] == bytes(2) for value in values)
        if not all(-math.inf < value < 0 for value in values):
            message = f"{self._model.path}: {row.gguf} has values that are not finite and negative"
            raise InputError(message, USE_ORIGINAL)
        return all(_is_near_bfloat16(math.log(-value)) for value in values)


def _is_near_bfloat16(value: float) -> bool:
    """Within what a logarithm makes of the rounding of its float32 argument."""
    fraction, exponent = math.frexp(value)
    return abs(math.ldexp(round(fraction * 256) / 256, exponent) - value) < 3e-7
