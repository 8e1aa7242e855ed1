"""Each storage format's bytes, described once. Both back ends compile these descriptions."""

from collections.abc import Callable
from typing import NamedTuple

from normalize_ckpt.kernels.formulas import floats, ggml, quantized
from normalize_ckpt.kernels.formulas.primitives import Value

TRANSPOSED = 0


class Formula(NamedTuple):
    """`value(parts, sizes, item, lane)` is value number `item * run + lane` of a band.

    Where `run` is TRANSPOSED it is the value in column `item` of row `lane`.
    The runs of a `block` of values share a header, which the CPU then unpacks only once.
    A `table` of int8 is passed as the last of the parts.
    """

    value: Callable[[Value, Value, Value, Value], Value]
    run: int
    block: int = 0
    table: tuple[int, ...] = ()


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
    "IQ4_NL": Formula(ggml.iq4_nl, 16, 32, ggml.IQ4_LEVELS),
    "IQ4_XS": Formula(ggml.iq4_xs, 16, 256, ggml.IQ4_LEVELS),
    "MXFP4": Formula(ggml.mxfp4, 16, 32, ggml.E2M1_DOUBLED),
    "gptq": Formula(quantized.gptq, TRANSPOSED),
    "gptq_indexed": Formula(quantized.gptq_indexed, TRANSPOSED),
    "awq": Formula(quantized.awq, TRANSPOSED),
    "bnb4": Formula(quantized.bnb4, 32),
    "bnb4_nested": Formula(quantized.bnb4_nested, 32),
    "fp8": Formula(quantized.fp8, 16),
}
