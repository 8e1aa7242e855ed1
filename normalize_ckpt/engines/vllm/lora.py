"""Adapters that vLLM applies at serve time: whether it would, and a form in which it does."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from normalize_ckpt.codes import codes
from normalize_ckpt.converters.adapters import Adapter
from normalize_ckpt.converters.adapters.adapter import PREFIX
from normalize_ckpt.converters.adapters.plain import rank_of, split_gate_and_up
from normalize_ckpt.converters.adapters.settings import NAME
from normalize_ckpt.converters.adapters.sources import WEIGHT_NAMES
from normalize_ckpt.converters.hf.side_files import of_tokenizer
from normalize_ckpt.converters.load import Loaded, load_model
from normalize_ckpt.converters.repairs.tokenizer import needs_remote_code
from normalize_ckpt.engines import sharding
from normalize_ckpt.engines.base import Engine, Flags
from normalize_ckpt.engines.vllm import lora_files
from normalize_ckpt.findings import some
from normalize_ckpt.formats.jsonfile import foreign_encoding, read_object
from normalize_ckpt.mappings import mlx, vendors
from normalize_ckpt.mappings.adapter_keys import PLAIN_STARTS
from normalize_ckpt.mappings.names import embedding_of, head_of
from normalize_ckpt.mappings.release import Release, releases_with
from normalize_ckpt.mappings.vllm import lora_modules
from normalize_ckpt.mappings.vllm.classes import TRANSFORMERS_BACKEND_SINCE
from normalize_ckpt.mappings.vllm.releases import ARCHITECTURES, WITH_LORA
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.tensors import Computed

RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank takes
ABOUT_FILES = (
    "files-left-out", "data-left-out", "links-left-out", "extras-left-out", "spares-left-out",
    "training-state-left-out", "files-copied", "copy-ignored", "tokenizer-adopted",
    "files-from-adapter", "template-replaced",
)  # fmt: skip
NEEDS_MERGE = "lora-needs-merge"
PLAIN_KEY = re.compile(
    r".*\.(lora_[AB]\.weight|lora_embedding_[AB]|(embed_tokens|lm_head)\.base_layer\.weight)"
)
PROJECTION = re.compile(
    r".*layers\.\d+\.(self_attn|mlp|mixer|feed_forward)\.(q|k|v|qkv|o|gate|up|gate_up|down)_proj\.weight"
)
# The findings about an adapter that hold whether or not it is merged.
ABOUT_ADAPTERS = (
    "base-named-otherwise", "adapter-prefix-removed", "adapter-renamed", "adapter-setting-ignored",
)  # fmt: skip
GATE_AND_UP_APART = ("glm", "glm4")  # fused on disk, but vLLM's own classes take a LoRA for each
# vLLM reorders these weights' rows for its RoPE as it loads them, but not the rows of a LoRA.
REORDERED = dict.fromkeys(("llama4", "llama4_text"), (".q_proj.weight", ".k_proj.weight"))
REJECTED_FIELDS = ("modules_to_save", "lora_bias", "use_dora")
# The settings that change the scale, and the trait that a release needs to obey each.
NEEDS = {"use_rslora": "rsLoRA", "rank_pattern": "LoRA patterns", "alpha_pattern": "LoRA patterns"}


def load_unmerged(source: str, options: Options, engine: Engine) -> tuple[Loaded, Flags]:
    """The model's problems are those that no form of the adapter avoids. The base is not judged."""
    loaded = _load(source, options)
    return loaded, _judge_unmerged(loaded, options, engine)


def _load(source: str, options: Options) -> Loaded:
    return load_model(source, options.request._replace(dequantize=True, strict=False))


def _text_codes(loaded: Loaded) -> set[str]:
    """The codes that concern the adapter too, because it brings a tokenizer or a template."""
    brought = any(of_tokenizer(name) for adapter in loaded.adapters for name in adapter.files)
    rows = codes().items() if brought else ()
    return {code for code, row in rows if row.topic == "Tokenizer"}


def _judge_unmerged(loaded: Loaded, options: Options, engine: Engine) -> Flags:
    model, release = loaded.model, Release(engine.version)
    model.log.withdraw_all_but({*ABOUT_FILES, *ABOUT_ADAPTERS, *_text_codes(loaded)})
    flags = engine.parallel_flags(options.parallel) | {"enable-lora": True}
    if model.log.refusals:
        return flags
    with model.log.refusals.kept():
        sharding.require_divisible(model, options.parallel, release.series)
    if model.format == mlx.FORMAT:
        message = (
            f"vLLM cannot load the base, which is {mlx.FORMAT}; convert that too, and serve it"
        )
        model.log.warn("lora-base-unloadable", message, [model.path.name])
    if not release.is_known:
        model.log.skipped("engine-unjudged", f"this tool does not know {release}")
    if model.model_type in GATE_AND_UP_APART and not _from_transformers(model, release):
        split_gate_and_up(model)
    for wrong, subjects in _beyond_lora(loaded, release):
        model.log.repairable(NEEDS_MERGE, wrong, subjects)
    for adapter in loaded.adapters:
        with model.log.refusals.kept():
            lora_files.refuse_unused(model, adapter)
    rank = rank_of(model)
    flags["max-lora-rank"] = next((allowed for allowed in RANKS if allowed >= rank), rank)
    embeddings = {embedding_of(model), head_of(model)}
    if embeddings & model.unmerged.keys() and release.does("LoRA embeddings by flag"):
        flags["enable-lora-embedding-modules"] = True
    if odd := [n for n in model.unmerged if n not in embeddings and not PROJECTION.fullmatch(n)]:
        message = f"whether vLLM applies LoRA to {some(odd)} is not known"
        model.log.skipped("lora-unjudged", message, odd)
    return flags


def _from_transformers(model: Model, release: Release) -> bool:
    since = TRANSFORMERS_BACKEND_SINCE.get(model.model_type)
    return bool(since and release.series >= since)


def _beyond_lora(loaded: Loaded, release: Release) -> Iterator[tuple[str, list[str]]]:
    model, name = loaded.model, loaded.model.architecture or ""
    if not release.has(WITH_LORA, name):
        others = releases_with(WITH_LORA, name)
        if release.has(ARCHITECTURES, name) or not release.does("falls back to transformers"):
            wrong = f"{release} has no LoRA for {name}" + f" ({others} have it)" * bool(others)
            yield wrong, [name]
        else:
            message = f"whether {release} has LoRA for {name} is not known"
            model.log.skipped("lora-unjudged", message, [name])
    for adapter in loaded.adapters:
        if adapter.settings.kind != "LORA":
            yield f"vLLM applies only LoRA, not {adapter.settings.kind}", ["peft_type"]
        if adapter.settings.get("use_dora"):
            yield f"vLLM does not support DoRA: {some(adapter.modules)}", list(model.unmerged)
        if adapter.settings.get("layer_replication"):
            yield "vLLM does not replicate layers", ["layer_replication"]
    recipes = {n: w for n in model.unmerged if isinstance(w := model.weights[n], Computed)}
    fused = any(adapter.settings.get("target_parameters") for adapter in loaded.adapters)
    groups = {
        "vLLM cannot apply modules_to_save or trained tokens": sorted(model.replaced),
        "vLLM does not apply a LoRA bias": [name for name in recipes if name.endswith(".bias")],
        "vLLM does not apply LoRA to the vision tower": list(filter(vendors.TOWER.match, recipes)),
        f"{release} loads a LoRA on a fused qkv_proj of this model, and ignores it": [
            name for name in recipes if ".qkv_proj." in name and _from_transformers(model, release)
        ],
        "vLLM applies a LoRA on this model's queries and keys to the wrong rows": [
            name for name in recipes if name.endswith(REORDERED.get(model.model_type, ()))
        ],
        f"where the keys serve as values too, {release} applies a LoRA only to the keys": [
            name for name in recipes if name.replace(".k_proj.", ".v_proj.") not in model.weights
        ]
        * (not release.does("LoRA on keys as values")),
        "how vLLM reads a LoRA on fused experts is not known": [
            n for n in model.unmerged if ".experts." in n and (fused or n not in recipes)
        ],
        f"vLLM supports no LoRA rank above {RANKS[-1]}": list(recipes)
        * (rank_of(model) > RANKS[-1]),
    }
    yield from ((f"{why}: {some(names)}", names) for why, names in groups.items() if names)


def judge_adapter(
    source: str, folder: Path, options: Options, engine: Engine
) -> tuple[Model, list[str]]:
    """As the adapter lies in its folder. Also gives the command that would serve it."""
    model, adapters = loaded = _load(source, options)
    needed = _text_codes(loaded) - {"template-copied"}  # --chat-template takes the file as it is
    repairs = [p for p in model.log.problems if p.repairable and p.code in needed]
    flags = _judge_unmerged(loaded, options, engine)
    release = Release(engine.version)
    if not model.log.refusals and not model.log.problems:
        model.log.problems += repairs
        unreachable = lora_files.unreachable(model, adapters[0])
        for wrong, subjects in (*_unreadable(adapters[0]), *unreachable):
            model.log.repairable("lora-unreadable", wrong, subjects)
        if not adapters[0].trainer:
            _judge_names(model, adapters[0], release)
        if names := adapters[0].misscaled:
            wrong = f"vLLM would scale {some(names, 1)} otherwise than the PEFT that trained it"
            model.log.repairable("lora-misscaled", wrong, names)
        settings = adapters[0].settings
        if keys := [key for key in NEEDS if settings.get(key) and not release.does(NEEDS[key])]:
            wrong = f"{release} ignores or refuses {some(keys)}"
            model.log.repairable("lora-misscaled", wrong, keys)
    present = adapters[0].files if adapters else ()
    return model, serve_command(engine, model, folder, flags, present)


def _unreadable(adapter: Adapter) -> Iterator[tuple[str, list[str]]]:
    folder, settings = adapter.path, adapter.settings
    if not any((folder / name).exists() for name in WEIGHT_NAMES):
        yield f"vLLM needs a folder with {WEIGHT_NAMES[0]}", [folder.name]
        return
    if adapter.trainer:
        yield f"vLLM does not know {adapter.trainer}'s names for the modules", adapter.keys
        return
    if odd := [key for key in adapter.keys if not PLAIN_KEY.fullmatch(key)]:
        yield f"vLLM refuses the names {some(odd)}", odd
    stored = read_object(folder / NAME)
    keys = [key for key in REJECTED_FIELDS if stored.get(key)]
    keys += [key for key in ("r", "lora_alpha", "target_modules") if not stored.get(key)]
    keys += ["bias"] * (stored.get("bias", "none") != "none")
    keys += ["init_lora_weights"] * (settings.get("init_lora_weights") not in PLAIN_STARTS[:-1])
    if keys:
        yield f"vLLM rejects or misreads the {some(keys)} in {NAME}", keys
    if encoding := foreign_encoding(folder / NAME):
        yield f"{NAME} is in {encoding}, which vLLM misreads", [NAME]


def _judge_names(model: Model, adapter: Adapter, release: Release) -> None:
    """vLLM checks only the last word of a module's path, and skips a path that it cannot place."""
    prefixes = vendors.PREFIXES.get(model.model_type)
    spellings = {"reads nested VLM names": vendors.NESTED_TEXT, "LoRA of the text model": "model."}
    understood = [start for trait, start in spellings.items() if prefixes and release.does(trait)]

    def is_applied(key: str) -> bool:
        path = key.removeprefix(PREFIX).rpartition(".lora_")[0] + ".weight"
        if path.startswith(vendors.ALSO_READ.get(model.model_type, ())):
            path = vendors.vendor_name(path, model.model_type)
        starts = filter(path.startswith, understood)
        moved = (prefixes.text + path.removeprefix(start) for start in starts if prefixes)
        return any(name in model.unmerged for name in (path, *moved)) or path == "lm_head.weight"

    if lost := [key for key in adapter.keys if ".lora_" in key and not is_applied(key)]:
        wrong = f"vLLM would load {some(lost, 1)} but not apply it: no module has that name"
        model.log.repairable("lora-not-applied", wrong, lost)


def serve_command(
    engine: Engine, base: Model, folder: Path, flags: Flags, present: Collection[str]
) -> list[str]:
    """`present` are the files in the adapter's folder."""
    remote_code = not base.log.refusals and needs_remote_code(base)
    flags = flags | lora_files.flags_for(folder, present)
    words = engine.serve_command(base.path, flags, remote_code)
    return [*words, lora_modules.FLAG, lora_modules.spelled(folder.absolute().name, str(folder))]
