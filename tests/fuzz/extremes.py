"""`python -m tests.fuzz.extremes [WORD]`: the costliest bad files, beyond a fuzzer's reach.

Each is refused by the whole command. It fails where that takes more than a second of CPU time or
200 MB for each share that the file's size gives it.
"""

import compileall
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import normalize_ckpt
from tests.fuzz.worst import CASES

SECONDS, MEGABYTES = 1, 200
RUNS = 3  # the best counts, since other work on the machine inflates even CPU time
# VmHWM, since the peak that a parent is told starts at its own.
COMMAND = """
import pathlib, re, normalize_ckpt.cli
try:
    normalize_ckpt.cli.main()
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def spent():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime, time.perf_counter()


def refuse(case, file):
    """CPU seconds, wall seconds and MB."""
    command = [sys.executable, "-c", COMMAND, "convert", file, file.with_name("out")]
    before, done = spent(), subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 3 or case.words not in done.stderr or "Traceback" in done.stderr:
        sys.exit(f"{case.what}: exit {done.returncode}\n{done.stderr[:2000]}")
    cpu, wall = (after - start for start, after in zip(before, spent(), strict=True))
    return cpu, wall, int(done.stdout.split()[-1]) * 1024 / 1e6


def main(word=""):
    compileall.compile_dir(Path(normalize_ckpt.__file__).parent, quiet=1)  # as an install would
    print("| File | Holds | Shares | CPU seconds | Wall seconds | Peak MB |")
    print("|---|---|--:|--:|--:|--:|")
    over = []
    for case in (case for case in CASES if word in f"{case.name} {case.what}"):
        with tempfile.TemporaryDirectory() as scratch:
            file = case.write(Path(scratch))
            cpu, wall, peak = min(refuse(case, file) for _ in range(RUNS))
        cells = f"{case.shares} | {cpu:.2f} | {wall:.2f} | {peak:.0f}"
        print(f"| {case.name} | {case.what} | {cells} |", flush=True)
        if cpu > SECONDS * case.shares or peak > MEGABYTES * case.shares:
            over.append(f"{case.name}: {case.what}")
    return "over the bound: " + "; ".join(over) if over else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
