"""Seeded properties of the parsers that we wrote, and their limits. `make fuzz` goes further."""

import struct
from functools import cache

import gguf as their_gguf
import numpy as np
import pytest
import safetensors.numpy as their_safetensors
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from normalize_ckpt import InputError
from normalize_ckpt.formats import gguf, safetensors
from normalize_ckpt.formats.stored import read_bytes
from tests.fuzz import PARSERS, accepts, gguf_file, gguf_text, safetensors_file

SEEDED = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
EDGES = [struct.pack("<Q", n) for n in (0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1)]
WORDS = [*EDGES, b"-1", b"1e9", b"[]", b"{}", b"null", b"9" * 30, b"\\ud800"]
EDIT = st.tuples(
    st.floats(0, 1),
    st.integers(0, 8),
    st.binary(max_size=8) | st.sampled_from(WORDS),
    st.booleans(),
)
NAMES = st.text("abc.é\n", min_size=1, max_size=9)


def tensors(dtypes, fewest):
    shapes = arrays.array_shapes(min_dims=fewest, max_dims=4, min_side=fewest, max_side=3)
    return st.dictionaries(NAMES, arrays.arrays(st.sampled_from(dtypes), shapes), max_size=4)


@cache
def seeds(parser):
    return PARSERS[parser][1]()


@pytest.mark.parametrize("parser", PARSERS)
def test_the_seeds_are_sound_and_no_part_of_one_is(tmp_path, parser):
    for seed in seeds(parser):
        assert accepts(parser, tmp_path / "input", seed)
        cuts = range(0, len(seed), 7)
        assert not any(accepts(parser, tmp_path / "input", seed[:cut]) for cut in cuts)


@pytest.mark.parametrize("parser", PARSERS)
@settings(SEEDED, max_examples=300)
@given(which=st.integers(0, 9), edits=st.lists(EDIT, min_size=1, max_size=3))
def test_an_edited_file_is_refused_or_lies_within_itself(tmp_path, parser, which, edits):
    data = bytearray(seeds(parser)[which % len(seeds(parser))])
    for where, removed, added, in_place in edits:
        start = int(where * len(data))
        data[start : start + (len(added) if in_place else removed)] = added
    accepts(parser, tmp_path / "input", data)  # it asserts both


@settings(SEEDED, max_examples=40)
@given(saved=tensors(["f2", "f4", "i8", "u1", "?"], 0))
def test_what_the_safetensors_library_writes_is_read_back(tmp_path, saved):
    their_safetensors.save_file(saved, file := tmp_path / "input")
    found = {name: (t.shape, read_bytes(t)) for name, t in safetensors.read_header(file).items()}
    assert found == {name: (array.shape, array.tobytes()) for name, array in saved.items()}


@settings(SEEDED, max_examples=40)
@given(
    saved=tensors(["f2", "f4"], 1), words=st.lists(NAMES, min_size=1), padding=st.integers(0, 99)
)
def test_what_the_gguf_library_writes_is_read_back(tmp_path, saved, words, padding):
    writer = their_gguf.GGUFWriter(file := tmp_path / "input", "llama")
    writer.add_string("padding", "x" * (gguf.FIRST_READ - 100 - padding))  # the rest straddles
    writer.add_array("words", words)
    for name, array in saved.items():
        writer.add_tensor(name, np.ascontiguousarray(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    read = gguf.read_gguf(file)
    assert read.metadata["words"] == words
    found = {name: (t.shape, read_bytes(t.data)) for name, t in read.tensors.items()}
    assert found == {name: (array.shape, array.tobytes()) for name, array in saved.items()}


def gguf_list(name, count):
    return gguf_text(name) + struct.pack("<IIQ", 9, 0, count) + bytes(count)


AXES = b'{"w":{"dtype":"U8","data_offsets":[0,1],"shape":[%s1]}}' % (b"1," * 16)
BEYOND = {
    "bytes in its header": ("safetensors", lambda: struct.pack("<Q", 25_000_001) + b"{"),
    "values in its header": ("safetensors", lambda: safetensors_file(b"{" + b"[]," * 700_000)),
    "axes in w": ("safetensors", lambda: safetensors_file(AXES, b"\0")),
    "32,768 tensors": ("gguf", lambda: gguf_file(tensors=[b""] * 40_000)),
    "32,768 keys": ("gguf", lambda: gguf_file([b""] * 40_000)),
    "items": ("gguf", lambda: gguf_file([gguf_list(key, 1_100_000) for key in (b"a", b"b")])),
    "64,000,000 bytes": ("gguf", lambda: gguf_file([struct.pack("<Q", 64_000_000)])),
}


@pytest.mark.parametrize("words", BEYOND)
def test_limits(tmp_path, words):
    parser, make = BEYOND[words]
    with (path := tmp_path / "input").open("wb") as file:
        file.write(make())
        file.truncate(100_000_000)
    with pytest.raises(InputError, match=words) as caught:
        PARSERS[parser][0](path)
    assert caught.value.code == "limit-exceeded"
