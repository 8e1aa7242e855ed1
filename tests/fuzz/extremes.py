"""What the costliest bad files take to refuse. They lie at the limits, beyond a fuzzer's reach."""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from normalize_ckpt.formats import gguf, pickles, safetensors
from tests.fuzz import gguf_file, gguf_text, safetensors_file, zipped

MEASURE = """
import pathlib, re, sys, time, tests.fuzz, normalize_ckpt
start = time.process_time()
try:
    tests.fuzz.PARSERS[sys.argv[1]][0](pathlib.Path(sys.argv[2]))
except normalize_ckpt.InputError:
    peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
    print(f"{time.process_time() - start:.2f} | {int(peak) / 1000:.0f} |")
else:
    sys.exit("it was accepted")
"""
ENTRY = b'"%d":{"dtype":"U8","shape":[0,1],"data_offsets":[0,0]},'


def cases():
    values, items, steps = safetensors.MOST_VALUES - 16, gguf.MOST_ITEMS, pickles.MOST_STEPS
    lists = b'{"a":[' + b"[]," * (values // 2) + b"0]}"
    yield "safetensors", "empty lists", safetensors_file(lists)
    entries = b"".join(ENTRY % i for i in range(values // 8))
    yield "safetensors", "tensors, the last one bad", safetensors_file(b"{" + entries + b'"z":0}')
    strings = gguf_text(b"k") + struct.pack("<IIQ", 9, 8, items) + gguf_text(b"ab") * (items - 9)
    yield "gguf", "strings, cut short", gguf_file([strings])
    floats = [gguf_text(b"%d" % i) + struct.pack("<If", 6, i / 7) for i in range(gguf.MOST_ENTRIES)]
    yield "gguf", "keys, cut short", gguf_file(floats)[:-64]
    yield "pickle", "steps", zipped(b"N0" * steps)
    yield "pickle", "empty dicts", zipped(b"]" + (b"(" + b"}" * 1000 + b"e") * (steps // 1000))


if __name__ == "__main__":
    print("| Parser | File | CPU seconds | Peak MB |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for parser, what, data in cases():
            (file := Path(scratch, "input")).write_bytes(data)
            print(f"| {parser} | {what} | ", end="", flush=True)
            subprocess.run([sys.executable, "-c", MEASURE, parser, file], check=True)
