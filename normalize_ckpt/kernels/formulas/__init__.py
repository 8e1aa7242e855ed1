"""Each storage format's bytes, described once. Both back ends compile these descriptions."""

from array import array
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from normalize_ckpt.kernels.formulas import encoders, floats, ggml, ggml_grids, quantized, tiled
from normalize_ckpt.kernels.formulas.primitives import Value

TRANSPOSED = 0


class Formula(NamedTuple):
    """`value(parts, sizes, item, lane)` is value number `item * run + lane` of a band.

    Where `run` is TRANSPOSED it is the value in column `item` of row `lane`.
    With `by_row`, `item` is a row and a run in it, and rows may have any length.
    The runs of a `block` of values share a header, which the CPU then unpacks only once.
    A `table` of int8 is passed as the last of the parts. For a type that is no float, the value is
    its bits. An encoder gives a code and some terms, which are summed over one run in `tallied`.
    """

    value: Callable[[Value, Value, Value, Value], Value]
    run: int
    block: int = 0
    table: Callable[[], bytes] | None = None
    by_row: bool = False
    tallied: int = 1


def _levels(levels: tuple[int, ...]) -> Callable[[], bytes]:
    return array("b", levels).tobytes


def _on_grid(value: Callable[..., Value], name: str) -> Formula:
    return Formula(value, 8, 32, partial(ggml_grids.grid, name))


FORMULAS = {
    "plain": Formula(floats.plain, 32),
    "Q8_0": Formula(ggml.q8_0, 32),
    "Q4_0": Formula(ggml.q4_0, 16, 32),
    "Q4_1": Formula(ggml.q4_1, 16, 32),
    "Q5_0": Formula(ggml.q5_0, 16, 32),
    "Q5_1": Formula(ggml.q5_1, 16, 32),
    "Q2_K": Formula(ggml.q2_k, 16, 256),
    "Q3_K": Formula(ggml.q3_k, 16, 256),
    "Q4_K": Formula(ggml.q4_k, 32, 256),
    "Q5_K": Formula(ggml.q5_k, 32, 256),
    "Q6_K": Formula(ggml.q6_k, 16, 256),
    "IQ4_NL": Formula(ggml.iq4_nl, 16, 32, _levels(ggml.IQ4_LEVELS)),
    "IQ4_XS": Formula(ggml.iq4_xs, 16, 256, _levels(ggml.IQ4_LEVELS)),
    "MXFP4": Formula(ggml.mxfp4, 16, 32, _levels(ggml.E2M1_DOUBLED)),
    "NVFP4": Formula(ggml.nvfp4, 16, 64, _levels(ggml.E2M1_DOUBLED)),
    "Q1_0": Formula(ggml.q1_0, 16, 128),
    "TQ1_0": Formula(ggml.tq1_0, 16, 256, _levels(ggml.POWERS_OF_3)),
    "TQ2_0": Formula(ggml.tq2_0, 16, 256),
    "IQ1_S": _on_grid(ggml_grids.iq1_s, "IQ1_S"),
    "IQ1_M": _on_grid(ggml_grids.iq1_m, "IQ1_M"),
    "IQ2_XXS": _on_grid(ggml_grids.iq2_xxs, "IQ2_XXS"),
    "IQ2_XS": _on_grid(ggml_grids.iq2_xs, "IQ2_XS"),
    "IQ2_S": _on_grid(ggml_grids.iq2_s, "IQ2_S"),
    "IQ3_XXS": _on_grid(ggml_grids.iq3_xxs, "IQ3_XXS"),
    "IQ3_S": _on_grid(ggml_grids.iq3_s, "IQ3_S"),
    "gptq": Formula(quantized.gptq, TRANSPOSED),
    "gptq_indexed": Formula(quantized.gptq_indexed, TRANSPOSED),
    "awq": Formula(quantized.awq, TRANSPOSED),
    "bnb4": Formula(quantized.bnb4, 16, 32),
    "bnb4_nested": Formula(quantized.bnb4_nested, 16, 32),
    "fp4_transposed": Formula(quantized.fp4_transposed, TRANSPOSED),
    "fp8": Formula(tiled.scaled, 16, by_row=True),
    "bnb8": Formula(tiled.bnb8, 16, by_row=True),
    "fp4": Formula(tiled.fp4, 16, by_row=True),
    "fp4_multiplied": Formula(tiled.fp4_multiplied, 16, by_row=True),
    "fp4_divided": Formula(tiled.fp4_divided, 16, by_row=True),
    "affine": Formula(tiled.affine, 16, by_row=True),
    "integers": Formula(tiled.integers, 16, by_row=True),
    "integers_indexed": Formula(tiled.integers_indexed, 16, by_row=True),
}
# What only quantizing needs. Those that round run in the step `encode`, the others as decoders do.
ENCODERS = {
    "nearest": Formula(encoders.nearest, 16, by_row=True, tallied=16),
    "stochastic": Formula(encoders.stochastic, 16, by_row=True),
    "float_scale": Formula(encoders.float_scale, 16),
    "mxfp4_scale": Formula(encoders.mxfp4_scale, 16),
    "nvfp4_scale": Formula(encoders.nvfp4_scale, 16),
    "nvfp4_step": Formula(encoders.nvfp4_step, 16),
    "nvfp4_global_scale": Formula(encoders.nvfp4_global_scale, 16),
    "through_nf4": Formula(encoders.through_nf4, 16),
    "pack_nibbles": Formula(encoders.pack_nibbles, 8),
    "pack_awq": Formula(encoders.pack_awq, 8),
    "pack_gptq": Formula(encoders.pack_gptq, 16, by_row=True),
    "gptq_as_stored": Formula(quantized.gptq_as_stored, 16, by_row=True),
    "gptq_indexed_as_stored": Formula(quantized.gptq_indexed_as_stored, 16, by_row=True),
    "awq_as_stored": Formula(quantized.awq_as_stored, 16, by_row=True),
}
FORMULAS |= ENCODERS
