"""torch.save's files, as people save them and as nobody should."""

import argparse
import collections
import io
import pickle
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from normalize_ckpt import InputError
from normalize_ckpt.formats import pickles, zips
from normalize_ckpt.formats.budget import Budget
from normalize_ckpt.formats.torch_file import read_torch_file
from normalize_ckpt.formats.torch_zip import read_state_dict
from tests.support.models import assert_same_tensors
from tests.support.readers import refusal, values_of

FORMS = {
    "zip": {},
    "protocol 5": {"pickle_protocol": 5},
    "before 1.6": {"_use_new_zipfile_serialization": False},
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7))
    network.register_buffer("cache", torch.ones(2), persistent=False)
    network(torch.randn(3, 5)).square().sum().backward()
    return network


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_view(file, form):
    grid = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    noted = torch.nn.Parameter(grid + 1)
    noted.note = "has attributes"
    state = {
        "whole": grid,
        "tied": grid,
        "rows": grid[2:4],
        "columns": grid[:, 3:7],
        "transposed": grid.T,
        "stepped": grid[::2, 1::3],
        "permuted": grid.reshape(2, 3, 1, 10).permute(3, 2, 0, 1),
        "position_ids": torch.arange(9).expand(1, -1),
        "expanded": torch.arange(9).expand(4, -1),
        "filled": torch.tensor(3.0).expand(2, 3),
        "windows": grid.flatten().unfold(0, 4, 2),
        "scalar": grid[1, 1],
        "empty": torch.empty(0, 4),
        "parameter": torch.nn.Parameter(grid * 2),
        "noted": noted,
        "log_step": grid[0],
        "mask": grid > 0,
        **{f"as {kind}": grid.to(kind) for kind in (torch.bfloat16, torch.float16, torch.int8)},
        **{f"as {kind}": grid.to(kind)[1:] for kind in (torch.float8_e4m3fn, torch.float8_e5m2)},
    }
    torch.save(state, file, **FORMS[form])
    expected = {name: tensor.detach().contiguous() for name, tensor in state.items()}
    assert_same_tensors(values_of(read_state_dict(file)), expected)


class Attributes(dict):
    pass


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("key", ["state_dict", "model", "module", "model_state_dict", "net"])
def test_the_model_is_found_among_the_training_state(file, network, key, form):
    optimizer = torch.optim.AdamW(network.parameters())
    optimizer.step()
    state = {
        key: network.state_dict(),
        "adam": optimizer.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "rng_state": torch.get_rng_state(),
        "numpy": np.random.RandomState(0).get_state(),
        "best": torch.tensor(0.5),
        "history": collections.deque([1.5, {2, 3}, frozenset("a"), b"\0", 1 << 300]),
        "settings": argparse.Namespace(lr=1e-3, where=Path("runs")),
        "by_pair": collections.defaultdict(list, {(1, 2): [3]}),
    }
    torch.save(Attributes(state), file, **FORMS[form])
    assert_same_tensors(values_of(read_state_dict(file)), network.state_dict())


@pytest.mark.parametrize(
    "pack",
    [
        lambda network: network,
        lambda network: {"model": network, "epoch": 3},
        lambda network: {"state": {"model": network.state_dict()}},
        lambda network: network.state_dict() | {"epoch": 3, "0._extra_state": io.BytesIO(b"x")},
    ],
)
def test_other_ways_to_pack_a_model(file, network, pack):
    torch.save(pack(network), file)
    assert_same_tensors(values_of(read_state_dict(file)), network.state_dict())


W = {"layer.weight": torch.ones(2, 2)}


@pytest.mark.parametrize(
    ("state", "code", "words"),
    [
        ({"model": W, "ema": W}, "several-weight-sets", "model, ema"),
        ({"state": {"model": W, "module": W}}, "several-weight-sets", "state/model, state/module"),
        ({"model": W, "head.weight": torch.ones(2)}, "several-weight-sets", "head.weight"),
        ({"state": {0: W}, "param_groups": []}, "format-unsupported", "optimizer"),
        ([W], "format-unsupported", "list"),
        ({1: torch.ones(2)}, "format-unsupported", "names"),
        ({"w": torch.ones(2, device="meta")}, "format-unsupported", "w was on the meta device"),
        ({"w": torch.eye(2).to_sparse()}, "format-unsupported", "sparse"),
        ({"w": torch.ones(2, dtype=torch.cfloat).conj()}, "format-unsupported", "conjugate"),
        ({"w": torch.ones(2, dtype=torch.cdouble)}, "format-unsupported", "ComplexDouble"),
        ({"w": torch.ones(1).expand(1 << 20, 1 << 20)}, "limit-exceeded", "expanded tensor w"),
    ],
)
def test_what_is_no_single_state_dict(file, state, code, words):
    torch.save(state, file)
    error = refusal(read_state_dict, file)
    assert (error.code, words in error.message, str(file) in error.message) == (code, True, True)


def zipped(file, description, method=zipfile.ZIP_STORED, **others):
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in {"data.pkl": description, **others}.items():
            archive.writestr(f"archive/{name}", data)
    return file


def test_nothing_that_a_pickle_names_is_imported(file, tmp_path, monkeypatch):
    (tmp_path / "their_code.py").write_text("def build(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    description = b"\x80\x02}X\x01\0\0\0wctheir_code\nbuild\n)Rs."
    assert "their_code.build" in refusal(read_state_dict, zipped(file, description)).message
    assert "their_code" not in sys.modules
    pickle.loads(description)
    assert sys.modules.pop("their_code")


def doubled(levels):
    """A tuple that holds the one before it twice, at every level."""
    return b")q\0" + b"h\0\x86q\0" * levels


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"}r\xff\xff\xff\x7f", "memo"),
        (b"\x8e" + struct.pack("<Q", 1 << 60), "bytes in its pickle"),
        (b"".join(b"cm\n%d\n" % i for i in range(5000)), "classes and functions"),
        (b"N0" * 130_000, "steps"),
        (b"}X\1\0\0\0w" + b"]" * 100_000 + b"a" * 99_999 + b"s", "nesting"),
        (b"}X\1\0\0\0w]q\0h\0as", "nesting"),
        (b"}X\1\0\0\0w" + doubled(30) + b"s", "references are followed"),
        (b"X\xd0\x07\0\0" + b"m" * 2000 + b"q\0h\0\x93", "characters in a name"),
    ],
    ids=["memo", "length", "names", "steps", "depth", "cycle", "expansion", "name"],
)
def test_limits(file, body, words):
    error = refusal(read_state_dict, zipped(file, b"\x80\x02" + body + b"."))
    assert (error.code, words in error.message) == ("limit-exceeded", True)


@pytest.mark.parametrize("key", [doubled(200), b")" + b"\x85" * 200_000], ids=["wide", "deep"])
def test_a_key_is_never_hashed_by_its_content(file, key):
    assert read_state_dict(zipped(file, b"\x80\x02}" + key + b"Ns.")) == {}


def test_zips_that_torch_would_not_write(file):
    empty = pickle.dumps({})
    for words, options in {
        "compressed": {"method": zipfile.ZIP_DEFLATED},
        "big-endian": {"byteorder": b"big"},
        "TorchScript": {"constants.pkl": empty},
    }.items():
        assert words in refusal(read_state_dict, zipped(file, empty, **options)).message


def test_zip64_and_its_limit(file, network, monkeypatch):
    """Files above 4 GB keep their sizes and offsets in other fields."""
    torch.save(network.state_dict(), file)
    with zipfile.ZipFile(file) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 20)
    data = zipped(file, members.pop("data.pkl"), **members).read_bytes()
    assert b"\xff" * 8 in data
    assert_same_tensors(values_of(read_state_dict(file)), network.state_dict())
    place = data.rindex(b"PK\6\6") + 32
    file.write_bytes(data[:place] + struct.pack("<Q", zips.MEMBERS.amount + 1) + data[place + 8 :])
    assert "zip members" in refusal(read_state_dict, file).message


def test_python_2_pickles(file):
    """Its strings are bytes, its memo starts at 1, and its OrderedDict is made from pairs."""
    body = b"\x80\x02ccollections\nOrderedDict\nq\x01]q\x02]q\x03(U\x01aI4294967296\nea\x85Rq\x04."
    assert (
        pickles.unpickle(io.BytesIO(body), Budget(file, 0)) == pickle.loads(body) == {"a": 1 << 32}
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_file_is_named(file, network, form):
    torch.save(network.state_dict(), file, **FORMS[form])
    data = file.read_bytes()
    for length in range(40, len(data), 37):
        file.write_bytes(data[:length])
        error = refusal(read_state_dict, file)
        assert (error.code, error.subjects) == ("file-truncated", (file.name,)), length


def test_a_flipped_bit_in_a_description_fails_its_checksum(file, network):
    torch.save(network.state_dict(), file)
    file.write_bytes(file.read_bytes().replace(b"K\x07K\x05\x86", b"K\x06K\x05\x86"))
    assert refusal(read_state_dict, file).code == "file-damaged"


@pytest.mark.parametrize("form", ["zip", "before 1.6"])
def test_any_damage_is_refused_or_readable(file, network, form):
    torch.save({"model": network}, file, **FORMS[form])
    data, rng, refusals = file.read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(len(data), size=400):
        file.write_bytes(data[:place] + rng.bytes(1) + data[place + 1 :])
        try:
            values_of(read_state_dict(file))
        except InputError:
            refusals += 1
    assert refusals > 50


def test_a_ranks_small_file_may_describe_a_large_save(file):
    """ZeRO 3 leaves an empty tensor in place of each parameter."""
    torch.save({f"w{i}": torch.empty(0) for i in range(9000)}, file)
    assert "too many for its size" in refusal(read_torch_file, file).message
    assert len(read_torch_file(file, save_bytes=10**9).root) == 9000
