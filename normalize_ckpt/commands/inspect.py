"""What a source is, as it is stored: nothing is repaired and nothing judged."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from normalize_ckpt.converters import adapters
from normalize_ckpt.converters.adapters.sources import read_settings, weight_files_of
from normalize_ckpt.converters.hf.reader import read_hf
from normalize_ckpt.converters.hf.weight_files import has_ranks, read_tensors
from normalize_ckpt.converters.load import find_gguf, whole
from normalize_ckpt.converters.locate import locate
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.gguf import read_gguf
from normalize_ckpt.model import Model
from normalize_ckpt.report import Description
from normalize_ckpt.tensors import Tensor

SIZES = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "num_experts", "num_local_experts", "n_routed_experts",
    "vocab_size", "max_position_embeddings", "tie_word_embeddings", "n_layer", "n_embd", "n_head",
    "d_model", "num_layers",
)  # fmt: skip
ADAPTER_FIELDS = (
    "peft_type",
    "base_model_name_or_path",
    "r",
    "lora_alpha",
    "use_dora",
    "use_rslora",
)
Stored = tuple[str, int, int]  # a tensor's type, values and bytes


def describe(source: str) -> Description:
    path = locate(source)
    if adapters.is_adapter(path):
        settings = read_settings(path if path.is_dir() else path.parent)
        tensors = _stored(read_tensors(weight_files_of(path)).values())
        return _description(path, "PEFT adapter", None, tensors, settings.fields, ADAPTER_FIELDS)
    if file := find_gguf(path):
        return _describe_gguf(file)
    if has_ranks(whole(path)):
        return _describe_ranks(whole(path))
    return _describe_model(read_hf(path, "source", None, bare=True), {})


def _describe_ranks(path: Path) -> Description:
    from normalize_ckpt.converters.ranks import open_ranks
    from normalize_ckpt.converters.ranks.origin import find_origin

    model, files = open_ranks(path, "source", None)
    if not files:
        return _describe_model(model, {})
    model.weights = files.tensors()
    facts: dict[str, Any] = {"tp": files.parallel.tp, "pp": files.parallel.pp}
    with suppress(InputError):  # `check` tells what is wrong
        origin = find_origin(model.draft(), files, None)
        facts |= origin.trace.parallel._asdict()
        if record := origin.record:
            facts |= {**record.versions, "gpu_archs": " ".join(record.gpus)}
    return _describe_model(model, facts)


def _describe_model(model: Model, facts: dict[str, Any]) -> Description:
    if not model.weights:
        model.log.refusals.raise_any()
    fields = model.config | model.text_config | {"quantization": _method(model)} | facts
    tensors = _stored(model.weights.values())
    keys = (*facts, *SIZES, "quantization")
    return _description(model.path, model.format, model.architecture, tensors, fields, keys)


def _method(model: Model) -> Any:
    settings = model.config.get("quantization_config")
    return settings.get("quant_method") if isinstance(settings, dict) else None


def _describe_gguf(path: Path) -> Description:
    gguf = read_gguf(path)
    family = str(gguf.metadata.get("general.architecture"))
    own = (
        key for key in gguf.metadata if key.startswith((f"{family}.", "general.type", "adapter."))
    )
    tensors = [
        (kind.name, data.size // kind.nbytes * kind.values, data.size)
        for kind, _, data in gguf.tensors.values()
    ]
    return _description(path, "gguf", family, tensors, gguf.metadata, own)


def _stored(tensors: Iterable[Tensor]) -> list[Stored]:
    return [(tensor.dtype.label, tensor.size, tensor.nbytes) for tensor in tensors]


def _description(
    path: Path,
    form: str,
    architecture: str | None,
    tensors: list[Stored],
    fields: dict[str, Any],
    keys: Iterable[str],
) -> Description:
    dtypes: Counter[str] = Counter()
    for label, _, nbytes in tensors:
        dtypes[label] += nbytes
    return Description(
        source=path,
        format=form,
        architecture=architecture,
        tensors=len(tensors),
        values=sum(values for _, values, _ in tensors),
        nbytes=dtypes.total(),
        dtypes=dict(dtypes.most_common()),
        settings={k: fields[k] for k in keys if isinstance(fields.get(k), str | int | float)},
    )
