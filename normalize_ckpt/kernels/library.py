"""GGUF types that have no formula. The gguf package decodes them, on the CPU and slowly."""

import numpy as np

from normalize_ckpt.dtypes import DType
from normalize_ckpt.kernels.device import Band, as_bytes, plain
from normalize_ckpt.kernels.formulas import FORMULAS


def with_formula(band: Band) -> Band:
    """The same values, under a codec that the kernels know."""
    if band.codec.name in FORMULAS:
        return band
    import gguf

    with np.errstate(all="ignore"):
        values = gguf.dequantize(band.parts[0], gguf.GGMLQuantizationType[band.codec.name])
    return band._replace(codec=plain(DType.F32), parts=[as_bytes(values)])
