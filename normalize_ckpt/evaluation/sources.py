"""A source with its quantized weights decoded, and its adapters both merged and apart."""

from typing import NamedTuple

from normalize_ckpt.converters.adapters import Adapter
from normalize_ckpt.converters.hf.vocabulary import declared_vocabulary, set_vocabulary
from normalize_ckpt.converters.load import Request, load_model
from normalize_ckpt.converters.locate import as_local
from normalize_ckpt.mappings.families import embedding_and_head
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Gathered, joined, reshaped

TASK_KEYS = ("architectures", "id2label", "label2id")


class Side(NamedTuple):
    """One side of a comparison. The `model` has its `adapters` merged, as the `request` says."""

    model: Model
    adapters: list[Adapter]
    request: Request

    def base(self) -> Model:
        """With the class and the vocabulary that a trainer gave it before adding the adapters."""
        merged = self.model
        base = None if merged.sources[0].role == "base" else self.request.base
        bare = self.request._replace(base=base, lora=(), already_merged=True, text_only=False)
        model = load_decoded(as_local(merged.path), bare).model
        if not self.request.text_only:
            model.config |= {key: merged.config[key] for key in TASK_KEYS if key in merged.config}
        if (rows := declared_vocabulary(merged)) != declared_vocabulary(model):
            for name in filter(None, embedding_and_head(model)):
                old = model.weights[name]
                zeros = Gathered(old.dtype, shape := (rows, *old.shape[1:]))
                grown = joined([old, zeros], (old.size + zeros.size,))
                model.weights[name] = reshaped(grown, shape)
            set_vocabulary(model, rows)
        return model


def load_decoded(source: str, request: Request) -> Side:
    """As `convert` would write it. A quantization that cannot be decoded stays as it is stored."""
    request = request._replace(dequantize=True, keep_undecodable=True, strict=False)
    request = request._replace(keep_format=False)
    model, adapters = load_model(source, request)
    model.log.refusals.raise_any()
    return Side(model, adapters, request)
