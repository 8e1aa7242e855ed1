"""Times whole commands, in turns, so that a slow minute of the machine falls on all alike."""

import compileall
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

HERE = Path(__file__).parent
WORK = HERE.parent / "build" / "bench"
MEMORY_CAP, MOST_TOUCHED, SPARE_TOUCHED = 16 << 30, 10 << 30, 1 << 30


class Result(NamedTuple):
    seconds: float
    megabytes: float
    spread: float  # the slowest run over the fastest


def ours(*arguments):
    return [sys.executable, "-m", "normalize_ckpt", *arguments, "--quiet"]


def script(name, *arguments):
    return [sys.executable, HERE / name, *arguments]


@contextmanager
def scratch(parent):
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as name:
        yield Path(name)


def make_inputs(folder, size, *names):
    """In a process of its own: a child's peak memory starts at its parent's."""
    subprocess.run([sys.executable, "-m", "benchmarks.inputs", folder, size, *names], check=True)
    compileall.compile_dir(HERE.parent / "normalize_ckpt", quiet=1)  # as an install would
    os.sync()


def once(command, cores=None, capped=True, codes=(0,)):
    def limit():
        if capped:
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        if cores:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=limit)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if os.waitstatus_to_exitcode(status) not in codes:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    return seconds, usage.ru_maxrss * 1024 / 1e6


def touch_memory(nbytes):
    """A virtual machine gives idle memory back, and whoever follows a long job would pay for it.

    A job needs more than its output's `nbytes`, and does not get just the pages that were freed.
    """
    if nbytes:
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            os.posix_fallocate(file.fileno(), 0, min(nbytes + SPARE_TOUCHED, MOST_TOUCHED))


def measure(commands, out, rounds, **limits):
    """The median time and the peak memory of each command. All write to `out`."""
    runs, sizes = {name: [] for name in commands}, {}
    for _ in range(rounds):
        for name, command in commands.items():
            touch_memory(sizes.get(name))
            runs[name].append(once(command, **limits))
            sizes[name] = sum(
                file.stat().st_size for file in (out, *out.rglob("*")) if file.is_file()
            )
            shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
            os.sync()
    results = {}
    for name, samples in runs.items():
        seconds, megabytes = zip(*samples, strict=True)
        results[name] = Result(median(seconds), max(megabytes), max(seconds) / min(seconds))
    return results


def table(title, results, floor="floor", peers=None):
    """`peers` gives, for some of our jobs, the peer that does the same."""
    print(
        f"\n{title}\n\n| Job | Seconds | Over the floor | Faster than the peer | Peak MB | Spread |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, (seconds, megabytes, spread) in results.items():
        peer = results.get((peers or {}).get(name))
        against = f"{peer.seconds / seconds:.1f}x" if peer else ""
        ratio = f"{seconds / results[floor].seconds:.2f}x" if floor else ""
        cells = f"{seconds:.2f} | {ratio} | {against} | {megabytes:.0f} | {spread:.2f}"
        print(f"| {name} | {cells} |", flush=True)
