"""Serving from a bucket. Engines stream a model's safetensors, and need all else on disk."""

import posixpath
import shlex
from collections.abc import Mapping
from pathlib import Path

from normalize_ckpt.buckets.path import BUCKET_URL, BucketPath
from normalize_ckpt.converters.hub.ids import HubId
from normalize_ckpt.converters.locate import command_text
from normalize_ckpt.engines.base import Engine
from normalize_ckpt.mappings.vllm import lora_modules
from normalize_ckpt.model import Model

MOST_KEYS = 1000  # vLLM looks for rank files on the first page of the listing
STREAMED = {"sharded_state": "runai_streamer_sharded"}
COPY = {  # each puts a prefix's files under the same name here
    "s3": "aws s3 sync {url} {copy}",
    "gs": "gcloud storage rsync --recursive {url} {copy}",
    "az": "az storage blob download-batch --source {bucket} --pattern {files} --destination .",
}


def no_rank_streaming(engine: Engine, folder: Path, files: int = 0) -> str | None:
    """Why the engine cannot load rank files from this folder, which has so many files."""
    if not isinstance(folder, BucketPath):
        return None
    if (scheme := str(folder)[:2]) not in engine.streams_ranks:
        return f"{engine.title} does not stream rank files from {scheme}://"
    return f"{engine.title} lists only {MOST_KEYS:,} files there" if files >= MOST_KEYS else None


def streams_as_it_is(model: Model) -> bool:
    """The streamer reads every safetensors file of the folder, whatever its index lists."""
    there = set(model.path.glob("*.safetensors")) if isinstance(model.path, BucketPath) else set()
    return bool(there) and there <= model.sources[0].files.keys()


def shell_command(
    engine: Engine, command: list[str], streams: bool, repositories: Mapping[HubId, Path]
) -> str | None:
    """With the commands that first copy what is in a bucket, but for a model that `streams`."""
    words, copied = list(command), list[BucketPath]()

    def copy_of(url: str) -> str:
        if not BUCKET_URL.match(url):
            return url
        path = BucketPath.of(url)
        copied.append(path.parent if path.suffix in (".jinja", ".gguf") else path)
        return f"./{path.key.name}"

    for place, word in enumerate(command):
        if place == len(engine.launch) and streams and BUCKET_URL.match(word):
            words = [STREAMED.get(each, each) for each in words]
        elif command[place - 1] == lora_modules.FLAG:
            name, path = lora_modules.parsed(word)
            words[place] = lora_modules.spelled(name, copy_of(path))
        else:
            words[place] = copy_of(words[place])
    text = command_text(words, repositories)
    return text and " && ".join([*map(_copy_command, dict.fromkeys(copied)), text])


def _copy_command(folder: BucketPath) -> str:
    (scheme, bucket), name = folder.key.root.split("://"), folder.key.name
    fields = {"url": folder, "copy": f"./{name}", "files": posixpath.join(name, "*")}
    return shlex.join(word.format(bucket=bucket, **fields) for word in COPY[scheme].split())
