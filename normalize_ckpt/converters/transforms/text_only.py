"""Takes the language model out of a vision-language or audio model."""

from dataclasses import replace
from typing import Any

from normalize_ckpt.converters.hf.side_files import chat_template, object_in
from normalize_ckpt.converters.quantized import settings as quantization
from normalize_ckpt.converters.repairs import ties, vendor
from normalize_ckpt.converters.repairs.names import renamed
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.formats.jsonfile import json_bytes
from normalize_ckpt.mappings import language_models as tables
from normalize_ckpt.mappings import packings, vendors
from normalize_ckpt.mappings.families import family_of
from normalize_ckpt.mappings.files import PROCESSOR_TEMPLATE, PROCESSORS, SETTINGS, TEMPLATE
from normalize_ckpt.mappings.language_models import Decoder, Wrapper
from normalize_ckpt.mappings.names import generates
from normalize_ckpt.model import DTYPE_KEYS, TIED, Config, Model
from normalize_ckpt.sizes import show_size
from normalize_ckpt.tensors import Tensor

ROPES = ("rope_parameters", "rope_scaling")
DEQUANTIZE = "pass --dequantize too"
TOWER_UNREAD = "tower-unread"


def keep_language_model(model: Model) -> None:
    """It comes after the merge, so that an adapter finds all the modules that it was trained on."""
    model.log.withdraw(TOWER_UNREAD)
    family = family_of(model)
    sections = [key for key, value in model.config.items() if value and isinstance(value, dict)]
    if any(map(tables.ANY_TOWER.search, sections)):
        _unwrap(model)
    elif family and not family.towers and not family.unlisted:
        if tower := _drop_tower(model):  # a text model's config, with all its parent's weights
            model.log.note("tower-dropped", f"dropped {_described(tower)}", tower)
    elif model.model_type in tables.WRAPPERS or any(map(tables.ANY_TOWER.search, model.weights)):
        _unwrap(model)


def take_language_config(model: Model, tower: list[str], trainer: str) -> None:
    """For a source of which only the language model is read, before it has its weights."""
    if tower:
        wrong = f"{model.path}: {trainer}'s form of a vision tower is not read ({some(tower, 1)})"
        fix = "if serving needs no images, pass --text-only"
        model.log.refuse_unless_allowed(TOWER_UNREAD, wrong, fix, tower)
    if model.model_type in tables.WRAPPERS:
        (wrapper, decoder), was = _identify(model), model.architecture
        model.config = _text_config(model, decoder) | {TIED: _is_tied(model, wrapper)}
        _drop_processor(model)
        lacking = "" if tower else ", which the checkpoint lacks"
        message = f"converted {was} to {decoder.architecture}, without its vision tower{lacking}"
        model.log.note("tower-dropped", message, tower)


def _unwrap(model: Model) -> None:
    wrapper, decoder = _identify(model)
    was, tied = model.architecture, _is_tied(model, wrapper)
    inputs_first = model.model_type in vendors.INPUTS_FIRST
    tower = _drop_tower(model)
    if left := list(filter(tables.ANY_TOWER.search, model.weights)):
        raise _refusal(model, f"the purpose of {some(left)} is not known")
    model.config = _text_config(model, decoder) | {TIED: tied}
    _rename(model)
    if inputs_first:
        _split_experts(model)
    _rename_quantized_modules(model)
    _drop_processor(model)
    model.tie = None
    ties.find_tie(model)
    message = f"converted {was} to {decoder.architecture}, without {_described(tower)}"
    model.log.note("tower-dropped", message, tower)


def _identify(model: Model) -> tuple[Wrapper, Decoder]:
    if not (wrapper := tables.WRAPPERS.get(model.model_type)):
        unknown = f"--text-only does not know the model type {model.model_type}"
        raise _refusal(model, tables.INSEPARABLE.get(model.model_type, unknown))
    text, own_class = model.text_config, wrapper.decoder == model.model_type
    if not own_class and "auto_map" in model.config and not wrapper.published_with_code:
        raise _refusal(model, "it has remote code, which may treat text differently")
    if not own_class and not generates(model):
        raise _refusal(model, f"as a {model.architecture} it generates no text")
    if wrapper.free and text is model.config:
        raise _refusal(model, "its config has no text_config")
    kind = str(text.get("model_type", wrapper.decoder)) if wrapper.free else wrapper.decoder
    if not (decoder := tables.DECODERS.get(kind)):
        raise _refusal(model, f"its language model, {kind}, may give other logits on its own")
    if disputed := list(filter(text.get, wrapper.disputed)):
        raise _refusal(model, f"loaders disagree on whether it applies {some(disputed)}")
    return wrapper, decoder


def _refusal(model: Model, why: str, fix: str = "leave out --text-only") -> InputError:
    message = f"{model.path} cannot become a text model: {why}"
    return InputError(message, fix, "tower-inseparable")


def _described(tower: dict[str, Tensor]) -> str:
    size = show_size(sum(weight.nbytes for weight in tower.values()))
    return f"the {count(len(tower), 'tensor')} ({size}) of its vision or audio tower and projector"


def _drop_tower(model: Model) -> dict[str, Tensor]:
    tower = {n: model.weights.pop(n) for n in list(filter(tables.TOWER.match, model.weights))}
    if adapted := [name for name in tower if name in model.unmerged or name in model.replaced]:
        message = f"the adapter's changes to {some(adapted)} are dropped with the tower"
        model.log.warn("adapter-tower-dropped", message, adapted)
    model.unmerged = {n: w for n, w in model.unmerged.items() if n not in tower}
    model.replaced -= tower.keys()
    if model.packed and model.packed <= tower.keys():
        quantization.forget_settings(model)
    model.packed -= tower.keys()
    return tower


def _is_tied(model: Model, wrapper: Wrapper) -> bool:
    """Loaders differ in which of the two flags they obey, so a stored head has the last word."""
    meant = wrapper.tied if (said := ties.said_to_be_tied(model)) is None else said
    if model.tie and model.tie.certain and not meant:  # it stands in for a head that is missing
        del model.weights[model.tie.head]
    return meant and bool(model.tie or not any(map(tables.HEAD.match, model.weights)))


def _text_config(model: Model, decoder: Decoder) -> Config:
    outer, keys = model.config, (*tables.OUTER_KEYS, *DTYPE_KEYS, *packings.KEYS)
    own = {k: v for k, v in model.text_config.items() if not tables.WRAPPER_KEY.fullmatch(k)}
    config = own | {key: outer[key] for key in keys if outer.get(key) is not None}
    if dtype := model.declared_dtype:
        config |= {key: dtype.label for key in DTYPE_KEYS if key in config}
    ropes = {key: _without_mrope(config[key]) for key in ROPES if isinstance(config.get(key), dict)}
    config |= ropes
    if ropes.get("rope_scaling", {}).keys() <= {"type", "rope_type"}:
        config.pop("rope_scaling", None)
    for key, value in decoder.assumed.items():
        if not any(part.get(key) is not None for part in (config, *ropes.values())):
            config[key] = _head_size(config) if value is None else value
    names = {"architectures": [decoder.architecture], "model_type": decoder.model_type}
    return {**config, **decoder.fixed, **names}


def _head_size(config: Config) -> int | None:
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    return hidden // heads if type(hidden) is int and type(heads) is int and heads else None


def _without_mrope(rope: Config) -> Config:
    """Text has one position on all three axes, so their sections make no difference."""
    kept = ((key, value) for key, value in rope.items() if key not in tables.MROPE_KEYS)
    return {key: "default" if value == "mrope" else value for key, value in kept}


def _plain(name: str) -> str:
    for pattern, prefix in ((tables.HEAD, ""), (tables.DECODER, "model.")):
        if match := pattern.match(name):
            return prefix + name[match.end() :]
    return name


def _rename(model: Model) -> None:
    model.weights = renamed(model.path, model.weights, _plain, "in the language model")
    model.unmerged = {_plain(name): weight for name, weight in model.unmerged.items()}
    model.packed, model.replaced = set(map(_plain, model.packed)), set(map(_plain, model.replaced))


def _split_experts(model: Model) -> None:
    if packed := sorted(name for name in model.packed if name.endswith(vendors.FUSED_EXPERTS)):
        raise _refusal(model, f"{packed[0]} holds quantized fused experts", DEQUANTIZE)
    before = replace(model.draft(), weights=model.unmerged)
    for each in (model, before):
        vendor.split_turned_experts(each)
    model.unmerged = before.weights


def _rename_quantized_modules(model: Model) -> None:
    def rewritten(value: Any) -> Any:
        match value:
            case dict():
                return {rewritten(k): rewritten(v) for k, v in value.items() if stays(k)}
            case list():
                return [rewritten(item) for item in value if stays(item)]
            case str():
                name = tables.NESTED_DECODER.sub("model", tables.NESTED_HEAD.sub("", value))
                if tables.NESTING.search(name):
                    why = f"{value!r} in its quantization_config cannot be mapped to the new names"
                    raise _refusal(model, why, DEQUANTIZE)
                return name
        return value

    def stays(item: Any) -> bool:
        return not (isinstance(item, str) and tables.TOWER.match(item.removeprefix("re:")))

    model.config |= {k: rewritten(model.config[k]) for k in packings.KEYS if k in model.config}
    for name in model.files.keys() & {*quantization.FILES, quantization.COPY}:
        model.files[name] = json_bytes(rewritten(object_in(model.files, name)))


def _drop_processor(model: Model) -> None:
    """Its chat template is the one that the model was served with, so the tokenizer takes it."""
    holders = (object_in(model.files, n) for n in (PROCESSOR_TEMPLATE, "processor_config.json"))
    template = next(filter(None, (holder.get("chat_template") for holder in holders)), None)
    gone = {*PROCESSORS, PROCESSOR_TEMPLATE}
    model.files = {name: file for name, file in model.files.items() if name not in gone}
    if isinstance(template, str):
        model.files[TEMPLATE] = template.encode(errors="replace")
    settings = object_in(model.files, SETTINGS)
    if settings.pop("processor_class", None):
        model.files[SETTINGS] = json_bytes(settings)
    template = chat_template(model.files)
    if "selectattr" in template and "string" not in template:
        message = (
            "the chat template needs a message's content as a list of parts. vLLM passes that, but "
            "transformers would leave a plain string out of the prompt"
        )
        model.log.warn("template-needs-parts", message, [TEMPLATE])
