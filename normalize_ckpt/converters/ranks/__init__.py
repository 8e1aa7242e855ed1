"""vLLM's rank files as a source: ours, by their record, and vLLM's own, by the tables."""

from contextlib import suppress
from copy import deepcopy
from functools import cache
from math import prod
from pathlib import Path

from normalize_ckpt.converters.contents import Contents, contents_of
from normalize_ckpt.converters.hf.metadata import describe
from normalize_ckpt.converters.hf.weight_files import has_ranks, whole
from normalize_ckpt.converters.quantized.groups import in_order
from normalize_ckpt.converters.ranks.files import RankFiles, read_rank_files
from normalize_ckpt.converters.ranks.inverse import Inverse
from normalize_ckpt.converters.ranks.origin import Origin, find_origin
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.drafts import draft_prefixes
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.packings import TABLES, method_of, settings_of
from normalize_ckpt.mappings.vllm.files import RANK_FORMAT
from normalize_ckpt.mappings.vllm.remote import restore_remote_code
from normalize_ckpt.mappings.vllm.saved import SourceEngine
from normalize_ckpt.model import Amend, Model, Source
from normalize_ckpt.tensors import Gathered, Tensor, constant
from normalize_ckpt.trace import Header, Trace


def find_ranks(path: Path) -> Path | None:
    return folder if has_ranks(folder := whole(path)) else None


def describe_ranks(folder: Path) -> Contents:
    model, files = open_ranks(folder, "source", None)
    if not files:
        return contents_of(model)
    model.weights = files.tensors()
    facts: dict[str, object] = {"tp": files.parallel.tp, "pp": files.parallel.pp}
    with suppress(InputError):  # `check` tells what is wrong
        origin = find_origin(model.draft(), files, None)
        facts |= origin.trace.parallel._asdict()
        if record := origin.record:
            facts |= {**record.versions, "gpu_archs": " ".join(record.gpus)}
    return contents_of(model, **facts)


def open_ranks(folder: Path, role: str, base: Path | None) -> tuple[Model, RankFiles | None]:
    """The config and side files, with no weights, and the files if they could be read."""
    model = Model(folder, {}, {}, sources=[Source(role, folder, {})], format=RANK_FORMAT)
    files = None
    with model.log.refusals.kept():
        files = read_rank_files(folder, model.sources[0])
    describe(model, folder, base)
    return model, files


def read_ranks(
    folder: Path, role: str, base: Path | None, source_engine: SourceEngine | None, amend: Amend
) -> Model:
    model, files = open_ranks(folder, role, base)
    amend(model)
    if not files or model.log.refusals:
        return model
    with model.log.refusals.kept():
        origin = find_origin(model, files, source_engine)
        if origin.unsure:
            raise origin.unsure
        inverse = Inverse(files, origin)
        inverse.require_consistent()
        known = _packed_shapes(model, origin.trace) | _groups_in_order(model, origin.trace)
        model.weights = inverse.weights(known)
        _log_joined(model, origin, inverse.rounded)
    restore_remote_code(model)
    return model


def _packed_shapes(model: Model, trace: Trace) -> dict[str, Tensor]:
    """compressed-tensors notes each weight's shape, and vLLM overwrites one note with the next."""
    notes = {name: own for name, own in trace.weights.items() if name.endswith(".weight_shape")}
    if not notes or not (architecture := architecture_of(outline(model, trace))):
        return {}
    shapes = ((f"{row.name}_shape", row.shape) for row in architecture.rows())
    return {
        name: constant(*note, b"".join(n.to_bytes(note.dtype.size, "little") for n in shape))
        for name, shape in shapes
        if (note := notes.get(name)) and note.shape == (len(shape),)
    }


def _groups_in_order(model: Model, trace: Trace) -> dict[str, Tensor]:
    """Without activation order, GPTQ's g_idx only counts. vLLM keeps one of several, if any."""
    settings = settings_of(model)
    if method_of(model) != "gptq" or settings.get("desc_act"):
        return {}
    if not (packing := TABLES["gptq"](settings, model)):
        return {}

    @cache
    def counting(header: Header) -> Tensor:
        inputs = prod(header.shape)
        groups = in_order(inputs, packing.group or inputs)
        return constant(*header, b"".join(n.to_bytes(header.dtype.size, "little") for n in groups))

    return {name: counting(own) for name, own in trace.weights.items() if name.endswith(".g_idx")}


def outline(model: Model, trace: Trace) -> Model:
    """A copy with weights of the right names and shapes, all zeros, which is enough for a table."""
    weights: dict[str, Tensor] = {name: Gathered(*header) for name, header in trace.weights.items()}
    return Model(model.path, deepcopy(model.config), weights)


def _log_joined(model: Model, origin: Origin, rounded: list[str]) -> None:
    message = f"joined the rank files for {origin.trace.parallel}, {origin.authority}"
    model.log.note("ranks-joined", message)
    if rounded:
        message = f"the rank files hold {some(rounded)} only at vLLM's lower precision"
        model.log.warn("scales-rounded", message, rounded)
    drafts = draft_prefixes(model)  # a later step restores them, or says that they are gone
    offered = (name for name in origin.trace.weights if not name.startswith(drafts))
    if absent := [name for name in offered if name not in model.weights]:
        message = (
            f"the rank files lack {some(absent)}, so the output does too; "
            "vLLM does not use them, but another loader may need them"
        )
        model.log.warn("weights-absent", message, absent)
        model.absent = frozenset(absent)
