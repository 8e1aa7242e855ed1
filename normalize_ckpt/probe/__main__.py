"""Run by path. Each line of stdin is a question, and gets one line of JSON on stdout.

With the argument `versions`, it prints what is installed instead, and imports none of it.
"""

import json
import os
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import ModuleType

DECISIVE = ("vllm", "transformers", "torch")
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    "OMP_NUM_THREADS": "1",  # these two keep fork() safe
    "TORCHDYNAMO_DISABLE": "1",
}


def versions() -> dict[str, str]:
    found = {}
    for name in DECISIVE:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def adopt_package() -> None:
    """Makes our modules importable without our site-packages, which could shadow the engine's."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    package = sys.modules["normalize_ckpt"] = ModuleType("normalize_ckpt")
    package.__path__ = [str(here.parent)]


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not pass for an answer
    adopt_package()
    if sys.argv[1:] == ["versions"]:
        answers.write(json.dumps(versions()) + "\n")
    else:
        os.environ.update(ENVIRONMENT)
        from normalize_ckpt.probe.serve import serve

        serve(sys.stdin, answers)
    answers.close()
    os._exit(0)  # torch takes a second to shut down
