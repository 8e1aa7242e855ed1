"""A model from one step of a run. Shapes are global, so TP, PP and EP need no code."""

import re
from dataclasses import replace
from math import prod
from pathlib import Path

from normalize_ckpt.converters.contents import Contents
from normalize_ckpt.converters.hf.metadata import describe
from normalize_ckpt.converters.hf.reader import read_hf
from normalize_ckpt.converters.hf.side_files import adopt_tokenizer, of_tokenizer, side_files
from normalize_ckpt.converters.hf.weight_files import find_weights
from normalize_ckpt.converters.megatron import folders
from normalize_ckpt.converters.megatron.folders import Step
from normalize_ckpt.converters.megatron.settings import (
    COMMON_STATE,
    RunSettings,
    hold_against,
    read_settings,
)
from normalize_ckpt.converters.megatron.weights import Chunked, weights_of
from normalize_ckpt.converters.repairs.architecture import infer_architecture
from normalize_ckpt.converters.trainers.dcp import read_chunks
from normalize_ckpt.converters.transforms.text_only import take_language_config
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.formats.refusals import unsupported
from normalize_ckpt.mappings.architectures import HEAD, Architecture
from normalize_ckpt.mappings.families import family_of
from normalize_ckpt.mappings.files import CONFIG, SETTINGS
from normalize_ckpt.mappings.megatron import FAMILIES
from normalize_ckpt.model import Amend, Model, Source
from normalize_ckpt.tensors import Gathered

FORMAT = "a Megatron-Core checkpoint"
TRAINING_STATE = ("optimizer.", "chained_", "rng_state", "rerun_state")
WRAPPERS = re.compile(r"(module\.|language_model\.)*")
TOWER, MTP = ("vision_model.", "vision_projection.", "visual."), "mtp."
EXPORT = "export it to Hugging Face's format with the trainer that saved it"
# The names that give away what is not read, and the remedy.
UNREAD = {
    r"model\.": ("it is in Megatron's fsdp_dtensor format", folders.RESAVE),
    r".*\.(adapter|lora_[AB])\.": ("it holds a LoRA under Megatron's names", EXPORT),
    r"decoder\.final_norm\.": ("it holds Megatron's HybridModel, and not its GPTModel", EXPORT),
}


def describe_megatron(path: Path) -> Contents:
    step, chunked, saved, _ = _open(path)
    entries = {e.key: e for e, _ in chunked.values()}
    tensors = {
        key: (e.dtype.label, e.shape, prod(e.shape) * e.dtype.size) for key, e in entries.items()
    }
    keys = (
        "num_layers",
        "hidden_size",
        "num_attention_heads",
        "num_query_groups",
        "num_moe_experts",
    )
    return Contents(
        step.shards, FORMAT, None, tensors, {key: saved.values.get(key) for key in keys}
    )


def _open(path: Path) -> tuple[Step, Chunked, RunSettings, list[Path]]:
    """Also gives every file that was read."""
    folders.require_torch_dist((step := folders.step_of(path)).shards)
    shards = read_chunks(step.shards, TRAINING_STATE, (COMMON_STATE,))
    saved = read_settings(step, shards.objects.get(COMMON_STATE))
    chunked = {WRAPPERS.sub("", name, 1): tensor for name, tensor in shards.tensors.items()}
    notes = (f for f in (step.tracker, step.shards / folders.BACKEND) if f and f.exists())
    return step, chunked, saved, [*shards.paths, *saved.paths, *notes]


def read_megatron(path: Path, role: str, base: Path | None, amend: Amend) -> Model:
    step, chunked, saved, files = _open(path)
    if not chunked:
        if not find_weights(step.home):
            message = f"{step.shards} holds the state of a Megatron run, but not its model"
            raise InputError(message, "give the folder that has the weights", "weights-missing")
        model = read_hf(step.home, role, base, amend=amend)
        model.log.repairable("format-converted", f"the model is in {step.home}", [step.home.name])
        return model
    for pattern, (why, fix) in UNREAD.items():
        if any(re.match(pattern, name) for name in chunked):
            raise unsupported(step.shards, why, fix)
    model = Model(path, {}, {}, sources=[Source.of(role, path, files)], format=FORMAT)
    if not (base or step.home_of(CONFIG)):
        fix = f"pass --base {saved.base or 'with the Hugging Face model that the run started from'}"
        message = f"{step.shards} is {FORMAT}, and has no Hugging Face config beside it"
        raise InputError(message, fix, "config-missing", [CONFIG])
    if not describe(model, step.home, base):
        return model
    model.files = {name: file for name, file in model.files.items() if file not in files}
    if (home := step.home_of(SETTINGS)) and home != step.home:
        own = {name: file for name, file in side_files(home).items() if of_tokenizer(name)}
        model.sources[0].add(own.values())
        adopt_tokenizer(model, own)
    amend(model)
    with model.log.refusals.kept():
        _take_weights(model, chunked, saved)
        wrong, done = f"no engine loads {FORMAT}", f"read {FORMAT}, {step.folder.absolute().name}"
        model.log.repair("format-converted", wrong, done, [step.shards.name])
    return model


def _take_weights(model: Model, chunked: Chunked, saved: RunSettings) -> None:
    infer_architecture(replace(model, weights={HEAD: Gathered(DType.BF16, ())}))  # a GPTModel's
    take_language_config(model, [name for name in chunked if name.startswith(TOWER)], "Megatron")
    family = family_of(model)
    if not family or family.model_type not in FAMILIES:
        message = f"{model.path}: Megatron's form of {model.architecture} has not been confirmed"
        raise InputError(message, EXPORT, "family-unread", [model.model_type])
    architecture = Architecture(family, model)
    if saved.by_swift and any(".in_proj.weight." in name for name in chunked):
        message = (
            f"{model.path}: ms-swift's order of a gated delta net's rows has not been confirmed"
        )
        raise InputError(message, EXPORT, "family-unread", [model.model_type])
    hold_against(saved, architecture)
    if drafts := [name for name in chunked if name.startswith(MTP)]:
        message = f"the MTP layers are left out ({some(drafts, 1)}), so they cannot draft tokens"
        model.log.warn("weights-absent", message, drafts)
    own = {name: tensor for name, tensor in chunked.items() if not name.startswith((*TOWER, MTP))}
    model.weights = weights_of(architecture, own, saved)
