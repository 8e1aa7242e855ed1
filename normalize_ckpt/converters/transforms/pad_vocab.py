"""Grows the vocabulary. A new row is the mean row, since zeros would give a logit that is drawn."""

from contextlib import closing

import numpy as np

from normalize_ckpt.compute.bands import BandReader, naming_tensor
from normalize_ckpt.converters.hf.vocabulary import declared_vocabulary, set_vocabulary
from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.drafts import draft_names
from normalize_ckpt.mappings.families import architecture_of, embedding_and_head
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Gathered, Tensor, cast, constant, joined, strided

BAND_VALUES = 1 << 19
BY_TOKEN = {"tokens", "layer_vocab"}  # the axes of other tables with a row for each token


def pad_vocabulary(model: Model, multiple: int, shapes_only: bool = False) -> None:
    (embedding, head), rows = embedding_and_head(model), declared_vocabulary(model)
    if not embedding or model.weights[embedding].shape[:1] != (rows,):
        raise _refusal(model, "no embedding with vocab_size rows was found")
    assert isinstance(rows, int)
    if not (extra := -rows % multiple):
        return
    bias = head and head.removesuffix("weight") + "bias"
    names = [name for name in (embedding, head, bias) if name and name in model.weights]
    shape = model.weights[embedding].shape  # a draft layer may have its own embedding and head
    names += [name for name in draft_names(model) if model.weights[name].shape == shape]
    _require_paddable(model, names, rows)
    made: dict[int, Tensor] = {}  # a tied pair stays one tensor
    for name in names:
        if id(weight := model.weights[name]) not in made:
            with naming_tensor(model, name):
                mean = (
                    Gathered(weight.dtype, weight.shape[1:]) if shapes_only else _mean_row(weight)
                )
            repeated = strided(mean, (extra, mean.size), (0, 1))
            made[id(weight)] = joined([weight, repeated], (rows + extra, *weight.shape[1:]))
    model.weights |= {name: made[id(model.weights[name])] for name in names}
    set_vocabulary(model, rows + extra)
    message = f"padded the vocabulary from {rows} to {rows + extra} tokens with the mean embedding"
    model.log.note("vocabulary-grown", message, names)


def _require_paddable(model: Model, names: list[str], rows: int) -> None:
    if packed := [n for n in model.packed if "lm_head." in n or "shared_head." in n or n in names]:
        raise _refusal(model, f"{min(packed)} is quantized", "pass --dequantize too")
    weights, known = model.weights, architecture_of(model)
    odd = [n for n in names if weights[n].dtype not in FLOATS or weights[n].shape[0] != rows]
    if known:
        others = [row.name for row in known.rows() if BY_TOKEN.intersection(row.axes)]
    else:
        others = [n for n, w in weights.items() if rows in w.shape and n not in names]
    if odd := odd + others:
        raise _refusal(model, f"how to pad {some(odd)} is not known")


def _refusal(model: Model, why: str, fix: str = "leave out --pad-vocab") -> InputError:
    return InputError(
        f"{model.path}: cannot pad the vocabulary: {why}", fix, "vocabulary-unpaddable"
    )


def _mean_row(weight: Tensor) -> Tensor:
    """Summed in float64, in a fixed order."""
    exact, width = cast(weight, DType.F32), weight.size // weight.shape[0]
    total, step = np.zeros(width), max(1, BAND_VALUES // width) * width
    with closing(BandReader()) as band_reader, np.errstate(all="ignore"):
        for start in range(0, weight.size, step):
            band = np.empty(min(step, weight.size - start), np.float32)
            band_reader.fill(exact, start, band.view(np.uint8))
            total += band.reshape(-1, width).sum(0, dtype=np.float64)
    mean = (total / weight.shape[0]).astype(np.float32)
    return cast(constant(DType.F32, (width,), mean.tobytes()), weight.dtype)
