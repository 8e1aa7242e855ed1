"""The engines that an output can be for, and how each is started."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from normalize_ckpt.mappings import sglang
from normalize_ckpt.mappings.vllm.files import rank_file
from normalize_ckpt.parallel import Parallel

# An engine's flags by name, as its YAML file has them.
Flags = dict[str, str | int]


class Target(NamedTuple):
    """`name` is its package's too. `launch` comes before the folder, and `sizes` name TP and PP.

    `rank_flags` are those that an architecture's rank files depend on, beyond the usual ones.
    If it is `probed`, --engine-python can ask it. If it has `lora`, --no-merge can write for it.
    Without tables by release, it has one known `release`, with these `traits`, and
    `free_heads` are the architectures whose heads can be padded.
    """

    name: str
    title: str
    launch: tuple[str, ...]
    sizes: tuple[str, str]
    spread_experts: Callable[[Parallel], Flags]
    rank_file: Callable[[Parallel, int, int | str], str]
    rank_flags: Mapping[str, Mapping[str, str]] = {}
    probed: bool = False
    lora: bool = False
    release: tuple[int, int, int] | None = None
    traits: frozenset[str] = frozenset()
    free_heads: frozenset[str] = frozenset()

    @property
    def serve_file(self) -> str:
        return f"{self.name}.yaml"


VLLM = Target(
    "vllm",
    "vLLM",
    ("vllm", "serve"),
    ("tensor-parallel-size", "pipeline-parallel-size"),
    lambda _: {"enable-expert-parallel": True},
    rank_file,
    probed=True,
    lora=True,
)
SGLANG = Target(
    "sglang",
    "SGLang",
    ("sglang", "serve", "--model-path"),
    ("tp-size", "pp-size"),
    lambda parallel: {"ep-size": parallel.tp},
    sglang.rank_file,
    {name: own.flags for name, own in sglang.CLASSES.items()},
    release=sglang.RELEASE,
    traits=sglang.TRAITS,
    free_heads=sglang.FREE_HEADS,
)
TARGETS = {target.name: target for target in (VLLM, SGLANG)}
