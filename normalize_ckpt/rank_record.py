"""A trace as JSON: the record beside rank files, and the probe's answer. docs/engine.md defines it.

Layers that are alike, ranks that are alike and runs of experts are each written once.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, cycle
from math import prod
from sys import intern
from typing import Any, NamedTuple, get_args

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Layout, Piece, Slot, Stacked, View
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.trace import Header, Operation, Step, Trace

FORMAT_VERSION = 1
LAYER, EXPERT = "{layer}", "{expert}"
NUMBER = re.compile(r"(?<![^.])(0|[1-9]\d{0,8})(?![^.])", re.ASCII)
MOST = 1 << 16  # ranks, layers or experts
MOST_ITEMS = 1 << 23  # weights and pieces: a damaged record must not make an endless list
Json = dict[str, Any]


class Record(NamedTuple):
    """A trace, and what it holds for. `versions` are by package, and one is the engine's."""

    trace: Trace
    versions: Mapping[str, str]
    gpus: tuple[str, ...]
    config_sha256: str

    def is_for(self, config: Json) -> bool:
        return config_digest(config) == self.config_sha256

    def as_bytes(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, "versions": self.versions}
        fields |= {"gpu_archs": self.gpus, "config_sha256": self.config_sha256}
        return json.dumps(fields | encode(self.trace), separators=(",", ":")).encode() + b"\n"


def config_digest(config: Json) -> str:
    text = json.dumps(config, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def read_record(fields: Json) -> Record:
    """Raises ValueError, as `decode` does."""
    trace = decode(fields)
    match fields:
        case {"versions": dict(versions), "gpu_archs": [_, *_], "config_sha256": str(digest)}:
            if {type(version) for version in versions.values()} == {str}:
                return Record(trace, versions, tuple(map(str, fields["gpu_archs"])), digest)
    raise ValueError("it does not say what it was made for")


def encode(trace: Trace) -> Json:
    stacks: defaultdict[tuple[str, Header], list[int | None]] = defaultdict(list)
    for name, header in trace.weights.items():
        stem, expert = _without_expert(name)
        stacks[stem, header].append(expert)
    weights = (
        (stem, {"dtype": header.dtype.name, "shape": header.shape} | _experts(run))
        for (stem, header), experts in stacks.items()
        for run in _runs((expert, 0) for expert in experts)
    )
    known: dict[object, Json] = {}
    stages = [
        _by_layer((n, _tensor(ranks, trace.steps.get(n, ()), n, known)) for n in ranks[0])
        for ranks in trace.parallel.by_stage(trace.ranks)
    ]
    return {
        "format_version": FORMAT_VERSION,
        "parallel": trace.parallel._asdict(),
        "weights": _by_layer(weights),
        "stages": stages,
    }


def _without_layer(name: str, only: int | None = None) -> tuple[str, int | None]:
    """The first number in a name is taken for its layer."""
    if not (match := NUMBER.search(name)) or only not in (None, int(match[0])):
        return name, None
    return name[: match.start()] + LAYER + name[match.end() :], int(match[0])


def _without_expert(name: str) -> tuple[str, int | None]:
    """And the second for its expert."""
    if len(words := NUMBER.split(name, 2)) < 5:
        return name, None
    return f"{words[0]}{words[1]}{words[2]}{EXPERT}{words[4]}", int(words[3])


def _runs(places: Iterable[tuple[int | None, int]]) -> list[list[Any]]:
    """Consecutive experts at even distances, as [first, count, offset, distance]."""
    runs: list[list[Any]] = []
    for expert, offset in sorted(places):
        first, count, start, distance = runs[-1] if runs else (None, 0, 0, 0)
        distance = offset - start if count == 1 else distance
        if first is not None and (expert, offset) == (first + count, start + count * distance):
            runs[-1] = [first, count + 1, start, distance]
        else:
            runs.append([expert, 1, offset, 0])
    return runs


def _experts(run: list[Any]) -> Json:
    return {} if run[0] is None else {"experts": run[:2]}


def _tensor(
    layouts: Sequence[Layout], own_steps: Iterable[Step], name: str, known: dict[object, Json]
) -> Json:
    slots, layer = [own[name] for own in layouts], _without_layer(name)[1]
    ranks = [_known_content(slot, layer, known) for slot in slots]
    steps = [[step.operation, step.operand, step.dtype.name] for step in own_steps]
    return {
        "dtype": slots[0].dtype.name,
        **({"steps": steps} if steps else {}),
        "ranks": ranks[:1] if all(own == ranks[0] for own in ranks) else ranks,
    }


def _known_content(slot: Slot, layer: int | None, known: dict[object, Json]) -> Json:
    """`known` has the contents of stacks, which repeat from layer to layer."""
    if layer is None or not isinstance(slot.pieces, Stacked):
        return _content(slot, layer)
    key = slot.shape, id(slot.pieces.places), _stems(slot.weights, layer)
    return known.get(key) or known.setdefault(key, _content(slot, layer))


@lru_cache(maxsize=1)  # each rank asks in turn
def _stems(weights: tuple[str, ...], layer: int) -> tuple[str, ...]:
    return tuple(_without_layer(weight, layer)[0] for weight in weights)


def _content(slot: Slot, layer: int | None) -> Json:
    if slot.constant:
        return {"shape": slot.shape, "constant": slot.constant.hex()}
    alike: defaultdict[tuple[Any, ...], list[tuple[int | None, int]]] = defaultdict(list)
    for name, (shape, source, target) in slot.pieces:
        stem, expert = _without_expert(name)
        alike[stem, shape, source, target.strides].append((expert, target.offset))
    pieces = [
        {
            "weight": stem if layer is None else _without_layer(stem, layer)[0],
            "shape": shape,
            "from": source,
            "to": [run[2], strides],
        }
        | _experts(run)
        | ({"distance": run[3]} if run[3] else {})
        for (stem, shape, source, strides), places in sorted(alike.items())
        for run in _runs(places)
    ]
    return {"shape": slot.shape, "pieces": pieces}


def _by_layer(entries: Iterable[tuple[str, Json]]) -> list[Json]:
    merged: dict[tuple[str, str], Json] = {}
    for name, body in entries:
        stem, layer = _without_layer(name)
        entry = merged.setdefault((stem, json.dumps(body)), {"name": stem} | body)
        if layer is not None:
            entry["layers"] = sorted([*entry.get("layers", ()), layer])
    return [merged[key] for key in sorted(merged)]


def decode(record: Mapping[str, Any]) -> Trace:
    """Raises ValueError, unless every piece lies within its weight and its tensor."""
    try:
        if (version := record["format_version"]) != FORMAT_VERSION or type(version) is not int:
            raise ValueError(f"its format version is {version!r}, and {FORMAT_VERSION} is known")
        return _decode(record)
    except (KeyError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise ValueError(f"an entry is missing or malformed: {error}") from error


def _decode(record: Mapping[str, Any]) -> Trace:
    if {type(each) for each in (record["weights"], record["stages"], *record["stages"])} != {list}:
        raise ValueError("its weights and stages are not lists")
    parallel = _parallel(record["parallel"], len(record["stages"]))
    if _items(record, parallel) > MOST_ITEMS:
        raise ValueError(f"it lists more than {MOST_ITEMS:,} weights and pieces")
    weights: dict[str, Header] = {}
    for entry in record["weights"]:
        header = Header(DType[entry["dtype"]], _numbers(entry["shape"]))
        for layer in _layers(entry):
            _add(weights, dict.fromkeys(_names(entry["name"], layer, entry), header))
    ranks: list[Layout] = [{} for _ in range(parallel.size)]
    steps: dict[str, tuple[Step, ...]] = {}
    for layouts, entries in zip(parallel.by_stage(ranks), record["stages"], strict=True):
        for entry in entries:
            names = {n: entry["name"].replace(LAYER, str(n)) for n in _layers(entry)}
            if own := tuple(map(_step, entry.get("steps", ()))):
                steps |= dict.fromkeys(names.values(), own)
            each = [_slots(DType[entry["dtype"]], c, names, weights) for c in entry["ranks"]]
            if len(each) not in (1, parallel.tp):
                raise ValueError(f"{entry['name']} has {len(each)} ranks, with {parallel}")
            for layout, slots in zip(layouts, cycle(each)):
                _add(layout, slots)
    return Trace(weights, parallel, ranks, steps)


def _parallel(fields: Json, stages: int) -> Parallel:
    tp, pp = _numbers((fields["tp"], fields["pp"]))
    if not 1 <= tp * pp <= MOST or pp != stages or type(fields["ep"]) is not bool:
        raise ValueError(f"it is for {fields}, and has {stages} stages")
    return Parallel(tp, pp, fields["ep"])


def _items(record: Mapping[str, Any], parallel: Parallel) -> int:
    """How many there are once it is written out."""
    total = sum(len(_layers(entry)) * len(_count(entry)) for entry in record["weights"])
    for entry in chain(*record["stages"]):
        pieces = (piece for content in entry["ranks"] for piece in content.get("pieces", ()))
        total += len(_layers(entry)) * (parallel.tp + sum(len(_count(p)) for p in pieces))
    return total


def _add(known: dict[str, Any], more: Mapping[str, Any]) -> None:
    if twice := [name for name in more if name in known]:
        raise ValueError(f"it lists {twice[0]} twice")
    known |= more


def _layers(entry: Json) -> tuple[int, ...]:
    return _numbers(entry.get("layers", [0]))


def _numbers(values: Iterable[Any]) -> tuple[int, ...]:
    numbers = tuple(values)
    if any(type(number) is not int or number < 0 for number in numbers):
        raise ValueError(f"{list(numbers)} are not sizes")
    return numbers


def _view(offset: int, strides: list[int]) -> View:
    return View(_numbers([offset])[0], _numbers(strides))


def _step(entry: list[Any]) -> Step:
    if entry[0] not in get_args(Operation):
        raise ValueError(f"the step {entry[0]} is not known")
    return Step(entry[0], float(entry[1]), DType[entry[2]])


def _count(entry: Json) -> range:
    if not 1 <= (count := _numbers(entry.get("experts", (0, 1)))[1]) <= MOST:
        raise ValueError(f"it has a run of {count} experts")
    return range(count)


def _names(stem: str, layer: int, entry: Json) -> Iterator[str]:
    first, stem = entry.get("experts", [0])[0], stem.replace(LAYER, str(layer))
    return (intern(stem.replace(EXPERT, str(first + i))) for i in _count(entry))


def _slots(
    dtype: DType, content: Json, names: Mapping[int, str], weights: Mapping[str, Header]
) -> Layout:
    """One rank's tensor in each layer. They share their pieces, of which a large MoE has many."""
    shape = _numbers(content["shape"])
    if "constant" in content:
        slot = Slot(dtype, shape, constant=bytes.fromhex(content["constant"]))
        if len(slot.constant) != slot.nbytes:
            raise ValueError(f"the constant {min(names.values())} is not of its shape")
        return dict.fromkeys(names.values(), slot)
    pieces: dict[int, list[tuple[str, Piece]]] = {layer: [] for layer in names}
    for entry in content["pieces"]:
        source, target = _view(*entry["from"]), _view(*entry["to"])
        first = Piece(_numbers(entry["shape"]), source, target)
        if not len(first.shape) == len(source.strides) == len(target.strides) > 0:
            raise ValueError(f"a piece of {entry['weight']} has not a stride for each axis")
        if type(distance := entry.get("distance", 0)) is not int:
            raise ValueError(f"{distance!r} is not a distance")
        offsets = (target.offset + i * distance for i in _count(entry))
        run = [first._replace(target=View(offset, target.strides)) for offset in offsets]
        spans, reach = [piece.span("target") for piece in run], first.span("source")[1]
        if min(spans)[0] < 0 or max(spans)[1] > prod(shape):
            raise ValueError(f"a piece lies outside {min(names.values())}")
        for layer, own in pieces.items():
            for name, piece in zip(_names(entry["weight"], layer, entry), run, strict=True):
                if reach > prod(weights[name].shape):
                    raise ValueError(f"a piece lies outside {name}")
                own.append((name, piece))
    return {names[layer]: Slot(dtype, shape, tuple(own)) for layer, own in pieces.items()}
