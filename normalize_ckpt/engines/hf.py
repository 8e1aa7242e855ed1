"""--target hf: a folder for transformers 5, which is no server and asks nothing more of a model."""

from collections.abc import Sequence
from typing import Self

from normalize_ckpt.engines.base import Engine, Rule
from normalize_ckpt.mappings.release import OVERLOOKED
from normalize_ckpt.options import Options


class Transformers(Engine):
    name, title, newest = "hf", "transformers", (5, 0, 0)
    overlooked = frozenset(OVERLOOKED) - {"gptq-zeros-mislabelled"} | {
        "stray-weights", "experts-renamed", "experts-turned", "config-completed",
        "vision-level-added", "names-restored", "experts-stacked",
    }  # fmt: skip

    @classmethod
    def chosen_by(cls, options: Options) -> Self:
        return cls(cls.newest)

    def rules(self) -> Sequence[Rule]:
        return (self.exempt_plain_projections,)
