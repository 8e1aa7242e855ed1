"""Where Megatron-LM, Megatron-Bridge, NeMo, verl, slime and ms-swift put the parts of a step."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.converters.hf.weight_files import find_weights
from normalize_ckpt.converters.trainers.folders import METADATA, matching, several
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.access import open_binary
from normalize_ckpt.formats.jsonfile import read_object, read_text
from normalize_ckpt.formats.refusals import unsupported
from normalize_ckpt.mappings.files import CONFIG, SETTINGS

TRACKER, BACKEND, COMMON = "latest_checkpointed_iteration.txt", "metadata.json", "common.pt"
STEP = re.compile(r"(iter_|global_step_|checkpoint-)0*(\d+)|release")
RANK = re.compile(r"mp_rank_\d\d(_\d{3}){0,2}")
# The folder of the shards, from that of a step: NeMo's, and verl's now and formerly. Where verl
# saved the model as safetensors, only its optimizer has shards.
SHARDS = ("weights", "model/dist_ckpt", "dist_ckpt", "optimizer/dist_ckpt", "extra/dist_ckpt")
# From the step's folder again: where a config or a tokenizer may be.
HOMES = ("model/huggingface", "huggingface", "tokenizer", "context/nemo_tokenizer")
RESAVE = "load it in Megatron, and save it with --ckpt-format torch_dist"


class Step(NamedTuple):
    """`tracker` is the file that chose this step among those of a run."""

    folder: Path
    shards: Path
    tracker: Path | None = None

    def home_of(self, name: str) -> Path | None:
        """The nearest folder that has a file of this name. People also put one beside the steps."""
        run = [_above(self.folder)] * bool(STEP.fullmatch(self.folder.absolute().name))
        homes = (*(self.folder / home for home in HOMES), self.folder, *run)
        return next((home for home in homes if (home / name).exists()), None)

    @property
    def home(self) -> Path:
        return self.home_of(CONFIG) or self.home_of(SETTINGS) or self.shards


def find_megatron(path: Path) -> Path | None:
    """ms-swift saves safetensors beside its shards, and those are the model."""
    if path.is_dir() and next(_steps_in(path), None):
        return None if find_weights(path) else path
    return None


def step_of(path: Path) -> Step:
    steps = list(_steps_in(path))
    if steps[0].tracker and not (steps[0].tracker.exists() or steps[1:]):
        return steps[0]._replace(tracker=None)
    if not (tracker := steps[0].tracker):
        return steps[0]
    named = {step.folder.relative_to(path).parts[0]: step for step in steps}
    if not tracker.exists():
        names = sorted(named, key=lambda name: (len(name), name))
        raise several(
            path, "steps", names, f"give the one that you mean, such as {path / names[-1]}"
        )
    latest = read_text(tracker).strip()
    for name, step in named.items():
        if (match := STEP.fullmatch(name)) and (latest.lstrip("0") or "0") == (match[2] or name):
            return step
    message = f"{tracker} names the step {latest[:40]!r}, which is not there"
    raise InputError(message, "give a step's folder as the source", "file-missing", [TRACKER])


def _steps_in(path: Path) -> Iterator[Step]:
    """The folder's own, or else those of the run that it is."""
    if step := _step_at(path):
        yield step
        return
    for match in matching(path, STEP):
        if step := _step_at(path / match[0]):
            yield step._replace(tracker=path / TRACKER)


def _step_at(folder: Path) -> Step | None:
    if _is_megatron(folder):
        for place in SHARDS:
            if folder.absolute().match(place):
                return Step(_above(folder, place.count("/") + 1), folder)
        return Step(folder, folder)
    places = ((step, step / place) for step in (folder, folder / "actor") for place in SHARDS)
    return next((Step(step, shards) for step, shards in places if _is_megatron(shards)), None)


def _above(folder: Path, levels: int = 1) -> Path:
    plain = len(folder.parts) > levels and ".." not in folder.parts
    return (folder if plain else folder.resolve()).parents[levels - 1]


def _is_megatron(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    if _backend(folder) or matching(folder, RANK):
        return True
    if not (folder / METADATA).is_file():
        return False
    with open_binary(folder / METADATA) as index:
        return (folder / COMMON).exists() or b"self_attention.linear_" in index.read(1 << 20)


def _backend(folder: Path) -> object:
    with suppress(InputError):  # other programs use the name too
        return read_object(folder / BACKEND).get("sharded_backend")
    return None


def require_torch_dist(shards: Path) -> None:
    if matching(shards, RANK):
        raise unsupported(shards, "it is in Megatron's older format, with a folder a rank", RESAVE)
    if (backend := _backend(shards)) not in (None, "torch_dist"):
        raise unsupported(shards, f"it is in Megatron's {backend!s:.40} format", RESAVE)
