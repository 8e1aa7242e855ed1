"""Runs of zero bytes: an unfinished download's are found, and a healthy model's are not."""

import os
import random
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

from normalize_ckpt import check, convert
from normalize_ckpt.compute.bands import BandReader
from normalize_ckpt.compute.holes import WatchingReader, files_ending_in_zeros
from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.safetensors import read_header
from normalize_ckpt.tensors import Extent, Stored
from tests.support import packed
from tests.support.findings import refusal, subjects
from tests.support.models import codes, edit_tensors, save_tiny, with_tokenizer
from tests.support.quantized import save_gguf

WEIGHTS, HOLE = "model.safetensors", "file-has-hole"


def punch(file, start, stop=1.0):
    """From one share of the file to another, or for `stop` bytes."""
    size = file.stat().st_size
    first = int(size * start) + 13
    with file.open("r+b") as opened:
        opened.seek(first)
        opened.write(bytes(stop if stop > 1 else int(size * stop) - first))


def is_torn(file, values, at_a_time=None):
    file.write_bytes(values.contiguous().view(torch.uint8).numpy().tobytes())
    dtype = next(d for d in DType if f"torch.{d.label}" == str(values.dtype))
    tensor, found = Stored(dtype, tuple(values.shape), (Extent(file, 0, values.nbytes),)), []
    with closing(reader := WatchingReader(lambda _, offset: found.append(offset))):
        if at_a_time:
            for offset in range(0, values.nbytes, at_a_time):
                reader.read_into(tensor, offset, memoryview(bytearray(at_a_time)))
        else:
            list(BandReader(reader=reader).stream(tensor))
    return bool(found)


@pytest.mark.parametrize(
    ("shape", "dtype", "length", "least"),
    [
        ((600, 4096), torch.bfloat16, 4096, 99),  # one page, which is half of a row
        ((600, 4096), torch.bfloat16, 1 << 20, 98),
        ((2000, 1024), torch.float8_e4m3fn, 5000, 99),
        ((4, 100, 768), torch.float32, 4096, 99),
        ((300, 64), torch.bfloat16, 1000, 95),
        ((300, 64), torch.float32, 4096, 95),  # both ends lie at the same place in a row
        ((600, 16), torch.float32, 4096, 85),
    ],
)
@pytest.mark.one_in(2)
def test_holes_are_found_wherever_they_lie(tmp_path, shape, dtype, length, least):
    """Of 100. One that begins and ends with a row cannot be told from padding."""
    torch.manual_seed(0)
    sound, places, found = torch.randn(shape).to(dtype), random.Random(0), 0
    assert not is_torn(tmp_path / "w", sound)
    for _ in range(100):
        values, start = sound.clone(), places.randrange(sound.nbytes - length)
        values.view(torch.uint8).view(-1)[start : start + length] = 0
        found += is_torn(tmp_path / "w", values)
    assert found >= least


@pytest.mark.parametrize("at_a_time", [160, 1024, 3200])
def test_holes_are_found_by_short_reads(tmp_path, at_a_time):
    """A large AWQ or GPTQ matrix is read a few columns at a time."""
    torch.manual_seed(0)
    sound, places = torch.randint(1 << 31, (100, 3200), dtype=torch.int32), random.Random(0)
    assert not is_torn(tmp_path / "w", sound, at_a_time)
    for _ in range(10):
        values, start = sound.clone(), places.randrange(sound.nbytes - 4096)
        values.view(torch.uint8).view(-1)[start : start + 4096] = 0
        assert is_torn(tmp_path / "w", values, at_a_time)


def rows(w):
    w[:1], w[7:20], w[-9:] = 0, 0, 0


def columns(w):
    w[:, -w.shape[1] // 3 :], w[:, 5 : w.shape[1] // 4] = 0, 0


def pruned(share):
    return lambda w: w.masked_fill_(torch.rand(w.shape) < share, 0)


def pruned_in_groups(width, share):
    def prune(w):
        mask = torch.rand(len(w), -(-w.shape[1] // width)) < share
        w.masked_fill_(mask.repeat_interleave(width, 1)[:, : w.shape[1]], 0)

    return prune


def rows_pruned_unevenly(w):
    w.masked_fill_(torch.rand(w.shape) < torch.rand(len(w), 1) ** 0.05, 0)


def blocks_on_the_diagonal(w):
    w.mul_(torch.block_diag(*[torch.ones(w.shape[0] // 4, w.shape[1] // 4)] * 4)).add_(0)


HEALTHY = {
    "all zero": [torch.Tensor.zero_],
    "padded and pruned rows": [rows],
    "padded and pruned columns": [columns],
    "both": [rows, columns],
    "a causal mask": [torch.Tensor.tril_],
    "its reverse": [torch.Tensor.triu_],
    "an identity": [torch.Tensor.tril_, torch.Tensor.triu_],
    "block-diagonal": [blocks_on_the_diagonal],
    "half pruned, with padding": [pruned(0.5), rows, columns],
    "nearly all pruned": [pruned(0.995), rows],
    "pruned unevenly": [rows_pruned_unevenly, rows],
    "pruned in small groups": [pruned_in_groups(8, 0.8)],
    "pruned in large groups": [pruned_in_groups(64, 0.4)],
}


@pytest.mark.parametrize("shape", [(96, 32), (128, 128), (200, 1000), (256, 4096)])
def test_healthy_zeros_are_no_hole(tmp_path, shape):
    torch.manual_seed(0)
    for kind, steps in HEALTHY.items():
        for dtype in (torch.bfloat16, torch.float32, torch.int8):
            values = torch.randn(shape) * 30
            for step in steps:
                step(values)
            assert not is_torn(tmp_path / "w", values.to(dtype)), (kind, dtype)


def test_nor_are_they_to_short_reads(tmp_path):
    torch.manual_seed(0)
    for kind, steps in HEALTHY.items():
        values = torch.randn(32, 256) * 30
        for step in steps:
            step(values)
        assert not is_torn(tmp_path / "w", values, 128), kind


@pytest.mark.parametrize("shape", [(1500, 1280), (448, 256)])
def test_a_table_of_sines_and_cosines(tmp_path, shape):
    """Half of its first row is zero."""
    from transformers.models.whisper.modeling_whisper import sinusoids

    for dtype in (torch.float32, torch.float16):
        assert not is_torn(tmp_path / "w", sinusoids(*shape).to(dtype))


@pytest.mark.parametrize("options", [{}, {"tp": 2}, {"dtype": "float32"}])
@pytest.mark.parametrize("span", [(0.66,), (0.5, 4096), (0.3, 0.6)])
def test_an_unfinished_download_is_refused(base, out, refused, span, options):
    punch(with_tokenizer(base) / WEIGHTS, *span)
    refused(base, WEIGHTS, "zero bytes", f"--allow {HOLE}", **options)
    assert check(base).ok
    assert convert(base, out, dry_run=True).status == "planned"
    assert [finding.code for finding in check(base, deep=True).findings] == [HOLE]


def test_it_can_be_allowed(base, out):
    punch(with_tokenizer(base) / WEIGHTS, 0.5, 4096)
    _, names = refusal(base, out)
    assert subjects(convert(base, out, allow=HOLE).findings)[HOLE] == names
    result = check(base, deep=True, allow=HOLE)
    assert (result.ok, [note.code for note in result.notes]) == (True, [HOLE])


def test_a_file_that_has_only_its_header(base, out):
    size = (file := base / WEIGHTS).stat().st_size
    os.truncate(file, 8 + int.from_bytes(file.read_bytes()[:8], "little"))
    os.truncate(file, size)
    assert refusal(base, out)[0] == HOLE


def test_zeros_from_the_start_of_a_tensor_to_the_end_of_the_file(base, out):
    last = ("layers.1.self_attn", "model.norm")
    edit_tensors(
        base / WEIGHTS, lambda ts: [ts[n].zero_() for n in ts if any(e in n for e in last)]
    )
    assert refusal(base, out)[0] == HOLE


def test_zeroed_projections_biases_and_padding_convert(tmp_path, out):
    source = save_tiny(tmp_path / "in", attention_bias=True, mlp_bias=True)

    def zero(tensors):
        for name, tensor in tensors.items():
            if name.endswith("bias") or "down_proj" in name or "v_proj" in name:
                tensor.zero_()
            elif "embed" in name or "lm_head" in name:
                tensor[:1], tensor[250:] = 0, 0

    edit_tensors(source / WEIGHTS, zero)
    assert not codes(convert(source, out))
    assert convert(source, tmp_path / "padded", tp=16, pad_for_tp=True).status == "written"
    assert convert(tmp_path / "padded", tmp_path / "back").status == "written"


@pytest.mark.parametrize(
    ("modules", "before", "sound"),
    [
        ([f"layers.0.experts.{e}.{w}" for e in "23" for w in ("w1", "w2", "w3")], True, True),
        ([f"layers.0.mlp.{w}_proj" for w in ("down", "gate", "up")], True, True),
        (["layers.0.mlp.down_proj"], False, True),
        ([f"layers.0.experts.{e}.{w}" for e in "23" for w in ("w1", "w2", "w3")], False, False),
        (["lm_head"], False, False),
    ],
)
def test_zeroed_modules_at_the_end_of_a_shard(tmp_path, modules, before, sound):
    tensors = {f"{module}.weight": torch.zeros(16, 64) for module in modules}
    tensors |= {"embed.weight": torch.rand(16, 64)} if before else {}
    save_file(tensors, file := tmp_path / WEIGHTS)
    names = {tensor: name for name, tensor in read_header(file).items()}
    assert [path for path, _ in files_ending_in_zeros(names)] == ([] if sound else [file])


def test_fresh_norms_after_a_zeroed_projection(tmp_path):
    tensors = {"embed.weight": torch.rand(8, 64), "layers.0.mlp.down.weight": torch.zeros(8, 64)}
    tensors |= {f"layers.0.norm_{i}.weight": torch.zeros(64) for i in range(4)}
    save_file(tensors, file := tmp_path / WEIGHTS)
    assert not list(files_ending_in_zeros({t: name for name, t in read_header(file).items()}))


def test_an_adapter_that_is_zero_from_the_middle_of_a_factor(base, adapter, refused):
    def zero(tensors):
        *_, cut, a, b = (tensors[name] for name in sorted(tensors))
        cut[28:], a[:], b[:] = 0, 0, 0

    edit_tensors(adapter / f"adapter_{WEIGHTS}", zero)
    refused(adapter, f"adapter_{WEIGHTS} ends in zero bytes", base=base)


def test_a_hole_is_found_under_a_merge_and_in_the_adapter(base, adapter, refused):
    sound = (base / WEIGHTS).read_bytes()
    punch(base / WEIGHTS, 0.6, 4096)
    refused(adapter, f"base/{WEIGHTS}", "zero bytes", base=base)
    (base / WEIGHTS).write_bytes(sound)
    punch(adapter / f"adapter_{WEIGHTS}", 0.8)
    refused(adapter, f"adapter_{WEIGHTS}", "zero bytes", base=base)


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("form", ["gptq", "fp8-block", "w4a16"])
def test_a_hole_in_quantized_weights(tmp_path, out, form, dequantize):
    source = packed.quantize(packed.save_plain(tmp_path / "in", "llama"), form)
    punch(source / WEIGHTS, 0.25 if form != "fp8-block" else 0.7, 5000)
    assert refusal(source, out, dequantize=dequantize)[0] == HOLE


@pytest.mark.parametrize("span", [(0.9,), (0.5, 5000)])
def test_a_hole_in_gguf(tmp_path, out, span):
    punch(source := save_gguf(tmp_path / "model.gguf"), *span)
    assert refusal(source, out)[0] == HOLE


def test_a_whole_gguf_block_of_zeros_is_no_hole(tmp_path):
    """llama.cpp writes one where all 256 values are below 1e-15, as in a nearly dead row."""
    torch.manual_seed(0)
    blocks = torch.randint(1, 256, (64, 16, 210), dtype=torch.uint8)
    blocks[10, 9:], blocks[11:14], blocks[10, 8, -2:] = 0, 0, 0
    assert not is_torn(tmp_path / "w", blocks)
    blocks[10, 8, 100:] = 0
    assert is_torn(tmp_path / "w", blocks)


def test_a_shard_of_nothing_but_biases_may_be_zero(tmp_path, out):
    (source := tmp_path / "in").mkdir()
    (source / "config.json").write_text("{}")
    save_file({f"{n}.bias": torch.zeros(256) for n in "abcd"}, source / WEIGHTS)
    assert convert(source, out, target="hf").status == "written"
