"""`org/name@revision/path`, and where the Hugging Face cache keeps what it names."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

SCHEME = "hf://"
HUB_ID = re.compile(
    r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(refs/pr/\d+|\w[\w.%+-]*))?(?:/([^*?\0]*))?", re.ASCII
)
PAGE = re.compile(  # as a browser shows a model, a folder or a file
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?!datasets/|spaces/)([\w.-]+(?:/[\w.-]+)??)"
    r"(?:/(?:tree|blob|resolve|commit)/(refs/pr/\d+|[^/?#:]+)(/[^?#:]*)?)?/?(?:[?#].*)?"
)


class HubId(NamedTuple):
    """`path` is a file or a folder in the repository, and empty for the whole."""

    repo: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        """Without the path."""
        return f"{self.repo}@{self.revision}" if self.revision else self.repo

    @property
    def folder_name(self) -> str:
        return f"models--{self.repo.replace('/', '--')}"

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, self.folder_name)

    def snapshot(self) -> Path | None:
        return snapshot_in(self.cache, self.revision or "main")

    def cached(self) -> Path | None:
        return snapshot / self.path if (snapshot := self.snapshot()) else None


def parse_id(text: str, revision: object = None) -> HubId | None:
    if not (match := HUB_ID.fullmatch(text.removeprefix(SCHEME))):
        return None
    repo, own, path = match.groups("")
    chosen = own.replace("%2F", "/") or str(revision or "")
    if ".." in f"{chosen}/{path}".split("/") or "/" in (chosen[:1], path[:1]):
        return None
    return HubId(repo, chosen or None, path.rstrip("/"))


def id_in_url(text: str) -> str | None:
    if not (match := PAGE.fullmatch(text)):
        return None
    repo, revision, path = match.groups("")
    return SCHEME + repo + f"@{revision}" * (revision not in ("", "main")) + unquote(path)


def snapshot_in(repository: Path, revision: str) -> Path | None:
    """Where `repository` is a model's folder in the cache."""
    ref = repository / "refs" / revision
    commit = ref.read_text(errors="replace").strip() if ref.is_file() else revision
    found = repository / "snapshots" / commit
    return found if commit.isalnum() and found.is_dir() else None
