"""llama.cpp's own decoders, from the library that `make bench` installs."""

import ctypes
from functools import cache

from tests.support import ROOT

FOLDER = ROOT / ".tools" / "llama.cpp" / "lib"


@cache
def library():
    """None where it is not installed."""
    file = next(iter(sorted(FOLDER.glob("libggml-base.*"))), None)
    return ctypes.CDLL(str(file)) if file else None


def decode(name, blocks, out):
    """Fills the float32 array `out`."""
    function = getattr(library(), f"dequantize_row_{name.lower().replace('_k', '_K')}")
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64], None
    function(blocks.ctypes.data, out.ctypes.data, out.size)
    return out
