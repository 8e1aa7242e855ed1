"""The errors that users see. Each says what is wrong and what to do about it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from os import PathLike
from pathlib import Path

FETCH_AGAIN = "copy or download the file again"
CHECK_ACCESS = "check the credentials, what they allow, and the region (AWS_REGION) and endpoint"


class NormalizeError(Exception):
    """Base of every error that this package raises on purpose."""

    exit_code, code = 3, ""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n  fix: {self.fix}" if self.fix else self.message


class UsageError(NormalizeError):
    """The options are invalid or contradict each other."""

    exit_code = 2


class InputError(NormalizeError):
    """The input was refused: it is damaged, ambiguous or not supported."""

    exit_code = 3

    def __init__(
        self,
        message: str,
        fix: str = "",
        code: str = "",
        subjects: Iterable[object] = (),
        flags: Iterable[str] = (),
    ) -> None:
        """The rest is for `check`. With these `flags`, `convert` would get past the refusal."""
        super().__init__(message, fix)
        self.code, self.subjects, self.flags = code, tuple(map(str, subjects)), tuple(flags)
        self.causes = [self]


@contextmanager
def coded(code: str) -> Iterator[None]:
    """Gives this code to the refusals that have none."""
    try:
        yield
    except InputError as error:
        for cause in error.causes:
            cause.code = cause.code or code
        raise


class Refusals(list[InputError]):
    """Collects the refusals of independent steps, so that all can be told at once."""

    @contextmanager
    def kept(self, code: str = "refused") -> Iterator[None]:
        try:
            with coded(code):
                yield
        except InputError as error:
            for cause in error.causes:
                if all(cause.message != known.message for known in self):
                    self.append(cause)

    def raise_any(self) -> None:
        """As a plain `InputError`, since callers see the name of the class."""
        if self:
            first, *rest = self
            fix = first.fix + f"; `normalize-ckpt check` lists {len(rest)} more" * bool(rest)
            error = InputError(first.message, fix, first.code, first.subjects, first.flags)
            error.causes = list(self)
            raise error from first.__cause__


class EnvironmentFailure(NormalizeError):  # noqa: N818 (EnvironmentError is a builtin)
    """The machine failed us: disk space, permissions, a missing extra or GPU."""

    exit_code = 4


def did_you_mean(typed: object, choices: Iterable[str]) -> str:
    """The start of a fix, or nothing."""
    close = get_close_matches(str(typed).lower(), list(choices), 1, cutoff=0.8)
    return f"did you mean {close[0]}? Otherwise " if close else ""


def require_present(path: Path) -> Path:
    if not path.exists():
        what = "a link to a missing file" if path.is_symlink() else "missing"
        raise InputError(f"{path} is {what}", FETCH_AGAIN, "file-missing", [path.name])
    return path


def changed(path: object) -> InputError:
    return InputError(
        f"{path} changed while it was being read",
        "wait until whatever writes it has finished, then run the same command again",
    )


@contextmanager
def os_failures(path: str | PathLike[str]) -> Iterator[None]:
    """Report an OSError as ours, naming `path` where the system names no file."""
    try:
        yield
    except OSError as error:
        fix = "check the permissions and the free space there, then run the same command again"
        raise EnvironmentFailure(
            f"{error.filename or path}: {error.strerror or error}",
            CHECK_ACCESS if "://" in str(error.filename) else fix,
        ) from error
