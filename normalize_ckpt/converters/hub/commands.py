"""Serve commands for what is on the Hub. An engine takes a repository, and its revision."""

import glob
import shlex
from collections.abc import Mapping
from pathlib import Path

from normalize_ckpt.converters.hub.ids import HubId


def with_ids(command: list[str], folders: Mapping[HubId, Path]) -> str:
    """`command` without our folders. What cannot be served by its id is downloaded first."""
    words, downloads = list(command), []
    for place, word in enumerate(command):
        for hub_id, folder in folders.items():
            name, found, inner = word.partition(str(folder))  # an adapter comes as name=path
            if not found:
                continue
            name, inner = name.replace(folder.name, Path(hub_id.repo).name), inner.lstrip("/")
            if inner or (name and hub_id.revision) or Path(hub_id.repo).exists():
                copy = str(hub_id).replace("/", "--")
                downloads.append(_download(hub_id, inner, (folder / inner).is_dir(), copy))
                words[place] = f"{name}./{Path(copy, inner)}"
            else:
                words[place] = name + hub_id.repo
                words += ["--revision", hub_id.revision] if hub_id.revision else []
    return " && ".join(map(shlex.join, [*downloads, words]))


def _download(hub_id: HubId, inner: str, is_folder: bool, copy: str) -> list[str]:
    revision = ["--revision", hub_id.revision] if hub_id.revision else []
    only = [f"--include={glob.escape(inner)}{'/*' * is_folder}"] if inner else []
    return ["hf", "download", hub_id.repo, *revision, *only, "--local-dir", copy]
