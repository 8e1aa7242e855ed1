"""NVIDIA's GPUs by compute capability, and the ways in which people name them."""

import re

_PRODUCTS = {
    "sm80": "a100 a800 a30",
    "sm86": "a10 a10g a40 a5000 a6000 rtx3080 rtx3090",
    "sm89": "l4 l20 l40 l40s rtx4080 rtx4090 rtx6000ada",
    "sm90": "h100 h200 h800 h20 gh200",
    "sm100": "b100 b200 gb200",
    "sm103": "b300 gb300",
    "sm120": "rtx5080 rtx5090 rtxpro5000 rtxpro6000",
}
ARCHS = tuple(_PRODUCTS)
NAMES = {name: arch for arch, names in _PRODUCTS.items() for name in names.split()}


def parse_gpu(text: str) -> str | None:
    """The arch of `sm_90a`, `9.0` or `NVIDIA H100 80GB HBM3`. None if it is not in `ARCHS`."""
    text = text.strip().lower()
    if number := re.fullmatch(r"(?:sm[_-]?)?(\d+)\.?(\d)[af]?", text):
        return arch if (arch := f"sm{number[1]}{number[2]}") in ARCHS else None
    words = re.findall(r"[a-z\d]+", text)
    runs = ("".join(words[i : i + n]) for i in range(len(words)) for n in (1, 2, 3))
    archs = {NAMES[run] for run in runs if run in NAMES}
    return archs.pop() if len(archs) == 1 else None
