"""The quantization schemes for which vLLM has a kernel only on some GPUs.

For other forms of FP8, NVFP4 and MXFP4, vLLM falls back to Marlin where a GPU lacks the type.
"""

from collections.abc import Iterator
from typing import NamedTuple

from normalize_ckpt.mappings.gpus import ARCHS
from normalize_ckpt.mappings.vllm.model_class import OLDEST_LAYOUT, Series
from normalize_ckpt.model import Config


class Kernel(NamedTuple):
    """It runs on `gpus`. From the series `until` on, vLLM has a fallback for the others."""

    gpus: tuple[str, ...]
    until: Series | None = None


WITH_FP8 = ARCHS[ARCHS.index("sm89") :]
# CUTLASS has no int8 kernel for Blackwell. vLLM chooses it anyway, and fails in the first forward.
INT8 = Kernel(ARCHS[: ARCHS.index("sm100")])
PACKED_INT8 = ("int8", "pack-quantized")
KERNELS = {
    "compressed-tensors with int8 weights and int8 activations": INT8,
    "compressed-tensors with int4 weights and float8 activations": Kernel(("sm90",)),
    "quark with fp8_e4m3 weights and fp8_e4m3 activations": Kernel(WITH_FP8),
    "modelopt with FP8": Kernel(WITH_FP8, (0, 27)),
    "modelopt with FP8_PER_CHANNEL_PER_TOKEN": Kernel(WITH_FP8, (0, 27)),
    "modelopt with FP8_PB_WO": Kernel(WITH_FP8, (0, 27)),
    "modelopt with MIXED_PRECISION": Kernel(WITH_FP8, (0, 24)),
}
# The first release that is known to run each scheme of --quantize, and the first with its experts.
SCHEMES_SINCE = {
    "fp8": ((0, 5, 3), (0, 8, 5)),
    "fp8-block": ((0, 11, 0), (0, 11, 0)),
    "w8a8": ((0, 5, 3), (0, 9, 0)),
    "w8a16": ((0, 5, 3), (0, 8, 5)),
    "w4a16": ((0, 5, 3), (0, 6, 0)),
    "mxfp4": ((0, 14, 0), (0, 15, 0)),
    "nvfp4": ((0, 9, 1), (0, 14, 0)),
}
ONLY_BFLOAT16 = ("mxfp4",)  # Marlin has no float16 kernel for its scales


def missing_kernel(settings: Config, series: Series, gpu: str) -> str | None:
    """A key of `KERNELS` that the settings call for, and that does not run on this GPU."""
    for scheme in _schemes(settings) if series >= OLDEST_LAYOUT else ():
        kernel = KERNELS.get(scheme)
        if kernel and gpu not in kernel.gpus and not (kernel.until and series >= kernel.until):
            return scheme
    return None


def _schemes(settings: Config) -> Iterator[str]:
    method = settings.get("quant_method")
    yield f"{method} with {str(settings.get('quant_algo')).upper()}"
    match settings.get("global_quant_config"):
        case {"weight": {"dtype": weights}, "input_tensors": {"dtype": inputs}}:
            yield f"{method} with {weights} weights and {inputs} activations"
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": dict(weights), "input_activations": dict(inputs)}:
                held, given = (f"{q.get('type')}{q.get('num_bits')}" for q in (weights, inputs))
                # Packed int8 codes go to another kernel than CUTLASS.
                if (held, group.get("format") or settings.get("format")) != PACKED_INT8:
                    yield f"{method} with {held} weights and {given} activations"
