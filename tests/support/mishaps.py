"""Conversions in processes of their own, to which things happen. Forking keeps them cheap."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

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


def convert_with(variables, arguments, options):
    """A fork has the variables that its server was started with."""
    os.environ.update(variables)
    convert(*arguments, **options)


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


def on_a_mount(renames_files, moment=None):
    """Of an object store: no hard links, no appending, and no renaming of folders."""

    def refuse(event, arguments):
        rename = event == "os.rename" and (not renames_files or Path(arguments[0]).is_dir())
        if rename or event == "os.link" or (event == "open" and arguments[2] & os.O_APPEND):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    sys.addaudithook(refuse)
    killed_at(moment)


def limited(what, most):
    resource.setrlimit(what, (most, most))


def unprivileged(source, scratch):
    """Root reads anything. A first job imports all that is needed, while that is still allowed."""
    convert(source, scratch)
    if not os.geteuid():
        os.setuid(NOBODY)
