"""What a source is, as it is stored."""

from collections import Counter
from math import prod
from pathlib import Path

from normalize_ckpt.converters import adapters
from normalize_ckpt.converters.adapters.sources import read_settings, weight_files_of
from normalize_ckpt.converters.contents import Contents, entries
from normalize_ckpt.converters.hf.weight_files import read_tensors
from normalize_ckpt.converters.locate import locate
from normalize_ckpt.converters.readers import GGUF, find_reader
from normalize_ckpt.mappings.names import natural
from normalize_ckpt.paths import folder_of
from normalize_ckpt.report import Description

ADAPTER_FIELDS = (
    "peft_type", "base_model_name_or_path", "r", "lora_alpha", "use_dora", "use_rslora",
)  # fmt: skip


def describe(source: str, list_tensors: bool) -> Description:
    contents = _contents(locate(source))
    dtypes: Counter[str] = Counter()
    for label, _, nbytes in contents.tensors.values():
        dtypes[label] += nbytes
    names = sorted(contents.tensors, key=natural) if list_tensors else ()
    keys = ("name", "dtype", "shape", "nbytes")
    return Description(
        source=contents.path,
        format=contents.format,
        architecture=contents.architecture,
        tensors=len(contents.tensors),
        values=sum(prod(shape) for _, shape, _ in contents.tensors.values()),
        nbytes=dtypes.total(),
        dtypes=dict(dtypes.most_common()),
        settings={k: v for k, v in contents.settings.items() if isinstance(v, str | int | float)},
        tensor_list=tuple(dict(zip(keys, (n, *contents.tensors[n]), strict=True)) for n in names),
    )


def _contents(path: Path) -> Contents:
    if not adapters.is_adapter(path):
        reader, found = find_reader(path, GGUF)  # even where rank files lie beside it
        return reader.describe(found)
    settings = read_settings(folder_of(path))
    tensors = entries(read_tensors(weight_files_of(path)))
    fields = {key: settings.get(key) for key in ADAPTER_FIELDS}
    return Contents(path, f"{settings.trainer or 'PEFT'} adapter", None, tensors, fields)
