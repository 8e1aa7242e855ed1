"""A GGUF model."""

import json
import re
from collections import Counter
from pathlib import Path

from normalize_ckpt.converters import hf
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.formats.gguf import Blocks, Gguf, parts_of, read_gguf, shortest_float32
from normalize_ckpt.formats.jsonfile import json_bytes
from normalize_ckpt.formats.stored import read_bytes
from normalize_ckpt.mappings import gguf_tokenizer
from normalize_ckpt.mappings.architectures import Architecture, architecture_of
from normalize_ckpt.mappings.files import NAMED_TEMPLATES, SETTINGS, TEMPLATE, VOCABULARIES
from normalize_ckpt.mappings.gguf_config import USE_BASE, config_of, dialect_of
from normalize_ckpt.model import Model, Source
from normalize_ckpt.tensors import (
    Codec,
    Component,
    Computed,
    Gathered,
    Packed,
    Stored,
    Tensor,
    cast,
    reshaped,
    strided,
)

ROPE_DIVISORS, EMBEDDING, HEAD = "rope_freqs.weight", "token_embd.weight", "output.weight"
NOT_MODELS = {
    "adapter": ("is an adapter", "give its base model as the source, and this file to --lora"),
    "mmproj": ("holds only a model's vision side", "convert the original checkpoint instead"),
}


def read_gguf_model(path: Path, role: str, base: Path | None) -> Model:
    source = Source.of(role, path, parts_of(path))
    gguf = read_gguf(path)
    _require_model(gguf)
    divisors = gguf.tensors.pop(ROPE_DIVISORS, None)
    model = hf.read_description(base, "base") if base else _described(gguf, divisors)
    model.path, model.sources = path, [source, *model.sources]
    if not VOCABULARIES & model.files.keys():
        _add_tokenizer(model, gguf)
    model.config.pop("quantization_config", None)
    model.config["tie_word_embeddings"] = HEAD not in gguf.tensors
    kinds = Counter(blocks.kind.name for blocks in gguf.tensors.values() if len(blocks.shape) > 1)
    exact = {"F16": DType.F16, "F32": DType.F32}
    dtype = exact.get("".join(kinds), DType.BF16)
    model.declare_dtype(dtype)
    _add_weights(model, gguf, dtype)
    found = ", ".join(f"{number} {kind}" for kind, number in kinds.most_common())
    model.note("gguf-decoded", f"decoded the GGUF file's matrices: {found}")
    return model


def _require_model(gguf: Gguf) -> None:
    if problem := NOT_MODELS.get(str(gguf.metadata.get("general.type"))):
        raise InputError(f"{gguf.path} {problem[0]}", problem[1])
    dialect_of(gguf.path, gguf.metadata)
    if EMBEDDING not in gguf.tensors:
        what = f"lacks {EMBEDDING}" if gguf.tensors else "holds only a vocabulary"
        raise InputError(f"{gguf.path} {what}", "give the file that has the model's weights")


def _described(gguf: Gguf, divisors: Blocks | None) -> Model:
    if divisors and (divisors.kind.name != "F32" or divisors.data.nbytes > 1 << 16):
        raise InputError(f"{gguf.path}: {ROPE_DIVISORS} is not a short float32 list", USE_BASE)
    values = memoryview(read_bytes(divisors.data)).cast("f") if divisors else ()
    config, unread = config_of(gguf.path, gguf.metadata, [shortest_float32(x) for x in values])
    config["vocab_size"] = gguf.tensors[EMBEDDING].shape[0]
    biases = [name for name in gguf.tensors if name.endswith(".bias")]
    config["attention_bias"] = any(".attn_" in name for name in biases)
    config["mlp_bias"] = any(".ffn_" in name for name in biases)
    model = Model(gguf.path, config, {})
    model.note("config-rebuilt", "rebuilt the config from the GGUF metadata", ["config.json"])
    if unread:
        message = f"the config leaves out {some(unread)}; if that matters, {USE_BASE}"
        model.warn("gguf-keys-unread", message, unread)
    return model


def _add_tokenizer(model: Model, gguf: Gguf) -> None:
    from tokenizers import Tokenizer

    vocabulary = gguf_tokenizer.Vocabulary(gguf.path, gguf.metadata)
    text = json.dumps(vocabulary.tokenizer(), ensure_ascii=False)
    try:
        Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"{gguf.path}: its tokenizer is invalid: {error}", USE_BASE) from error
    model.config = vocabulary.token_ids() | model.config
    stops = {"eos_token_id": ids} if len(ids := vocabulary.stop_ids()) > 1 else {}
    files = {
        "tokenizer.json": text.encode(),
        SETTINGS: json_bytes(vocabulary.settings()),
        "generation_config.json": json_bytes(vocabulary.token_ids() | stops),
    }
    for name, template in gguf_tokenizer.chat_templates(gguf.metadata).items():
        safe = re.sub(r"\W", "_", name)
        files[TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}{safe}.jinja"] = (
            template.encode()
        )
    model.files = {**files, **model.files}
    message = f"rebuilt the tokenizer ({count(len(vocabulary.tokens), 'token')})"
    model.note("tokenizer-rebuilt", message, sorted(files))


def table_for(model: Model, gguf: Gguf) -> Architecture:
    if not (architecture := architecture_of(model)):
        message = f"{gguf.path}: its tensor names cannot be mapped to {model.architecture}"
        raise InputError(message, "check that --base names the model that this file was made from")
    return architecture


def _add_weights(model: Model, gguf: Gguf, dtype: DType) -> None:
    architecture, left, zeros = table_for(model, gguf), dict(gguf.tensors), []
    for row in architecture.rows():
        if blocks := left.pop(row.gguf, None):
            heads = permuted_heads(gguf, architecture, row.gguf) if blocks.shape == row.shape else 0
            model.weights[row.name] = cast(decoded(blocks, heads), dtype)
        elif row.name.endswith(".bias"):  # the config can switch biases on only in groups
            model.weights[row.name] = Gathered(dtype, row.shape)
            zeros.append(row.name)
    model.weights |= {name: cast(decoded(blocks), dtype) for name, blocks in left.items()}
    if zeros:
        model.note("biases-added", f"added zeros for {some(zeros)}", zeros)


def permuted_heads(gguf: Gguf, architecture: Architecture, name: str) -> int:
    """Over how many heads this tensor's rows were reordered; 0 if they were not."""
    module = name.split(".")[-2]
    if module not in dialect_of(gguf.path, gguf.metadata).permuted:
        return 0
    if architecture.axes["head"].size % 2:
        raise InputError(f"{gguf.path}: {name} has heads of an odd size", USE_BASE)
    return architecture.axes["q" if module == "attn_q" else "kv"].units


def decoded(blocks: Blocks, heads: int = 0) -> Tensor:
    """In float32 or its own float type. llama.cpp interleaves the two halves of each of `heads`."""
    kind, shape, stored = blocks
    data: Tensor = stored
    if plain := DType.__members__.get(kind.name):
        data = Stored(plain, shape, stored.extents)
    if heads:  # whole rows move, so blocks need no decoding
        row, half = data.size // shape[0], shape[0] // heads // 2
        steps = (2 * half * row, row, 2 * row, 1)
        data = reshaped(strided(data, (heads, 2, half, row), steps), data.shape)
    if plain:
        return data
    packed = Packed(Codec(kind.name), (Component(data, kind.values, kind.nbytes),))
    return Computed(DType.F32, shape, packed)
