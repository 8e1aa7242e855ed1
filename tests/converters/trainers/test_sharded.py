"""Sharded checkpoints from the real trainers, against the weights that the live models had."""

import itertools
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from normalize_ckpt import InputError, check, convert
from normalize_ckpt.converters.trainers import read_checkpoint
from normalize_ckpt.converters.trainers.chunks import Chunk, assemble
from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.torch_zip import read_state_dict
from normalize_ckpt.tensors import Extent, Stored
from tests.support import ROOT
from tests.support.models import assert_same_tensors, load, logits, read_json, tensors_in
from tests.support.readers import refusal, values_of

SAVED = ROOT / "tests" / "fixtures" / "trainers"
NAMES = sorted(folder.name for folder in SAVED.glob("[a-z]*") if folder.is_dir())
ZERO_OPTIMIZER = "global_step2/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
ZERO_MODEL = "global_step2/zero_pp_rank_{}_mp_rank_00_model_states.pt"
WHOLE_MODEL = "global_step2/mp_rank_00_model_states.pt"
TOKENS = [1, 17, 5, 49, 3, 42]
VERL = "actor/model_world_size_3_rank_{}.pt"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def live(name):
    return load_file(SAVED / f"{name}.safetensors")


def read(folder):
    return values_of(read_checkpoint(folder, None).tensors)


def refused_for(folder):
    return refusal(read_checkpoint, folder, None)


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(SAVED / name, tmp_path / name)


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_those_of_the_live_model(name):
    checkpoint = read_checkpoint(SAVED / name, None)
    ours, expected = values_of(checkpoint.tensors), live(name)
    if name == "zero2-fp16":  # only its float16 weights could be recorded
        ours = {key: tensor.to(expected[key].dtype) for key, tensor in ours.items()}
    assert_same_tensors(ours, expected)
    assert checkpoint.master_copy
    assert (checkpoint.home / "config.json").exists() != name.startswith("dcp")
    stored = [tensor for tensor in checkpoint.tensors.values() if isinstance(tensor, Stored)]
    assert {extent.path for t in stored for extent in t.extents} <= set(checkpoint.paths)


@pytest.mark.parametrize("name", NAMES)
def test_convert_gives_the_model_that_was_trained(tmp_path, out, name):
    home = (
        SAVED / "zero3-fp16" if name.startswith("dcp") else read_checkpoint(SAVED / name, None).home
    )
    config, healthy = read_json(home / "config.json"), tmp_path / "healthy"
    healthy.mkdir()
    shutil.copy(home / "config.json", healthy)
    dtype = getattr(torch, config.get("dtype") or "float32")
    left_out = ("extra.", "lm_head." if config["tie_word_embeddings"] else "extra.")
    weights = {k: t.to(dtype) for k, t in live(name).items() if not k.startswith(left_out)}
    save_file(weights, healthy / "model.safetensors", {"format": "pt"})
    base = healthy if name.startswith("dcp") else None
    assert "format-converted" in [p.code for p in check(SAVED / name, base=base).findings]
    convert(SAVED / name, out, base=base, drop=["extra.*"])
    assert_same_tensors(tensors_in(out), weights)
    assert torch.equal(logits(load(out), TOKENS), logits(load(healthy), TOKENS))
    assert not [file for file in out.iterdir() if file.is_dir() or file.name == "latest"]


@pytest.mark.parametrize("name", ["zero2", "verl-tp", "dcp-tp"])
def test_rank_files_are_those_of_the_whole_model(tmp_path, out, name):
    base = SAVED / "zero3-fp16" if name.startswith("dcp") else None
    convert(SAVED / name, whole := tmp_path / "whole", base=base, drop=["extra.*"])
    convert(whole, expected := tmp_path / "expected", tp=2, layout="ranks")
    convert(SAVED / name, out, base=base, drop=["extra.*"], tp=2, layout="ranks")
    for file in (f"model-rank-{rank}-part-0.safetensors" for rank in range(2)):
        assert_same_tensors(load_file(out / file), load_file(expected / file))


def test_zero_3_placeholders_give_way_to_the_shards(copy, out):
    folder, weights = copy("zero3-fp16"), live("zero3-fp16")
    save_file({name: torch.empty(0) for name in weights}, folder / "model.safetensors")
    convert(folder, out)
    assert_same_tensors(tensors_in(out), {name: t.half() for name, t in weights.items()})


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero2-fp16", "zero3", "zero3-fp16"])
def test_deepspeed_agrees_with_its_own_script(name):
    ours, theirs = read(SAVED / name), live(f"{name}.zero_to_fp32")
    assert all(torch.equal(ours[key].to(tensor.dtype), tensor) for key, tensor in theirs.items())
    assert len(ours) - len(theirs) == (2 if name == "zero1" else 0)  # it loses the frozen ones


@pytest.mark.parametrize(
    ("name", "inner", "home"),
    [
        ("accelerate", "pytorch_model_fsdp_0", ""),
        ("verl-fsdp2", "actor", "actor/huggingface"),
        ("zero3", "global_step2", ""),
    ],
)
def test_the_inner_folder_serves_as_well(name, inner, home):
    assert_same_tensors(read(SAVED / name / inner), live(name))
    assert read_checkpoint(SAVED / name / inner, None).home == SAVED / name / home


def test_other_folders_are_passed_over(tmp_path):
    for name in ("actor", "global_step_5", "global_step7"):
        (tmp_path / name).mkdir()
    for name in ("latest", ".metadata", "params.json", "consolidated.txt"):
        (tmp_path / name).write_text("{}")
    assert read_checkpoint(tmp_path, None) is None


RANK_FILES = [
    ("dcp-titan", "__{}_0.distcp"),
    ("accelerate", "pytorch_model_fsdp_0/__{}_0.distcp"),
    ("verl-fsdp2", VERL),
    ("zero2", ZERO_OPTIMIZER),
    ("zero3", ZERO_OPTIMIZER),
    ("zero3", ZERO_MODEL),
]


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(("name", "template"), RANK_FILES)
def test_a_cut_or_missing_rank_is_named(copy, name, template, rank):
    file = (folder := copy(name)) / template.format(rank)
    file.write_bytes(file.read_bytes()[:9000])
    assert ((e := refused_for(folder)).code, e.subjects) == ("file-truncated", (file.name,))
    file.unlink()
    assert ((e := refused_for(folder)).code, e.subjects) == ("shard-missing", (file.name,))


def test_a_missing_last_rank_shows_as_a_gap(copy):
    ((folder := copy("accelerate-ranks")) / "pytorch_model_fsdp_0_rank2.bin").unlink()
    error = refused_for(folder)
    assert (error.code, error.subjects) == ("shard-missing", ("model.embed_tokens.weight",))


@pytest.mark.parametrize("twice", [0, 1])
def test_one_rank_cannot_stand_in_for_another(copy, twice):
    folder = copy("verl-fsdp2")
    shutil.copy(folder / VERL.format(twice), folder / VERL.format(twice + 1))
    assert refused_for(folder).code == "shard-missing"


def test_one_rank_is_no_model():
    assert (
        "one rank's shard"
        in refusal(read_state_dict, SAVED / "verl-fsdp2" / VERL.format(0)).message
    )


def test_metadata_comes_last(copy):
    index = (folder := copy("dcp-fsdp1")) / ".metadata"
    index.write_bytes(index.read_bytes()[:-100])
    assert refused_for(folder).code == "file-truncated"
    index.rename(folder / ".metadata.tmp")
    assert ((e := refused_for(folder)).code, e.subjects) == ("still-being-written", (index.name,))


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (lambda chunks, stored: chunks.pop(), "shard-missing", "544 of its 800 values"),
        (lambda chunks, stored: vars(chunks[2]).update(sizes=(17, 16)), "file-damaged", "shape"),
        (
            lambda chunks, stored: vars(stored).update(relative_path="../x"),
            "file-damaged",
            "outside",
        ),
        (
            lambda chunks, stored: vars(stored).update(transform_descriptors=["stream.zstd/1"]),
            "format-unsupported",
            "compressed",
        ),
    ],
)
def test_metadata_that_does_not_fit_its_chunks(copy, change, code, words):
    index = (folder := copy("dcp-fsdp1")) / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    stored = next(v for k, v in metadata.storage_data.items() if k.fqn == "lm_head.weight")
    change(metadata.state_dict_metadata["lm_head.weight"].chunks, stored)
    index.write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match=words) as caught:
        read_checkpoint(folder, None)
    assert caught.value.code == code


W = {"a.weight": torch.arange(6.0).reshape(2, 3).bfloat16(), "a.scale": torch.tensor(2.0).half()}
W |= {"b.weight": W["a.weight"] + 1, "c.weight": (W["a.weight"] + 2).T.contiguous().T}
MOMENTS = {"state": {"a.weight": {"exp_avg": torch.ones(2, 3)}}, "param_groups": [{"lr": 1.0}]}


@pytest.mark.parametrize(
    "state",
    [
        {"app": {"model": W, "optim": MOMENTS}},
        W | {"optimizer": MOMENTS, "train_state": {"step": torch.tensor(3)}, "dataloader": b"x"},
    ],
)
def test_other_nestings_of_a_distributed_checkpoint(tmp_path, state):
    dcp.save(state, checkpoint_id=tmp_path)
    assert_same_tensors(read(tmp_path), {name: t.contiguous() for name, t in W.items()})
    assert not read_checkpoint(tmp_path, None).master_copy


def test_two_models_in_a_distributed_checkpoint(tmp_path):
    dcp.save({"model": W, "ema": W}, checkpoint_id=tmp_path)
    assert refused_for(tmp_path).subjects == ("model", "ema")


def resave(file, change):
    """Only for the fixtures, whose pickles are ours."""
    state = torch.load(file, weights_only=False)
    change(state)
    torch.save(state, file)


def test_padding_that_was_saved_with_a_shard_is_trimmed(copy):
    def pad(state):
        for name, padding in (("lm_head.weight", (0, 0, 0, 1)), ("model.norm.weight", (0, 2))):
            local = state[name]._local_tensor
            state[name]._local_tensor = torch.nn.functional.pad(local, padding, value=99)

    resave((folder := copy("verl-fsdp2")) / VERL.format(2), pad)
    assert_same_tensors(read(folder), live("verl-fsdp2"))


def test_shards_that_cannot_be_placed(copy):
    def sum_pending(state):
        state["lm_head.weight"]._spec.placements = (torch.distributed.tensor.Partial(),)

    file = (folder := copy("verl-fsdp2")) / VERL.format(1)
    resave(file, lambda state: state["extra.counts"].add_(1))
    assert "extra.counts differs between ranks" in refused_for(folder).message
    resave(file, sum_pending)
    assert "weight has the placement Partial" in refused_for(folder).message


def test_chunks_must_cover_a_tensor_exactly_once():
    """Every choice of three boxes in a 2 x 3 grid, against counting the cells."""
    spans = [list(itertools.combinations(range(size + 1), 2)) for size in (2, 3)]
    outcomes = set()
    for boxes in itertools.combinations(itertools.product(*spans), 3):
        counts, chunks = np.zeros((2, 3)), []
        for (top, bottom), (left, right) in boxes:
            counts[top:bottom, left:right] += 1
            chunks.append(Chunk((top, left), (bottom - top, right - left), Extent(Path(), 0, 0)))
        try:
            accepted = bool(assemble(Path(), "w", DType.U8, (2, 3), chunks + chunks[:1]))
        except InputError:
            accepted = False
        assert accepted == (counts == 1).all(), boxes
        outcomes.add(accepted)
    assert outcomes == {True, False}


def test_zero_2_without_its_optimizer_still_has_the_weights(copy):
    folder = copy("zero2")
    for rank in range(3):
        (folder / ZERO_OPTIMIZER.format(rank)).unlink()
    rounded = {k: t.bfloat16() if t.is_floating_point() else t for k, t in live("zero2").items()}
    assert_same_tensors(read(folder), rounded)
    assert [f.code for f in read_checkpoint(folder, None).findings] == ["master-copy-absent"]
    assert_same_tensors(values_of(read_state_dict(folder / WHOLE_MODEL)), rounded)


def test_zero_3_without_its_optimizer_has_none(copy):
    folder = copy("zero3")
    for rank in range(3):
        (folder / ZERO_OPTIMIZER.format(rank)).unlink()
    assert refused_for(folder).code == "shard-missing"


def test_the_step_is_never_a_guess(copy):
    folder = copy("zero2")
    shutil.copytree(SAVED / "zero3-fp16" / "global_step2", folder / "global_step9")
    assert_same_tensors(read(folder), live("zero2"))
    (folder / "latest").write_text("global_step5\n")
    assert refused_for(folder).subjects == ("global_step5",)
    (folder / "latest").unlink()
    assert refused_for(folder).subjects == ("global_step2", "global_step9")
    shutil.rmtree(folder / "global_step2")
    assert_same_tensors(read(folder), live("zero3-fp16"))


@pytest.mark.parametrize(
    ("name", "stray", "code"),
    [
        ("zero2", "global_step2/mp_rank_01_model_states.pt", "format-unsupported"),
        ("zero2", "global_step2/layer_01-model_00-model_states.pt", "format-unsupported"),
        ("zero2", ZERO_OPTIMIZER.format(3), "several-weight-sets"),
        ("verl-fsdp2", "actor/model_world_size_8_rank_0.pt", "several-weight-sets"),
        ("accelerate", "pytorch_model_fsdp_1", "several-weight-sets"),
    ],
)
def test_files_that_show_another_layout_or_save(copy, name, stray, code):
    ((folder := copy(name)) / stray).touch()
    assert refused_for(folder).code == code


def test_one_tensor_parallel_rank_of_deepspeed_is_no_model(copy):
    resave(
        (folder := copy("zero2")) / WHOLE_MODEL,
        lambda state: state["checkpoint_parallel_dimensions"].update(tp_degree=2),
    )
    assert "parallelism" in refused_for(folder).message


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_partitions_of_another_model_do_not_add_up(copy, name):
    file = ZERO_OPTIMIZER.format(1)
    shutil.copy(SAVED / f"{name}-fp16" / file.replace("bf16_", ""), (folder := copy(name)) / file)
    assert "are needed" in refused_for(folder).message


def test_damaged_metadata_is_refused_or_readable(copy):
    index = (folder := copy("dcp-tp")) / ".metadata"
    data, rng, refusals = index.read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(len(data), size=80):
        index.write_bytes(data[:place] + rng.bytes(1) + data[place + 1 :])
        try:
            read(folder)
        except InputError:
            refusals += 1
    assert refusals > 40
