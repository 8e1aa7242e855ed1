"""Which of a model's weights an adapter's name means."""

from collections import defaultdict

from normalize_ckpt.converters.adapters.adapter import Adapter
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.names import canonical_name
from normalize_ckpt.mappings.vllm.files import RANK_FORMAT
from normalize_ckpt.model import Model

RIGHT_BASE = "check that the base is the model that this adapter was trained on"


class Targets:
    """Adapters name modules as they were in memory, which is not always as they are on disk.

    Other adapters have changed the `earlier` weights. `refitted` modules are fused otherwise.
    """

    def __init__(self, model: Model, adapter: Adapter) -> None:
        self.model, self.adapter = model, adapter
        self.earlier, self.refitted = set(model.unmerged), list[str]()
        self._type = model.model_type
        self._by_canonical_name: defaultdict[str, list[str]] = defaultdict(list)
        self._told: set[str] = set()
        self._claims: dict[str, str] = {}
        for name in model.weights:
            self._by_canonical_name[canonical_name(name, self._type)].append(name)

    def find(self, name: str) -> str | None:
        found = [name]
        if name not in self.model.weights:
            found = self._by_canonical_name[canonical_name(name, self._type)]
        if len(found) > 1:
            raise self.refusal(f"{name} could mean any of {some(found)}")
        if self.model.packed and (not found or found[0] in self.model.packed):
            message = f"{self.model.path} is quantized, so {self.adapter.path} cannot change {name}"
            fix = "pass --dequantize or --quantize keep, or give the unquantized base"
            raise InputError(message, fix, "base-quantized", [name], ["--dequantize"])
        if found and (other := self._claims.setdefault(found[0], name)) != name:
            raise self.refusal(f"{other} and {name} both mean {found[0]}")
        return found[0] if found else None

    def require(self, name: str) -> str:
        if not (found := self.find(name)):
            joined = self.model.format == RANK_FORMAT
            fix = f"{RIGHT_BASE}; rank files omit what vLLM does not load, so use the original"
            raise self.refusal(f"the base has no {name}", fix if joined else RIGHT_BASE)
        return found

    def has_told(self, code: str) -> bool:
        """False only the first time, so that what holds for every layer is said once."""
        told = code in self._told
        self._told.add(code)
        return told

    def refusal(self, why: str, fix: str = RIGHT_BASE) -> InputError:
        return InputError(f"{self.adapter.path} does not fit {self.model.path}: {why}", fix)
