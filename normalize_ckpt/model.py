"""A model: named weights, a config and side files, whatever it was read from."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.dtypes import MODEL_DTYPES, DType
from normalize_ckpt.errors import Refusals, require_present
from normalize_ckpt.findings import Finding, Problem
from normalize_ckpt.tensors import Tensor

Config = dict[str, Any]
DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers reads the second before version 4.56
TIED = "tie_word_embeddings"
Stamp = tuple[int, int, int, int]


def stamp(path: Path) -> Stamp:
    """Changes whenever the file does. Two steps of a training run differ in nothing cheaper."""
    status = require_present(path).stat()
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


class Source(NamedTuple):
    """A checkpoint that went into a model. Its files were stamped before they were read."""

    role: str
    path: Path
    files: dict[Path, Stamp]

    @staticmethod
    def of(role: str, path: Path, files: Iterable[Path]) -> "Source":
        source = Source(role, path, {})
        source.add(files)
        return source

    def add(self, files: Iterable[Path]) -> None:
        self.files.update({file: stamp(file) for file in files})


class Tie(NamedTuple):
    """Two weights that loaders take for one. It is not `certain` where the config is silent.

    It is not `separable` where tying does more than share a matrix, or the head's name is unknown.
    """

    embedding: str
    head: str
    certain: bool = True
    separable: bool = True


@dataclass
class Model:
    """Weights have the vendor's Hugging Face names. Both sides of a `tie` are among them.

    `packed` weights are the parts of quantized layers, which stay as they are. `unmerged` has
    each weight that an adapter adds to, as it was before; `replaced` are those that one gave anew.
    `unpadded` has the merged weights as they were before --pad-for-tp.

    `findings` are what `convert` reports. `problems`, `refusals` and `doubts` are what `check`
    does: what is wrong with the source, what stops a conversion, and what could not be judged.
    """

    path: Path
    config: Config
    weights: dict[str, Tensor]
    files: dict[str, Path | bytes] = field(default_factory=dict)
    sources: list[Source] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    refusals: Refusals = field(default_factory=Refusals)
    doubts: list[Finding] = field(default_factory=list)
    tie: Tie | None = None
    format: str = "safetensors"
    replaced: set[str] = field(default_factory=set)
    packed: set[str] = field(default_factory=set)
    unmerged: dict[str, Tensor] = field(default_factory=dict)
    unpadded: dict[str, Tensor] = field(default_factory=dict)

    @property
    def architecture(self) -> str | None:
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else None

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def text_config(self) -> Config:
        """Where the language model's sizes are."""
        nested = self.config.get("text_config")
        return nested if isinstance(nested, dict) else self.config

    @property
    def distinct_weights(self) -> dict[str, Tensor]:
        """Without a tied head, as the hf layout has them."""
        head = self.tie.head if self.tie else None
        return {name: weight for name, weight in self.weights.items() if name != head}

    @property
    def declared_dtype(self) -> DType | None:
        labels = (config.get(k) for config in (self.config, self.text_config) for k in DTYPE_KEYS)
        found = (MODEL_DTYPES.get(str(label).removeprefix("torch.")) for label in labels)
        return next(filter(None, found), None)

    @property
    def stored_dtype(self) -> DType | None:
        """The type that most plain values have."""
        sizes: Counter[DType] = Counter()
        for name, weight in self.weights.items():
            if weight.dtype in MODEL_DTYPES.values() and name not in self.packed:
                sizes[weight.dtype] += weight.size
        return sizes.most_common(1)[0][0] if sizes else None

    def declare_dtype(self, dtype: DType) -> None:
        for nested in self.config.values():
            if isinstance(nested, dict) and "model_type" in nested:
                nested.update({key: dtype.label for key in DTYPE_KEYS if key in nested})
        self.config.update(dict.fromkeys(DTYPE_KEYS, dtype.label))

    def note(self, code: str, message: str, subjects: Iterable[str] = ()) -> None:
        self.findings.append(Finding(code, message, tuple(subjects)))

    def warn(self, code: str, message: str, subjects: Iterable[str] = ()) -> None:
        self.findings.append(Finding(code, message, tuple(subjects), warning=True))

    def repair(self, code: str, wrong: str, done: str, subjects: Iterable[str] = ()) -> None:
        """Something that was `wrong` with the source, and what was `done` about it."""
        names = tuple(subjects)
        self.note(code, done, names)
        self.mend(code, wrong, names)

    def mend(self, code: str, wrong: str, subjects: Iterable[str] = ()) -> None:
        """Something wrong with the source that any conversion puts right, with nothing to tell."""
        self.problems.append(Problem(code, wrong, tuple(subjects), "convert it", repairable=True))

    def flaw(self, code: str, wrong: str, fix: str, subjects: Iterable[str] = ()) -> None:
        """Something that stays wrong in the output, and yet is no reason to withhold that."""
        names = tuple(subjects)
        self.warn(code, f"{wrong}; {fix}", names)
        self.problems.append(Problem(code, wrong, names, fix))

    def doubt(self, code: str, message: str, subjects: Iterable[str] = ()) -> None:
        self.doubts.append(Finding(code, message, tuple(subjects), warning=True))
