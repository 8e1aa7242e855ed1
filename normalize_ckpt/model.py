"""A model: named weights, a config and side files, whatever it was read from."""

from collections import Counter
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.diagnostics import Diagnostics
from normalize_ckpt.dtypes import MODEL_DTYPES, DType
from normalize_ckpt.errors import require_present
from normalize_ckpt.report import Merge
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
    `unpadded` has the merged weights as they were before --pad-for-tp. The `absent` weights are
    known to be missing, and vLLM serves without them. `as_read` has the tensors as they were
    before any was dequantized. `requested` are the names of the files that --copy matches.
    `settings` has what --set gave, by its file and keys.
    """

    path: Path
    config: Config
    weights: dict[str, Tensor]
    files: dict[str, Path | bytes] = field(default_factory=dict)
    sources: list[Source] = field(default_factory=list)
    log: Diagnostics = field(default_factory=Diagnostics)
    tie: Tie | None = None
    format: str = "safetensors"
    replaced: set[str] = field(default_factory=set)
    packed: set[str] = field(default_factory=set)
    unmerged: dict[str, Tensor] = field(default_factory=dict)
    unpadded: dict[str, Tensor] = field(default_factory=dict)
    absent: frozenset[str] = frozenset()
    requested: set[str] = field(default_factory=set)
    as_read: dict[str, Tensor] = field(default_factory=dict)
    settings: dict[tuple[str, ...], Any] = field(default_factory=dict)
    merge: Merge | None = None  # if it was measured before the weights were quantized
    resaved: frozenset[Path] = frozenset()  # input files that are newer than their SHA256SUMS

    def draft(self) -> "Model":
        """A copy whose config and weights can be changed on trial, with an empty log."""
        config, weights = deepcopy(self.config), dict(self.weights)
        return replace(self, config=config, weights=weights, log=Diagnostics())

    def keys_set_in(self, file: str) -> set[str]:
        return {path[-1] for path in self.settings if path[0] == file}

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


Amend = Callable[[Model], None]  # changes the config, before a reader goes by it
