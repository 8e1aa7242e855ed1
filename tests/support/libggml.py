"""llama.cpp's own decoders, from the library that `make test` installs with micromamba."""

import ctypes
from functools import cache, partial

from tests.support import ROOT

FOLDER = ROOT / ".tools" / "llama.cpp" / "lib"


@cache
def library():
    """None where it is not installed."""
    file = next(iter(sorted(FOLDER.glob("libggml-base.*"))), None)
    return ctypes.CDLL(str(file)) if file else None


def _bound(name, source, out):
    function = getattr(library(), name)
    function.restype = None
    pointers = (array.ctypes.data_as(ctypes.c_void_p) for array in (source, out))
    return partial(function, *pointers, ctypes.c_int64(out.size))


def decoder(name, blocks, out):
    """A call that fills the float32 array `out`."""
    return _bound(f"dequantize_row_{name.lower().replace('_k', '_K')}", blocks, out)


def rounder(floats, out):
    """A call that fills `out` with bfloat16."""
    return _bound("ggml_fp32_to_bf16_row", floats, out)
