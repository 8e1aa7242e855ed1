"""The formats that a model can be read from. A format is a module and a row here.

Every job asks each format whether the source is its own. The larger ones load the rest only if so.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.converters.contents import Contents, contents_of
from normalize_ckpt.converters.gguf.files import describe_gguf, find_gguf
from normalize_ckpt.converters.hf.reader import read_hf
from normalize_ckpt.converters.megatron.folders import find_megatron
from normalize_ckpt.converters.mlx import describe_mlx, find_mlx, read_mlx
from normalize_ckpt.converters.ranks import describe_ranks, find_ranks, read_ranks
from normalize_ckpt.converters.unread import find_unread, refuse_unread
from normalize_ckpt.mappings.vllm.saved import SourceEngine
from normalize_ckpt.model import Amend, Model


class Reader(NamedTuple):
    """`detect` gives the path that the other two take, if the source has this format.

    `read` also takes the source's role, --base, --source-engine, and what to call once the model
    has its config. `describe` is for `inspect`.
    """

    detect: Callable[[Path], Path | None]
    read: Callable[[Path, str, Path | None, SourceEngine | None, Amend], Model]
    describe: Callable[[Path], Contents]


def _read_gguf(path: Path, role: str, base: Path | None, _: object, amend: Amend) -> Model:
    """The file's own metadata says how to read its tensors."""
    from normalize_ckpt.converters.gguf.model import read_gguf_model

    amend(model := read_gguf_model(path, role, base))
    return model


def _read_megatron(path: Path, role: str, base: Path | None, _: object, amend: Amend) -> Model:
    from normalize_ckpt.converters.megatron.model import read_megatron

    return read_megatron(path, role, base, amend)


def _describe_megatron(path: Path) -> Contents:
    from normalize_ckpt.converters.megatron.model import describe_megatron

    return describe_megatron(path)


RANKS = Reader(find_ranks, read_ranks, describe_ranks)
GGUF = Reader(find_gguf, _read_gguf, describe_gguf)
MEGATRON = Reader(find_megatron, _read_megatron, _describe_megatron)
MLX = Reader(find_mlx, read_mlx, describe_mlx)
UNREAD = Reader(find_unread, refuse_unread, refuse_unread)
HF = Reader(  # it takes what is left, trainers' checkpoints too, and says what that lacks
    lambda path: path,
    lambda path, role, base, _, amend: read_hf(path, role, base, amend=amend),
    lambda path: contents_of(read_hf(path, "source", None, bare=True)),
)
READERS = (RANKS, GGUF, MEGATRON, MLX, UNREAD, HF)


def find_reader(path: Path, *preferred: Reader) -> tuple[Reader, Path]:
    readers = dict.fromkeys((*preferred, *READERS))  # on the Hub, a second look is a request
    return next((each, found) for each in readers if (found := each.detect(path)))
