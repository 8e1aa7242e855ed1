"""Any range of any nested tensor, against numpy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normalize_ckpt import convert
from normalize_ckpt.compute.bands import BandReader
from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.stored import Reader
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.layout import Piece, View, dense
from normalize_ckpt.tensors import Extent, Gathered, Stored, constant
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


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.data())
def test_a_strided_copy_in_bands_of_any_size(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)))
    (source, taken, here), (target, put, there) = data.draw(views(shape)), data.draw(views(shape))
    source.flat = np.arange(1, source.size + 1)
    put[...] = taken
    piece = constant(DType.I32, source.shape, source.tobytes()), Piece(shape, here, there)
    tensor = Gathered(DType.I32, target.shape, (piece,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cpu, "band_bytes", 4 * data.draw(st.integers(1, 200)))
        assert b"".join(map(bytes, BandReader().stream(tensor))) == target.tobytes()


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
