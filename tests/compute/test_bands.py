"""Any range of any nested tensor, against numpy."""

import os
import weakref
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normalize_ckpt import InputError, convert
from normalize_ckpt.compute.bands import BandReader, columns, gathered
from normalize_ckpt.compute.holes import WatchingReader
from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.stored import Reader
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.layout import Piece, View, dense
from normalize_ckpt.tensors import Extent, Gathered, Stored, constant, strided, transposed
from tests.support import quantized
from tests.support.adapters import adapted, lora
from tests.support.models import contents, load


@st.composite
def views(draw, shape):
    """A zeroed array, and a window of this shape on it: transposed, offset and stepped."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [(draw(st.integers(0, 2)), draw(st.integers(1, 2)), shape[axis]) for axis in order]
    whole = np.zeros([start + step * size for start, step, size in cuts], np.int32)
    window = whole[tuple(slice(start, None, step) for start, step, _ in cuts)].transpose(
        np.argsort(order)
    )
    offset = sum(cut[0] * stride for cut, stride in zip(cuts, dense(whole.shape), strict=True))
    return whole, window, View(offset, tuple(stride // 4 for stride in window.strides))


def stored(file, values):
    file.write_bytes(b"abc" + values.tobytes())
    dtype = next(dtype for dtype in DType if dtype.label == values.dtype.name)
    return Stored(dtype, values.shape, (Extent(file, 3, values.nbytes),))


@settings(max_examples=800, derandomize=True, deadline=None)
@given(st.data())
def test_a_strided_copy_in_bands_of_any_size(tmp_path_factory, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)))
    (source, taken, here), (target, put, there) = data.draw(views(shape)), data.draw(views(shape))
    source.flat = np.arange(1, source.size + 1)
    put[...] = taken
    held = constant(DType.I32, source.shape, source.tobytes())
    if data.draw(st.booleans()):
        held = stored(tmp_path_factory.getbasetemp() / "strided", source)
    tensor = Gathered(DType.I32, target.shape, ((held, Piece(shape, here, there)),))
    start, stop = sorted(data.draw(st.integers(0, target.size)) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch, closing(BandReader()) as reader:
        patch.setattr(Cpu, "band_bytes", 4 * data.draw(st.integers(1, 200)))
        patch.setattr(gathered, "MATRIX_BYTES", data.draw(st.sampled_from([16, 100, 1 << 20])))
        patch.setattr(gathered, "PASS_BYTES", data.draw(st.sampled_from([8, 100])))
        patch.setattr(columns, "FEW_ROWS", 2)
        assert b"".join(map(bytes, reader.stream(tensor))) == target.tobytes()
        some = reader.fill(tensor, start, np.empty(4 * (stop - start), np.uint8))
        assert some.tobytes() == target.ravel()[start:stop].tobytes()


class Counting(Reader):
    nbytes = 0

    def saw(self, tensor, offset, data, rows=None):
        self.nbytes += len(data)


@pytest.fixture
def small_buffers(monkeypatch):
    """So that a small matrix takes the paths of one of 100 MB."""
    monkeypatch.setattr(Cpu, "band_bytes", 20_000)
    monkeypatch.setattr(gathered, "MATRIX_BYTES", 90_000)
    monkeypatch.setattr(gathered, "LARGE_TRANSPOSE", 1000)


@pytest.mark.parametrize("kind", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_stack_is_transposed_from_the_columns_of_a_file(small_buffers, tmp_path, kind, step):
    """The file is not read again for each band, though no matrix fits the buffers."""
    stack = np.random.default_rng(0).integers(1, 250, (3, 301, 403)).astype(kind)
    wanted = stack[:, :, 1::step].swapaxes(1, 2)
    strides = (301 * 403, step, 403)
    with closing(BandReader(reader=(reader := Counting()))) as bands:
        tensor = strided(stored(tmp_path / "stack", stack), wanted.shape, strides, 1)
        assert b"".join(map(bytes, bands.stream(tensor))) == wanted.tobytes()
    assert reader.nbytes / stack.nbytes < 2


@pytest.mark.parametrize(("ranks", "rows"), [(8, 20), (2, 90), (4, 300)])
def test_ranks_matrices_that_interleave_are_each_read_once(small_buffers, tmp_path, ranks, rows):
    """As when rank files of transposed experts are joined again."""
    parts = np.random.default_rng(0).integers(1, 60000, (ranks, rows, 200)).astype("u2")
    first = Piece((200, rows), View(0, (1, 200)), View(0, (ranks * rows, 1)))
    pieces = [
        (stored(tmp_path / str(i), own), first.moved(i * rows)) for i, own in enumerate(parts)
    ]
    joined, reader = Gathered(DType.U16, (200, ranks * rows), tuple(pieces)), Counting()
    with closing(BandReader(reader=reader)) as bands:
        assert b"".join(map(bytes, bands.stream(joined))) == parts.reshape(-1, 200).T.tobytes()
    assert reader.nbytes / parts.nbytes < 1.6


def test_a_file_that_shrinks_under_a_transpose_is_named(small_buffers, tmp_path):
    tensor = transposed(stored(file := tmp_path / "matrix", np.ones((400, 400), "u2")))
    os.truncate(file, 300_000)
    with closing(BandReader()) as reader, pytest.raises(InputError, match="matrix changed"):
        list(reader.stream(tensor))


@pytest.mark.parametrize("hole", [False, True])
def test_a_hole_is_found_in_columns_too(small_buffers, monkeypatch, tmp_path, hole):
    monkeypatch.setattr(gathered, "MATRIX_BYTES", 600_000)
    values, found = np.random.default_rng(0).uniform(1, 2, (300, 4096)).astype("f2"), []
    values[17] = 0  # a whole row is no hole
    values[200, 900:2948] *= not hole
    watching = WatchingReader(lambda _, offset: found.append(offset))
    with closing(BandReader(reader=watching)) as reader:
        list(reader.stream(transposed(stored(tmp_path / "matrix", values))))
    assert set(found) == ({200 * 4096 * 2} if hole else set())


def test_a_closed_reader_frees_its_buffers_without_the_collector(tmp_path):
    with closing(BandReader()) as reader:
        list(reader.stream(transposed(stored(tmp_path / "matrix", np.ones((9, 9), "u2")))))
    levels = weakref.ref(reader), weakref.ref(reader.sources)
    del reader
    assert [level() for level in levels] == [None, None]


def test_a_tensor_may_be_cut_across_files(tmp_path):
    data = np.arange(60, dtype=np.int16).tobytes()
    extents = []
    for i, start in enumerate(range(0, 120, 15)):
        (tmp_path / str(i)).write_bytes(b"x" * i + data[start : start + 15])
        extents.append(Extent(tmp_path / str(i), i, 15))
    out = BandReader().fill(Stored(DType.I16, (60,), tuple(extents)), 9, np.empty(90, np.uint8))
    assert out.tobytes() == data[18:108]


@pytest.mark.parametrize("tp", [1, 4])
@pytest.mark.parametrize("job", ["copy", "DoRA", "GGUF"])
def test_the_bytes_depend_on_neither_threads_nor_bands(monkeypatch, base, tmp_path, job, tp):
    source = quantized.save_gguf(tmp_path / "m.gguf") if job == "GGUF" else base
    if job == "DoRA":
        config = lora(use_dora=True, target_modules=["embed_tokens", "o_proj", "k_proj"])
        adapted(load(base), source := tmp_path / "dora", config)
    options = {"tp": min(tp, 2) if job == "GGUF" else tp, "max_shard_size": "100kB"}
    convert(source, tmp_path / "a", threads=1, **options)
    monkeypatch.setattr(Cpu, "band_bytes", 200 if job == "copy" else 1700)
    convert(source, tmp_path / "b", threads=5, max_memory="1GB", **options)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize("ep", [False, True])
def test_a_transposed_expert_is_read_once_for_all_bands_and_ranks(monkeypatch, family, out, ep):
    source, options = family("gpt-oss"), {"tp": 4, "ep": ep, "engine_version": "0.35", "threads": 1}
    convert(source, whole := out.with_name("whole"), **options)
    read, lengths = Reader.read_into, []
    monkeypatch.setattr(Reader, "read_into", lambda *a: (lengths.append(len(a[3])), read(*a)))
    monkeypatch.setattr(Cpu, "band_bytes", 2048)
    report = convert(source, out, **options)
    assert contents(out) == contents(whole)
    assert 0.9 < sum(lengths) / report.nbytes < 1.3
