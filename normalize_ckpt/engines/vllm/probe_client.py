"""Puts questions to the vLLM that is installed for some interpreter, and remembers the answers."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt import cache, rank_record
from normalize_ckpt.converters.hf.side_files import object_in
from normalize_ckpt.errors import EnvironmentFailure, UsageError
from normalize_ckpt.findings import some
from normalize_ckpt.formats.jsonfile import json_bytes
from normalize_ckpt.formats.safetensors import header_bytes
from normalize_ckpt.layout import Slot
from normalize_ckpt.mappings.files import CONFIG, PROCESSORS
from normalize_ckpt.mappings.vllm.kv_scales import has_default
from normalize_ckpt.mappings.vllm.model_class import GPUS
from normalize_ckpt.model import Model
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.trace import Header, Trace

PROBE = Path(__file__).parents[2] / "probe"
RIGHT_PYTHON = "give --engine-python the python of an environment in which `vllm serve` works"
# Others can change how experts are padded, and need not be set where the files are served.
PASSED_ON = ("VLLM_PLUGINS", "VLLM_PP_LAYER_PARTITION", "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT")
ALSO_TRIED = "sm120"  # with `GPUS`, that is one of each major compute capability


class Install(NamedTuple):
    python: str
    versions: Mapping[str, str]  # of vllm, transformers and torch


class Question(NamedTuple):
    """Of the `model`, only the config and the settings of its processors are passed on."""

    model: Model
    weights: Mapping[str, Header]
    dtype: str
    parallel: Parallel
    gpu: str | None


class Answer(NamedTuple):
    """A trace and the GPU families that it holds for; or else `why` there is none."""

    trace: Trace | None = None
    gpus: tuple[str, ...] = ()
    defaults: tuple[str, ...] = ()
    transformers_backend: bool = False
    why: str = ""
    rejected: bool = False  # by the engine, rather than for a limit of the probe


def find_install(python: str) -> Install:
    python = os.path.expanduser(python)  # noqa: PTH111 (a bare name is looked up on the PATH)
    with closing(Probe(python, "versions")) as probe:
        versions = probe.reply()
    if "vllm" not in versions:
        raise UsageError(f"{python} has no vLLM installed", RIGHT_PYTHON)
    return Install(python, versions)


class Probe:
    """A running probe. Its own words go to a file, from which only a failure is quoted."""

    def __init__(self, python: str, *arguments: str) -> None:
        self._python, self._log, pipe = python, tempfile.TemporaryFile(), subprocess.PIPE  # noqa: SIM115
        command = [python, str(PROBE / "__main__.py"), *arguments]
        env = {k: v for k, v in os.environ.items() if k in PASSED_ON or not k.startswith("VLLM_")}
        try:
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=self._log, env=env, process_group=0
            )
        except OSError as error:
            self._log.close()
            raise UsageError(f"{python} cannot be run: {error.strerror}", RIGHT_PYTHON) from error

    def reply(self, question: object = None) -> dict[str, Any]:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin
        assert stdout
        with suppress(BrokenPipeError):
            stdin.write(json.dumps(question).encode() + b"\n")
            stdin.flush()
        with suppress(ValueError):
            reply = json.loads(stdout.readline())
            if isinstance(reply, dict) and "crashed" not in reply:
                return reply
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        message = f"the probe stopped in {self._python}: {last[-300:] or 'it gave no answer'}"
        raise EnvironmentFailure(message, RIGHT_PYTHON)

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process, self._log, suppress(ProcessLookupError):
            os.killpg(self._process.pid, 9)  # with the fork that may be at work


_running: dict[str, Probe] = {}


@contextmanager
def kept_running(python: str) -> Iterator[None]:
    """Within this, one thread's questions share a process, and so the seconds that imports take."""
    with closing(Probe(python)) as _running[python]:
        try:
            yield
        finally:
            del _running[python]


def ask(install: Install, question: Question) -> Answer:
    slots = {name: Slot(*header) for name, header in sorted(question.weights.items())}
    own = question.model.files
    files = {
        **{name: json_bytes(object_in(own, name)) for name in sorted(PROCESSORS & own.keys())},
        CONFIG: json_bytes(question.model.config),
        "model.safetensors": header_bytes(slots),
    }
    gpus = [question.gpu] if question.gpu else [*GPUS, ALSO_TRIED]
    options = {"dtype": question.dtype, "parallel": question.parallel, "gpus": gpus}
    cached = _cache_entry(install, options, files)
    if known := cached.read():
        return _traced(json.loads(known), gpus[0])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        probe = _running.get(install.python) or stack.enter_context(closing(Probe(install.python)))
        reply = probe.reply({"folder": folder} | options)
    if "trace" not in reply:  # not kept: the install may be mended under the same versions
        return Answer(why=reply.get("rejects") or reply["untraceable"], rejected="rejects" in reply)
    cached.write(json.dumps(reply).encode())
    return _traced(reply, gpus[0])


def _traced(reply: dict[str, Any], gpu: str) -> Answer:
    if unfilled := [name for name in reply["defaults"] if not has_default(name)]:
        return Answer(why=f"nothing in the checkpoint fills all of {some(unfilled)}", rejected=True)
    gpus = sorted([gpu, *reply["holds"]], key=lambda name: int(name[2:]))
    trace = rank_record.decode(reply["trace"])
    return Answer(trace, tuple(gpus), tuple(reply["defaults"]), reply["transformers_backend"])


def _cache_entry(install: Install, options: object, files: Mapping[str, bytes]) -> cache.Entry:
    settings = [os.environ.get(name) for name in PASSED_ON]
    question = json.dumps([install, options, settings, list(files)]).encode()
    code = [*sorted(PROBE.glob("*.py")), Path(rank_record.__file__)]
    return cache.Entry("traces", (question, *files.values(), *map(Path.read_bytes, code)))
