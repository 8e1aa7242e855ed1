"""The codes that adapters get."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from normalize_ckpt import check
from tests.support import packed
from tests.support.findings import planned, refusal, subjects
from tests.support.models import edit_json, edit_tensors, tensors_in, with_tokenizer

PEFT, WEIGHTS = "base_model.model.", "adapter_model.safetensors"
NORM, SCORE = "model.norm.weight", "score.weight"
TOKENIZER = {"chat_template.jinja", "tokenizer.json", "tokenizer_config.json"}


def saving(name, *shape):
    whole = {PEFT + name: torch.ones(shape)}
    return lambda adapter: edit_tensors(adapter / WEIGHTS, lambda tensors: tensors | whole)


def unchanged(adapter):
    pass


@pytest.mark.parametrize(
    ("change", "settings", "weight", "code", "named"),
    [
        (saving(NORM, 128), {}, 1, "replaced", {NORM}),
        (saving(NORM, 128), {}, 0.5, "replacement-unweighted", {NORM}),
        (saving(SCORE, 3, 128), {"task_type": "SEQ_CLS"}, 1, "task-head-added", {SCORE}),
        (with_tokenizer, {}, 1, "tokenizer-adopted", TOKENIZER),
        (unchanged, {"layer_replication": [[0, 1], [0, 1]]}, 1, "layers-replicated", set()),
        (unchanged, {}, 1e-4, "delta-rounded-away", set()),
        (unchanged, {}, 1e-30, "merge-idle", set()),
    ],
)
def test_findings_of_a_merge(base, adapter, out, change, settings, weight, code, named):
    assert code not in planned(base, out, lora=adapter)
    change(adapter)
    edit_json(adapter / "adapter_config.json", **settings)
    assert planned(base, out, lora=[(adapter, weight)])[code] == named


def test_an_adapter_of_another_rank_than_its_config_says(base, adapter, out):
    edit_json(adapter / "adapter_config.json", r=5)
    assert refusal(base, out, lora=adapter) == ("adapter-unusable", set())


def test_a_quantized_base(base, adapter, out):
    code, [name] = refusal(packed.quantize(base, "gptq"), out, lora=adapter)
    assert (code, name.endswith("_proj.weight")) == ("base-quantized", True)


def test_an_adapter_in_the_folder_of_a_model(base, adapter, out):
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    assert refusal(base, out) == ("adapter-beside-model", set())
    found = planned(base, out, already_merged=True)
    assert found.keys() & {"adapter-left-out", "merged"} == {"adapter-left-out"}


def test_the_adapter_that_verl_exports_beside_the_base(base, adapter):
    shutil.copytree(adapter, base / "lora_adapter")
    assert subjects(check(base).findings)["adapter-unmerged"] == {"lora_adapter"}


def test_a_state_dict_of_peft(base, adapter):
    names = {PEFT + name for name in tensors_in(base)}
    factors = load_file(adapter / WEIGHTS)
    shutil.copy(adapter / "adapter_config.json", base)
    edit_tensors(base / "model.safetensors", lambda t: {PEFT + n: t[n] for n in t} | factors)
    found = subjects(check(base).findings)
    assert (found["adapter-unmerged"], found["peft-names-stripped"]) == (set(), names)
