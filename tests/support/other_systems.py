"""`python -m tests.support.other_systems SYSTEM ARGUMENTS`: the command, without what Linux has."""

import errno
import fcntl
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

NOT_ON_MACOS = ["posix_fadvise", "posix_fallocate", "sched_getaffinity", "fdatasync", "preadv"]


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def macos():
    for name in NOT_ON_MACOS:
        delattr(os, name)
    from normalize_ckpt.compute import limits

    limits.cgroup_quotas.__defaults__ = (Path(os.devnull, "none"),) * 2


def network_mount():
    fcntl.flock, os.posix_fadvise = failing(errno.ENOLCK), failing(errno.EINVAL)


def windows():
    """Only our own modules are told so. Folders do not open, and an open file cannot be removed."""
    macos()
    del os.pread, os.killpg, signal.SIGHUP
    from normalize_ckpt.compute import limits
    from normalize_ckpt.pipeline.write import lock

    lock.sys = limits.sys = SimpleNamespace(platform="win32")
    flock, unlink, opened = fcntl.flock, Path.unlink, os.open

    def locking(descriptor, mode, length):
        try:
            flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            failing(errno.EACCES)()

    def unlink_if_closed(path, missing_ok=False):
        if path.resolve() in {link.resolve() for link in Path("/proc/self/fd").glob("*")}:
            failing(errno.EACCES)()
        unlink(path, missing_ok)

    def open_no_folder(path, *arguments, **keywords):
        if Path(path).is_dir():
            failing(errno.EACCES)()
        return opened(path, *arguments, **keywords)

    Path.unlink, os.open, shutil._use_fd_functions = unlink_if_closed, open_no_folder, False
    import subprocess  # noqa: F401 (it takes msvcrt as a sign of Windows)

    msvcrt = SimpleNamespace(locking=locking, LK_NBLCK=2)
    sys.modules.update(fcntl=None, resource=None, msvcrt=msvcrt)


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    from normalize_ckpt import cli
    from normalize_ckpt.pipeline.write import output

    output.WRITEBACK_BYTES = 1
    cli.main()
