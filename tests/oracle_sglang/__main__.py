"""The official SGLang wheel as a judge, on a CPU. Its argument is the GPU's compute capability.

Each line of stdin is a list of arguments for `sglang serve`, and gets one line on stdout:
    {"ranks": [{tensor: description}], "settings": {...}}, or {"problem": what went wrong}
"""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

os.environ.update(DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TQDM_DISABLE="1")
os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")  # keeps fork() safe

from tests.oracle_sglang.host_cuda import HostMemory, pretend_cuda

TIMEOUT_SECONDS = 120
SETTINGS = ("tp_size", "pp_size", "ep_size", "dtype", "load_format", "trust_remote_code")


def run_rank(arguments, rank, scratch):
    from tests.oracle_sglang import one_rank

    try:
        with HostMemory():
            tensors = one_rank.load(one_rank.join(arguments, rank, scratch / "store"))
        (scratch / str(rank)).write_text(json.dumps(tensors))
    except Exception as error:
        with (scratch / "errors").open("a") as errors:
            print(f"rank {rank}: {error!r}", file=errors)
        raise


def run_job(words):
    from sglang.srt.hf_transformers.config import get_config
    from sglang.srt.server_args import prepare_server_args

    get_config.cache_clear()  # a test may write another model to the same folder
    arguments = prepare_server_args(words)
    settings = {name: getattr(arguments, name) for name in SETTINGS}
    with HostMemory():
        arguments.resolve_once()
        arguments.check_server_args()
    with tempfile.TemporaryDirectory() as name:
        fork, scratch = multiprocessing.get_context("fork"), Path(name)
        gpus = range(settings["tp_size"] * settings["pp_size"])
        ranks = [fork.Process(target=run_rank, args=(arguments, r, scratch)) for r in gpus]
        gc.freeze()  # or each rank would copy every page that the collector visits
        for process in ranks:
            process.start()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline and not any(process.exitcode for process in ranks):
            if not (alive := [process.sentinel for process in ranks if process.is_alive()]):
                break
            wait(alive, timeout=1)
        for process in ranks:
            process.kill()
            process.join()
        if (scratch / "errors").exists():
            raise RuntimeError((scratch / "errors").read_text().splitlines()[0])
        if any(codes := [process.exitcode for process in ranks]):
            raise RuntimeError(f"a rank crashed or timed out; exit codes {codes}")
        loaded = [json.loads((scratch / str(rank)).read_text()) for rank in gpus]
    return {"ranks": loaded, "settings": settings}


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    pretend_cuda(int(sys.argv[1]))
    # Imported once here; the ranks inherit them.
    import sglang.srt.models.registry  # noqa: F401

    import tests.oracle_sglang.one_rank  # noqa: F401

    for line in sys.stdin:
        try:
            answer = run_job(json.loads(line))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            answer = {"problem": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)
