"""`python -m tests.fuzz PARSER [libFuzzer's flags]`. An input may take a second and 200 MB."""

import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz import PARSERS, accepts

LIMITS = ["-timeout=1", "-rss_limit_mb=200", "-malloc_limit_mb=200", "-max_len=16384"]
# In a process of its own, since torch alone takes more memory than that.
SEED = """
import pathlib, sys, tests.fuzz
for number, seed in enumerate(tests.fuzz.PARSERS[sys.argv[1]][1]()):
    pathlib.Path(sys.argv[2], f"seed-{number}").write_bytes(seed)
"""

parser, *flags = sys.argv[1:]
assert parser in PARSERS, f"choose one of {', '.join(PARSERS)}"
(corpus := Path("build", "fuzz", parser)).mkdir(parents=True, exist_ok=True)
subprocess.run([sys.executable, "-c", SEED, parser, corpus], check=True)
for name, module in list(sys.modules.items()):
    if name.startswith("normalize_ckpt.formats."):
        members = [*vars(module).values()]
        members += [m for kind in members if isinstance(kind, type) for m in vars(kind).values()]
        for function in {m for m in members if type(m) is type(accepts) and m.__module__ == name}:
            atheris.instrument_func(function)
with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as scratch:
    arguments = [sys.argv[0], *LIMITS, f"-artifact_prefix={corpus}-", *flags, str(corpus)]
    atheris.Setup(arguments, lambda data: accepts(parser, Path(scratch, "input"), data))
    atheris.Fuzz()
