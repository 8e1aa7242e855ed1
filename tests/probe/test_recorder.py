"""The probe's parts that need no vLLM, judged by running the same operators on real tensors."""

import random
from math import prod

import numpy as np
import pytest
import torch

from normalize_ckpt import rank_record
from normalize_ckpt.compute.bands import BandReader
from normalize_ckpt.dtypes import DType
from normalize_ckpt.engines.rank_layout import bound
from normalize_ckpt.layout import Piece, Slot, View, dense
from normalize_ckpt.model import Model
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.probe.geometry import through
from normalize_ckpt.probe.memory import UntraceableError, Weight
from normalize_ckpt.probe.recorder import Recorder
from normalize_ckpt.probe.slots import UnwrittenError, slot_of
from normalize_ckpt.tensors import Gathered, constant
from normalize_ckpt.trace import Header, Trace
from tests.support import ROOT


def random_view(rng):
    """A slice of a transposed reshape of 360 elements."""
    shape = rng.choice([(360,), (18, 20), (8, 45), (6, 6, 10), (3, 4, 5, 6), (9, 5, 8)])
    array = np.arange(360, dtype="i2").reshape(shape)
    array = array.transpose(rng.sample(range(len(shape)), len(shape)))
    starts = [rng.randrange(size // 2) for size in array.shape]
    array = array[tuple(slice(s, rng.choice([None, -1]), rng.choice([1, 1, 2, 3])) for s in starts)]
    return array, View(int(array.flat[0]), tuple(stride // 2 for stride in array.strides))


def places(shape, view):
    return view.offset + np.tensordot(view.strides, np.indices(shape), 1).ravel()


def test_two_copies_become_one():
    rng, met = random.Random(0), 0
    for _ in range(500):
        (written, into), (read, out_of) = random_view(rng), random_view(rng)
        buffer, found = np.full(360, -1), np.full(read.size, -1)
        buffer[written.ravel()] = np.arange(written.size)
        first = Piece(written.shape, View(0, dense(written.shape)), into)
        pieces = through(first, Piece(read.shape, out_of, View(0, dense(read.shape))))
        for shape, source, target in pieces:
            found[places(shape, target)] = places(shape, source)
        assert (found == buffer[read.ravel()]).all()
        assert sum(prod(piece.shape) for piece in pieces) == (found >= 0).sum()
        met += bool(pieces)
    assert met > 400


WEIGHTS = dict.fromkeys("ab", Header(DType.BF16, (8, 6)))


def traced(load, make):
    with Recorder() as recorder:
        weights = {n: torch.empty(8, 6, dtype=torch.bfloat16, device="meta") for n in WEIGHTS}
        for name, weight in weights.items():
            recorder.memory.fill(weight, Weight(name))
        load(parameter := make(8, 6), **weights)
    return slot_of("p", parameter, recorder.memory, WEIGHTS)


LOADERS = {
    "fused": lambda p, a, b: (p[:4].copy_(a[4:]), p[4:].copy_(b[:4])),
    "joined": lambda p, a, b: p.copy_(torch.cat([a, b], 1)[:, 3:9]),
    "interleaved": lambda p, a, b: p.copy_(torch.stack([a, b], 1).reshape(16, 6)[5:13]),
    "permuted": lambda p, a, b: p.copy_(a.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6)),
    "transposed": lambda p, a, b: p.copy_(a.t().contiguous().view(8, 6)),
    "picked": lambda p, a, b: p.copy_(torch.cat([a, b])[torch.arange(15, 0, -2).to(a.device)]),
    "padded": lambda p, a, b: (p.zero_(), p[:5].copy_(a[3:]), p[5:].fill_(0)),
    "overwritten": lambda p, a, b: (p[2:].copy_(a[2:]), p[:2].copy_(b[:2]), p[2:].copy_(b[2:])),
    "zeroed": lambda p, a, b: (p.copy_(a), p.zero_()),
    "scaled": lambda p, a, b: p.copy_((a + 1) * 0.3),
    "scaled in place": lambda p, a, b: p.copy_(a).mul_(0.3),
    "through float16": lambda p, a, b: p.copy_((a * 1e-5).half()),
    "decay": lambda p, a, b: p.copy_(-p.copy_(a).float().exp().bfloat16()),
}


@pytest.mark.parametrize("make", [torch.empty, torch.ones, torch.rand])
@pytest.mark.parametrize("name", LOADERS)
def test_a_trace_gives_what_the_loader_does(name, make):
    torch.manual_seed(0)
    real = {weight: torch.randn(8, 6).bfloat16() for weight in WEIGHTS}
    LOADERS[name](expected := make(8, 6), **real)
    slot, steps, _ = traced(LOADERS[name], make)
    trace = rank_record.decode(
        rank_record.encode(Trace(WEIGHTS, Parallel(), [{"p": slot}], {"p": steps}))
    )
    data = {weight: values.view(torch.uint8).numpy().tobytes() for weight, values in real.items()}
    model = Model(ROOT, {}, {weight: constant(*WEIGHTS[weight], data[weight]) for weight in data})
    dtype, shape, pieces, _ = bound(model, trace)[0]["p"]
    ours = Gathered(dtype, shape, tuple((model.weights[w], piece) for w, piece in pieces))
    found = b"".join(band.tobytes() for band in BandReader().stream(ours))
    assert found == expected.numpy().tobytes()


@pytest.mark.parametrize(
    ("load", "error", "words"),
    [
        (lambda p, a, b: p.copy_(a + b), UntraceableError, "p is made from a by add"),
        (lambda p, a, b: p.copy_(a).sigmoid_(), UntraceableError, "by sigmoid"),
        (lambda p, a, b: p.copy_(a[b[:, 0].long()]), UntraceableError, "from a by index"),
        (lambda p, a, b: p.copy_(a[0]), UntraceableError, "a broadcast"),
        (lambda p, a, b: p.copy_(a.view(torch.float16)), UntraceableError, "another type"),
        (lambda p, a, b: (p.copy_(a), p[0].zero_()), UntraceableError, "over part of it"),
        (lambda p, a, b: (p[:4].copy_(a[:4]), p[4:].fill_(2)), UntraceableError, "with 2"),
        (lambda p, a, b: p.copy_(torch.cat([a[:4], -b[:4]])), UntraceableError, "different"),
        (lambda p, a, b: b[0, 0].item(), UntraceableError, "looks at the values of b"),
        (lambda p, a, b: p[:7].copy_(a[:7]), UnwrittenError, "fills all of p"),
        (lambda p, a, b: p.normal_(), UnwrittenError, "fills p"),
    ],
)
def test_what_no_layout_can_say_is_refused_by_name(load, error, words):
    with pytest.raises(error, match=words):
        traced(load, torch.empty)


def test_a_constructors_values_are_known():
    slot, _, complete = traced(lambda p, a, b: None, lambda *shape: torch.full(shape, 0.5) * 3)
    assert (slot.constant, complete) == (np.full(48, 1.5, "f4").tobytes(), False)


def test_the_record_of_a_large_mixture_is_small():
    weights, ranks = {}, [{}, {}]
    for layer in range(60):
        names = [f"layers.{layer}.experts.{e}.{w}" for e in range(256) for w in ("w1", "w2", "w3")]
        weights |= dict.fromkeys(names, Header(DType.BF16, (64, 16)))
        for rank, layout in enumerate(ranks):
            half = View(512 * rank, (1,))
            pieces = [(n, Piece((512,), half, View(512 * i, (1,)))) for i, n in enumerate(names)]
            layout[f"layers.{layer}.stack"] = Slot(DType.BF16, (256, 96, 16), tuple(pieces))
    record = rank_record.Record(
        Trace(weights, Parallel(len(ranks)), ranks, {}), {"vllm": "0.35.0"}, ("sm90",), ""
    )
    assert len(weights) > 40_000
    assert len(record.as_bytes()) < 3_000
    again = rank_record.decode(rank_record.encode(record.trace))
    assert again.weights == weights
    for ours, theirs in zip(ranks, again.ranks, strict=True):
        assert all(set(slot.pieces) == set(theirs[name].pieces) for name, slot in ours.items())


def test_the_judge_and_the_probe_share_no_code():
    for folder, other in {
        "tests/oracle": "normalize_ckpt",
        "normalize_ckpt/probe": "tests.",
    }.items():
        files = list((ROOT / folder).glob("*.py"))
        assert files
        assert not [file for file in files if other in file.read_text()]
