"""Runs one tree's command line: a request on each line of stdin, and a reply on each of stdout.

It is started by path with the tree as PYTHONPATH, and uses only what is public. It imports the
tool once and forks for each request, since starting up would take longer than most cases.
"""

# ruff: noqa: T201
import dataclasses
import inspect
import itertools
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import normalize_ckpt
from normalize_ckpt.cli import main

KILLED_AT_RENAME = 3  # each finished part is renamed, so this leaves two of them


def describe(thing):
    if not callable(thing):
        return type(thing).__name__
    found = {"module": thing.__module__}
    if isinstance(thing, type):
        public = (name for name in dir(thing) if not name.startswith("_"))
        found["attributes"] = dict.fromkeys(public)
        found["bases"] = [base.__name__ for base in thing.__mro__]
        found["exit_code"] = repr(getattr(thing, "exit_code", None)).partition(" at ")[0]
    if dataclasses.is_dataclass(thing):
        found["frozen"] = thing.__dataclass_params__.frozen
    signature = inspect.signature(thing.__init__ if isinstance(thing, type) else thing)
    found["parameters"] = {name: f"{p.kind.name} {p}" for name, p in signature.parameters.items()}
    return found | {"returns": str(signature.return_annotation)}


def warm_up():
    """Loads the modules and compiles the kernels that most cases need."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("samples/adapter", "samples/models/tiny-q8_0.gguf", "ranks/vllm"):
            normalize_ckpt.convert(name, scratch, tp=2, force=True)
            normalize_ckpt.check(name, deep=True)
            normalize_ckpt.inspect(name)
            normalize_ckpt.diff(name, scratch)


def run(words, folder, killed):
    """In the child, where it never returns."""
    os.chdir(folder)
    if killed:
        renames = itertools.count(1)

        def die(event, _):
            if event == "os.rename" and next(renames) == KILLED_AT_RENAME:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die)
    sys.argv, code = ["normalize-ckpt", *words], 0
    try:
        if words == ["API"]:
            names = normalize_ckpt.__all__
            print(json.dumps({name: describe(getattr(normalize_ckpt, name)) for name in names}))
        else:
            main()
    except SystemExit as stop:
        code = stop.code
    except BaseException as error:  # without the traceback, whose paths differ between trees
        print(f"Traceback: {error!r}", file=sys.stderr)
        code = 1
    sys.stdout.flush()
    os._exit(code)


def answer(request):
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        if not (child := os.fork()):
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            run(**request)
        reply = {"exit code": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}
        for name, file in (("stdout", out), ("stderr", err)):
            file.seek(0)
            reply[name] = file.read().decode(errors="backslashreplace")
        return reply


if __name__ == "__main__":
    # An installed copy would silently stand in for a tree that has no package.
    assert Path(normalize_ckpt.__file__).is_relative_to(os.environ["PYTHONPATH"])
    warm_up()
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), flush=True)
