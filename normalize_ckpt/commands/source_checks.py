"""The checksums that came with a source are tested unasked. Only damaged weights refuse it."""

import threading
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

from normalize_ckpt.compute.crcs import Crcs
from normalize_ckpt.compute.hashing import hashing_threads
from normalize_ckpt.compute.integrity import Check, Tell, checks_of, run_checks
from normalize_ckpt.compute.workers import TICK_SECONDS, Stopped
from normalize_ckpt.diagnostics import Diagnostics
from normalize_ckpt.errors import FETCH_AGAIN, InputError
from normalize_ckpt.findings import Finding, count, some
from normalize_ckpt.model import Model
from normalize_ckpt.report import Progress

# Whoever does the work: threads or a cluster.
Checker = Callable[[Sequence[Check], Tell, Progress], None]
SKIP = f"{FETCH_AGAIN}; if it was changed on purpose, pass --no-verify-source"


def check_now(model: Model, progress: Progress | None) -> None:
    """For `check --deep`."""
    checks = SourceChecks(checks_of(model), ())
    run_checks(hashing_threads(None), checks.wanted, checks.tell, progress)
    checks.refuse_damage(model.log, FETCH_AGAIN)
    if edited := checks.failed(weights=False):
        model.log.warn("side-file-edited", _mismatch(edited), _names(edited))


class SourceChecks:
    """`allow` is the job's. What has been told so far may be read from another thread.

    The job itself hashes the `originals`, which go into its output as they are. If it reads on this
    machine's `threads`, it also gives what it reads of zips to `tap`, for their CRCs.
    """

    def __init__(
        self,
        checks: Sequence[Check],
        allow: Collection[str],
        originals: Container[Path] = (),
        threads: int = 0,
    ) -> None:
        self._later = [check for check in checks if check.file in originals and check.is_sha256]
        self._zips = [check for check in checks if threads and not check.digest]
        self.wanted = [c for c in checks if c not in self._later and c not in self._zips]
        self._allow, self._threads = allow, threads
        self._crcs = Crcs(check.file for check in self._zips)
        self.tap = self._crcs.note if self._zips else None
        self._told: list[tuple[Check, bool | None]] = []

    def tell(self, check: Check, passed: bool | None) -> None:
        self._told.append((check, passed))

    def compare(self, digests: Mapping[Path, str]) -> None:
        """The originals', as the job has hashed them."""
        for check in self._later:
            self.tell(check, digests[check.file] == check.digest)

    def failed(self, weights: bool) -> list[Check]:
        failed = (c for c, passed in self._told if passed is False and c.is_weights == weights)
        return sorted(failed, key=lambda check: (check.file, not check.digest))

    def hashed(self) -> set[Path]:
        """The files that have their recorded hash."""
        return {check.file for check, passed in self._told if passed and check.digest}

    def refuse_damage(self, log: Diagnostics, fix: str) -> None:
        if damaged := self.failed(weights=True):
            log.refuse_unless_allowed("file-changed", _mismatch(damaged), fix, _names(damaged))

    def findings(self, verified: bool) -> list[Finding]:
        """For a conversion's report, with or without what was `verified`."""
        log = self._require_sound()
        if edited := self.failed(weights=False):
            message = f"took an edited side file as it is: {_mismatch(edited)}"
            log.note("side-file-edited", message, _names(edited))
        files = {check.file for check, passed in self._told if passed}
        files -= {check.file for check, passed in self._told if passed is False}
        if files and verified:
            log.note("source-verified", f"verified {count(len(files), 'input file')}")
        return log.findings

    def _require_sound(self) -> Diagnostics:
        self.refuse_damage(log := Diagnostics(), SKIP)
        log.allow(self._allow)
        log.refusals.raise_any()
        return log

    @contextmanager
    def beside(self, checker: Checker, progress: Progress | None) -> Iterator[Progress | None]:
        """Runs the checks during the block, and waits for them at its end.

        The block reports its progress to what this yields, which raises at the first mismatch.
        """
        if not (self.wanted or self._zips or self._later):
            yield progress
            return
        stop, share, written = threading.Event(), 0.0, (0, 0)

        def checked(done: int, total: int) -> None:
            nonlocal share
            share = done / total if total else 1.0
            if stop.is_set():
                raise Stopped

        def watch(done: int, total: int) -> None:
            nonlocal written
            written = done, total
            self._require_sound()
            if running.done():
                running.result()
            if progress:  # that of the slower
                progress(min(done, int(share * total)), total)

        def finish(left: Sequence[Check]) -> None:
            watch(*written)
            while wait([running], TICK_SECONDS).not_done:
                watch(*written)
            run_checks(self._threads or 1, left, self.tell, lambda *_: watch(*written), self._crcs)

        with ThreadPoolExecutor(1) as background:
            try:
                running = background.submit(checker, self.wanted, self.tell, checked)
                yield watch
            except InputError:  # a bad value may be damage, which is then the cause to name
                finish(self._zips + self._later)
                raise
            else:
                finish(self._zips)
            finally:
                stop.set()


def _names(checks: Sequence[Check]) -> list[str]:
    return list(dict.fromkeys(str(check.file) for check in checks))


def _mismatch(checks: Sequence[Check]) -> str:
    return f"{some(_names(checks))} does not have the checksum in {checks[0].origin}"
