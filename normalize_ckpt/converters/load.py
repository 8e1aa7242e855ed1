"""From a source of any kind to one sound model, with its adapters merged."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.converters import adapters
from normalize_ckpt.converters.hf.accounting import account_for_files
from normalize_ckpt.converters.hf.metadata import reencode_side_files
from normalize_ckpt.converters.hf.weight_files import whole
from normalize_ckpt.converters.locate import locate
from normalize_ckpt.converters.quantized.keep import keeping_format
from normalize_ckpt.converters.quantized.settle import settle_quantization
from normalize_ckpt.converters.readers import find_reader
from normalize_ckpt.converters.repairs import config_fields, names, overrides, ties, vendor
from normalize_ckpt.converters.repairs.architecture import infer_architecture
from normalize_ckpt.converters.repairs.config import conform_config
from normalize_ckpt.converters.repairs.drafts import settle_drafts
from normalize_ckpt.converters.repairs.templates import replace_templates
from normalize_ckpt.converters.repairs.tokenizer import conform_side_files
from normalize_ckpt.converters.repairs.weights import conform, require_values
from normalize_ckpt.converters.trainers.renaming import translate_names
from normalize_ckpt.converters.transforms.qlora import round_through_nf4
from normalize_ckpt.converters.transforms.text_only import keep_language_model
from normalize_ckpt.errors import InputError, coded
from normalize_ckpt.mappings.vllm.saved import SourceEngine
from normalize_ckpt.model import Model

PUBLISHED_WITH_LORA = ("phi4mm",)  # its classes choose among adapters by the kind of input


class Request(NamedTuple):
    """The options that bear on reading. With `strict`, unmapped tensors are refused.

    With `keep_undecodable`, a quantization that cannot be decoded stays as it is stored.
    With `keep_format`, adapters are merged into quantized weights, which stay quantized.
    """

    base: str | None = None
    lora: Sequence[tuple[str, float]] = ()
    dequantize: bool = False
    keep_undecodable: bool = False
    text_only: bool = False
    drop: Sequence[str] = ()
    rename: Sequence[tuple[str, str]] = ()
    already_merged: bool = False
    residual_base: bool = False
    strict: bool = False
    source_engine: SourceEngine | None = None
    settings: Sequence[tuple[str, Any]] = ()
    chat_template: str | None = None
    copy: Sequence[str] = ()
    keep_format: bool = False
    qlora: bool = False


class Loaded(NamedTuple):
    """The model is fit for use unless its log has refusals. `adapters` are merged into it."""

    model: Model
    adapters: list[adapters.Adapter]


def load_model(source: str, request: Request) -> Loaded:
    """Only a path that does not exist is raised. Steps that do not need each other all run."""
    path, base = whole(locate(source)), locate(request.base) if request.base else None
    merges = [(locate(name), weight) for name, weight in request.lora]
    model, merged = Model(path, {}, {}), list[adapters.Adapter]()
    log = model.log
    with log.refusals.kept():
        role = "source"
        if adapters.is_adapter(path, prefer=base is not None and not request.already_merged):
            wrong = f"{path} is an adapter, but the engine needs a full model"
            log.repairable("adapter-as-model", wrong, [path.name])
            merges.insert(0, (path, 1.0))
            path, base, role = base or adapters.declared_base(path), None, "base"
        model = read_source(path, role, base, request)
        model.log = log.extend(model.log)
    with log.refusals.kept():
        if model.weights:
            merged = _settle_weights(model, request, merges, base)
    if model.config:
        with log.refusals.kept():
            conform_config(model)
        with log.refusals.kept():
            reencode_side_files(model)
            overrides.set_in_generation_config(model, request.settings)
            config_fields.conform_generation_config(model)
            if request.chat_template:
                replace_templates(model, request.chat_template)
            conform_side_files(model)
        config_fields.judge_fields(model)
    if not log.refusals:
        with log.refusals.kept():
            account_for_files(model, path, request.copy)
    return Loaded(model, merged)


def _settle_weights(
    model: Model, request: Request, merges: list[tuple[Path, float]], base: Path | None
) -> list[adapters.Adapter]:
    names.drop_matching(model, request.drop)
    names.unwrap(model)
    names.replace_prefixes(model, request.rename)
    names.unwrap_architecture(model)
    require_values(model)
    translate_names(model)
    infer_architecture(model)
    vendor.restore_class(model)
    vendor.settle_training_parts(model)
    with coded("adapter-unusable"):
        found = []
        if model.model_type not in PUBLISHED_WITH_LORA:
            named = [path for path, _ in merges]
            found = adapters.find_within(model, named, request.already_merged)
    model.as_read = dict(model.weights)
    settle_quantization(model, request.dequantize, request.keep_undecodable)
    vendor.restore_vendor_form(model)
    ties.find_tie(model)
    with coded("adapter-unusable"):
        found += [adapters.read_adapter(path, weight, model) for path, weight in merges]
    if request.qlora:
        round_through_nf4(model, bool(found or request.already_merged))
    replicating = any(adapter.settings.get("layer_replication") for adapter in found)
    keeping = keeping_format(model, replicating) if request.keep_format else nullcontext()
    with keeping, coded("adapter-unusable"):
        if found:
            from normalize_ckpt.converters.adapters.merge import merge_all

            merge_all(model, found, request.residual_base)
    settle_drafts(model, base, request.drop)
    if request.text_only:
        keep_language_model(model)
    conform(model, request.strict)
    if not model.log.refusals:
        ties.settle_tie(model)
        ties.align_levels(model)
    return found


def read_source(path: Path, role: str, base: Path | None, request: Request) -> Model:
    """As it is stored, but for the config."""

    def amend(model: Model) -> None:
        if model.config:
            overrides.set_in_config(model, request.settings)
            config_fields.correct_fields(model)

    if base and not base.is_dir():
        raise InputError(f"{base} is not a folder", "give --base a folder with a config.json")
    if path.is_dir() and adapters.is_adapter(path):
        raise InputError(f"{path} is an adapter, not a base model", "pass it to --lora instead")
    reader, found = find_reader(path)
    return reader.read(found, role, base, request.source_engine, amend)
