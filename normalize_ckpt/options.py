"""A job's options, as `commands.arguments` has checked them."""

from dataclasses import dataclass, field
from math import inf

from normalize_ckpt.converters.load import Request
from normalize_ckpt.dtypes import DType
from normalize_ckpt.mappings.release import Version
from normalize_ckpt.parallel import Parallel

DEFAULT_SHARD_BYTES = 5_000_000_000


@dataclass(frozen=True)
class Criteria:
    """What a model is evaluated on, and against. `text` is the content of --text."""

    text: str | None = None
    max_bits_per_byte: float | None = None
    max_kl: float | None = None
    server: str | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Options:
    request: Request = field(default_factory=Request)
    target: str = "vllm"
    engine_version: Version | None = None
    engine_python: str | None = None
    gpu_arch: str | None = None
    parallel: Parallel = field(default_factory=Parallel)
    layout: str | None = None
    dtype: DType | None = None
    quantize: str | None = None
    keep_precision: tuple[str, ...] = ()
    pad_vocab: int | None = None
    pad_for_tp: bool = False
    no_merge: bool = False
    device: str = "auto"
    threads: int | None = None
    max_memory: int | None = None
    max_shard_size: int = DEFAULT_SHARD_BYTES
    link: bool = False
    largest_link: float = inf  # a shard stays as large as it is, unless a size was asked for
    ray: str | None = None
    verify_source: bool = False
    no_verify_source: bool = False
    allow: tuple[str, ...] = ()
    criteria: Criteria | None = None  # with --eval
    dry_run: bool = False
    force: bool = False

    @property
    def tp(self) -> int:
        return self.parallel.tp

    @property
    def scheme(self) -> str | None:
        """The one to quantize to, if that is not the source's own."""
        return None if self.request.keep_format else self.quantize
