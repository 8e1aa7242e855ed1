"""rank-layout.json is a frozen format, and may arrive damaged."""

import json
from copy import deepcopy

import pytest

from normalize_ckpt import rank_record
from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Piece, Slot, View
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.trace import Header, Step, Trace

VERSION_1 = json.loads("""{
"format_version": 1, "versions": {"vllm": "0.35.0"}, "gpu_archs": ["sm90"], "config_sha256": "",
"parallel": {"tp": 2, "pp": 1, "ep": false},
"weights": [{"name": "h.{layer}.e.{expert}", "dtype": "BF16", "shape": [4],
             "experts": [0, 2], "layers": [3]}],
"stages": [[
  {"name": "h.{layer}.one", "dtype": "U8", "ranks": [{"shape": [], "constant": "01"}],
   "layers": [3]},
  {"name": "h.{layer}.stack", "dtype": "F32", "steps": [["add", 1.0, "BF16"]], "ranks": [
    {"shape": [2, 3], "pieces": [{"weight": "h.{layer}.e.{expert}", "shape": [2],
      "from": [0, [1]], "to": [0, [1]], "experts": [0, 2], "distance": 3}]},
    {"shape": [2, 3], "pieces": []}], "layers": [3]}]]}""")


def run(size, to):
    return Piece((size,), View(0, (1,)), View(to, (1,)))


def test_version_1_means_what_it_did():
    one, empty = Slot(DType.U8, (), constant=b"\1"), Slot(DType.F32, (2, 3))
    stack = empty._replace(pieces=(("h.3.e.0", run(2, 0)), ("h.3.e.1", run(2, 3))))
    record = rank_record.read_record(VERSION_1)
    assert record.trace == Trace(
        dict.fromkeys(("h.3.e.0", "h.3.e.1"), Header(DType.BF16, (4,))),
        Parallel(2),
        [{"h.3.one": one, "h.3.stack": own} for own in (stack, empty)],
        {"h.3.stack": (Step("add", 1, DType.BF16),)},
    )
    assert json.loads(record.as_bytes()) == VERSION_1
    later = VERSION_1 | {"more": 1, "parallel": VERSION_1["parallel"] | {"dp": 1}}
    assert rank_record.read_record(later) == record


def test_numbers_that_are_neither_layers_nor_experts():
    names = [
        *("visual.merger.mlp.0.w", "visual.merger.mlp.2.w", "visual.blocks.0.w", "layers.0.w"),
        *("down.0.block.0.conv.1", "down.0.block.1.conv.1", "down.1.block.3.conv.0", "0", "1.1"),
        *("layers.007.w", "layers.7.w", "layers.1\u0667.w", "fc1.w", "layers.12345678901.w"),
    ]
    weights = dict.fromkeys(names, Header(DType.F32, (2,)))
    pieces = tuple((name, run(2, 2 * i)) for i, name in enumerate(names))
    # Each tensor has pieces of every weight, whatever the numbers in its own name.
    layout = dict.fromkeys(names, Slot(DType.F32, (2 * len(names),), pieces))
    trace = Trace(weights, Parallel(pp=2), [layout, layout], {})
    again = rank_record.decode(json.loads(json.dumps(rank_record.encode(trace))))
    assert (again.weights, again.differences(trace)) == (weights, [])


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (key,)
        yield from ((key, *rest) for rest in places(value[key]))


def changed(place, value):
    inner = record = deepcopy(VERSION_1)
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value
    return record


@pytest.mark.parametrize(
    "value", [None, 0.5, -1, 10**400, "1", True, [None], {"": 1}], ids=lambda v: str(v)[:9]
)
def test_a_number_of_the_geometry_is_never_misread(value):
    """Any value anywhere is either refused, or makes no difference to where the values lie."""
    sound = rank_record.decode(VERSION_1)
    for place in places(VERSION_1):
        try:
            trace = rank_record.read_record(changed(place, value)).trace
        except ValueError:
            continue
        harmless = {"name", "steps", "ep"} & {*place} or (value == 10**400 and "from" not in place)
        assert harmless or trace == sound, place


def test_a_small_record_cannot_stand_for_an_endless_one():
    entry = VERSION_1["weights"][0] | {"layers": list(range(1000)), "experts": [0, 60_000]}
    with pytest.raises(ValueError, match="more than 8,388,608"):
        rank_record.decode(VERSION_1 | {"weights": [entry]})
    with pytest.raises(ValueError, match=r"h\.3\.e\.0 twice"):
        rank_record.decode(VERSION_1 | {"weights": VERSION_1["weights"] * 2})
