"""From what a user typed to a path on this machine."""

import re
import shlex
from pathlib import Path

from normalize_ckpt.errors import InputError
from normalize_ckpt.paths import expanded

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def refuse_url(text: str) -> None:
    if re.match(r"\w\w+:/", text):  # a Path has lost the second slash
        raise InputError(f"{text} is a URL", "convert between local folders, and sync the result")


def locate(text: str, revision: str | None = None) -> Path:
    """A local path, or else a model in the Hugging Face cache."""
    refuse_url(text)
    if (path := expanded(text)).exists():
        return _snapshot(path) or path
    if HUB_ID.fullmatch(text) and (cached := _cached(text, revision)):
        return cached
    fix = "check the path"
    if HUB_ID.fullmatch(text) and not ("/" in text and path.parent.exists()):
        fix += f"; for a model on the Hub, run `hf download {shlex.quote(text)}` first"
    raise InputError(f"{text} does not exist", fix)


def _snapshot(path: Path) -> Path | None:
    """Of the main branch, where `path` is a repository's folder in the Hugging Face cache."""
    if not (main := path / "refs" / "main").is_file():
        return None
    commit = main.read_text(errors="replace").strip()
    return found if commit.isalnum() and (found := path / "snapshots" / commit).is_dir() else None


def _cached(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "adapter_config.json"):
        try:
            found = try_to_load_from_cache(repo, name, revision=revision)
        except ValueError:  # not a valid id after all
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None


def display_name(path: Path) -> str:
    """A name that gives away nothing about this machine."""
    path = path.resolve() if path.name in ("", "..") else path.absolute()
    repository = path.parent.parent.name
    if path.parent.name == "snapshots" and repository.startswith("models--"):
        return f"{repository.removeprefix('models--').replace('--', '/')}@{path.name}"
    return path.name
