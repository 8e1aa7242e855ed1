"""Conversions in processes of their own, to which things happen. Forking keeps them cheap."""

import itertools
import multiprocessing
import os
import resource
import signal
import sys

from normalize_ckpt import NormalizeError, convert
from normalize_ckpt.pipeline.write import output, store

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "normalize_ckpt.commands.convert", "safetensors"])
CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir"}
NOBODY = 65534


def apart(mishap, *arguments, **options):
    """The exit code. `mishap` is a function below and its argument; the rest is for `convert`."""
    process = FORKS.Process(target=_run, args=(mishap, arguments, options))
    process.start()
    process.join()
    return process.exitcode


def _run(mishap, arguments, options):
    mishap[0](*mishap[1:])
    try:
        convert(*arguments, **options)
    except NormalizeError as error:
        arguments[1].with_name("error").write_text(str(error))
        sys.exit(error.exit_code)


def killed_at(moment):
    """A moment is the one before a write, or before a change to a folder."""
    moments, write = itertools.count(), output.Output.write

    def tick():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    output.Output.write = lambda self, data: tick() or write(self, data)
    sys.addaudithook(lambda event, _: event in CHANGES and tick())


def killed_after(parts):
    begun, attempt = itertools.count(), store.PartStore.attempt

    def begin(self, job):
        if next(begun) == parts:
            os.kill(os.getpid(), signal.SIGKILL)
        return attempt(self, job)

    store.PartStore.attempt = begin


def limited(what, most):
    resource.setrlimit(what, (most, most))


def unprivileged(source, scratch):
    """Root reads anything. A first job imports all that is needed, while that is still allowed."""
    convert(source, scratch)
    if not os.geteuid():
        os.setuid(NOBODY)
