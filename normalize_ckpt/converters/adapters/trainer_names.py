"""Adapters under a trainer's own names for the modules, and in its own order of rows."""

import re
from collections.abc import Callable

from normalize_ckpt.converters.adapters.adapter import PREFIX, Adapter, Factors
from normalize_ckpt.converters.repairs.names import renamed
from normalize_ckpt.converters.trainers.dialects import DIALECTS
from normalize_ckpt.converters.trainers.renaming import hf_name
from normalize_ckpt.converters.trainers.translate import unpermuted
from normalize_ckpt.converters.trainers.vendor_names import KEYS, QUERIES
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.files import VOCABULARIES
from normalize_ckpt.mappings.names import canonical_name
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Tensor

META, TORCHTUNE = (next(d for d in DIALECTS if d.owner == name) for name in ("Meta", "torchtune"))
# By model type, whether these trainers hold the rows of Q and K in Meta's order.
META_ORDER = dict.fromkeys((*META.paired, "ministral3", "gemma", "gemma2"), True)
META_ORDER |= dict.fromkeys((*META.plain, *TORCHTUNE.plain, "phi3"), False)
HEADS = {"q_proj": QUERIES, "k_proj": KEYS}


def translate(adapter: Adapter, model: Model) -> None:
    """Only the names that mean nothing in the base are changed."""
    if adapter.trainer:
        return
    known = {canonical_name(name, model.model_type) for name in model.weights}

    def strangers() -> list[str]:
        names = ((m, canonical_name(f"{m}.weight", model.model_type)) for m in adapter.modules)
        return [module for module, name in names if name not in known]

    if wrapped := [m for m in adapter.modules if PREFIX in m]:  # by TRL, or by PEFT a second time
        _rename(adapter, lambda name: name.replace(PREFIX, "").removeprefix("pretrained_model."))
        done = f"removed a trainer's prefix from names such as {wrapped[0]}"
        model.log.note("adapter-renamed", done, wrapped)
    dialect = TORCHTUNE if adapter.from_torchtune else META
    names = {m: hf_name(dialect, f"{m}.weight").removesuffix(".weight") for m in strangers()}
    unknown = [module for module, name in names.items() if not name]
    if unknown and adapter.from_torchtune:
        message = f"{adapter.path}: there is no Hugging Face name for torchtune's {some(unknown)}"
        raise InputError(message, "merge it with torchtune, and convert the result")
    if len(unknown) < len(names):
        _from_dialect(adapter, model, {old: new for old, new in names.items() if new})
    elif len(unknown) == len(adapter.modules) and (prefix := _own_prefix(adapter, model)):
        _rename(adapter, lambda name: name.removeprefix(prefix))
        message = f"removed the prefix {prefix} from the adapter's names, as the base has none"
        model.log.warn("adapter-prefix-removed", message, [prefix])


def _from_dialect(adapter: Adapter, model: Model, names: dict[str, str]) -> None:
    _rename(adapter, lambda name: names.get(name, name))
    for module in names.values():
        adapter.modules[module] = _reordered(adapter, model, module)
    # These trainers adapt every layer, which shows up a base that has more.
    adapter.settings.fields.setdefault(
        "target_modules", [*{m.split(".")[-1] for m in names.values()}]
    )
    if VOCABULARIES & model.files.keys():  # Mistral's copy of the base's own tokenizer
        adapter.files.pop("tekken.json", None)
    message = "converted the adapter's names and its order of Q and K rows to Hugging Face's"
    model.log.note("adapter-renamed", message, names.values())


def _own_prefix(adapter: Adapter, model: Model) -> str | None:
    """What stands before every name, where a trainer held the model inside a class of its own."""
    first = next(iter(adapter.modules), "")
    for prefix in (first[: dot.end()] for dot in re.finditer(r"\.", first)):
        if not all(module.startswith(prefix) for module in adapter.modules):
            break
        if any(f"{m.removeprefix(prefix)}.weight" in model.weights for m in adapter.modules):
            return prefix
    return None


def _rename(adapter: Adapter, rule: Callable[[str], str]) -> None:
    when = "without the trainer's names"
    adapter.trained_as = {rule(old): adapter.trained_as.get(old, old) for old in adapter.modules}
    adapter.modules = renamed(adapter.path, adapter.modules, rule, when)
    adapter.whole = renamed(adapter.path, adapter.whole, rule, when)


def _reordered(adapter: Adapter, model: Model, module: str) -> Factors:
    factors, config = adapter.modules[module], model.text_config
    key, paired = (
        HEADS.get(module.rpartition(".")[2]),
        META_ORDER.get(str(config.get("model_type"))),
    )
    if not key or paired is False:
        return factors
    if not paired:
        raise InputError(
            f"{adapter.path} has a trainer's own names, and its order of the Q and K rows is not "
            f"known for the model type {model.model_type}",
            "check the base, or export the adapter in PEFT's format",
        )
    heads = config.get(key) or config.get(QUERIES)

    def in_halves(tensor: Tensor) -> Tensor:
        rows = sum(tensor.shape[:1])
        if type(heads) is not int or heads < 1 or not tensor.size or not rows or rows % (2 * heads):
            return tensor  # the merge refuses its shape
        return unpermuted(tensor, heads)

    return {role: t if role == "down" else in_halves(t) for role, t in factors.items()}
