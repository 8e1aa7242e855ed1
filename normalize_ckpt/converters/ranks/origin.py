"""What rank files hold: what their record says, or else what the tables say of such shapes."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from normalize_ckpt.converters.ranks.files import FROM_SOURCE, RankFiles, missing_file
from normalize_ckpt.converters.ranks.matching import Match, Matcher, unknown
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.formats.safetensors import has_metadata
from normalize_ckpt.layout import Piece, Shape, differing
from normalize_ckpt.mappings import sglang
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.release import label
from normalize_ckpt.mappings.vllm import saved
from normalize_ckpt.mappings.vllm.files import RANK_RECORD
from normalize_ckpt.mappings.vllm.layouts import steps_of
from normalize_ckpt.mappings.vllm.model_class import NEWEST_LAYOUT
from normalize_ckpt.model import Model
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.rank_record import Record, read_record
from normalize_ckpt.trace import Trace

UNSTATED = "source-engine-needed"
Orders = Mapping[tuple[str, Shape], tuple[Piece, ...]]


class Origin(NamedTuple):
    """`trace` gives the files' names and shapes, and unless it is `unsure`, their values too.

    The tensors that are `rearranged` fit it after a copy of these pieces.
    """

    trace: Trace
    authority: str
    record: Record | None = None
    unsure: InputError | None = None
    rearranged: Orders = MappingProxyType({})

    def is_for(self, engine: str) -> bool:
        """Files without a record were matched with vLLM's tables."""
        return engine in self.record.versions if self.record else engine == "vllm"


def find_origin(model: Model, files: RankFiles, source_engine: saved.SourceEngine | None) -> Origin:
    record = _own_record(model, files)
    return _recorded(files, record) if record else _matched(model, files, source_engine)


def _own_record(model: Model, files: RankFiles) -> Record | None:
    if not (file := files.folder / RANK_RECORD).exists() and not file.is_symlink():
        return None
    if not all(map(has_metadata, files.paths)):  # vLLM's script copies what lies beside its source
        message = f"ignored {RANK_RECORD}: the rank files were saved again by another program"
        model.log.warn("record-stale", message, [RANK_RECORD])
        model.resaved = frozenset(files.paths)
        return None
    model.sources[0].add([file])
    try:
        return read_record(read_object(file))
    except (ValueError, InputError) as error:
        why = error.message if isinstance(error, InputError) else f"{file} cannot be used: {error}"
        fix = f"copy it again, use the release of this tool that wrote it, or {FROM_SOURCE}"
        raise InputError(why, fix, "record-invalid", [file.name]) from error


def _recorded(files: RankFiles, record: Record) -> Origin:
    there, wanted = files.parallel, record.trace.parallel
    if sglang.NAME in record.versions:  # its files are numbered by global rank
        wanted = Parallel(wanted.size)
    if there.tp > wanted.tp or there.pp > wanted.pp:
        message = f"{files.folder} has files for {there}, but {RANK_RECORD} is for {wanted}"
        raise InputError(message, "move away the files of another conversion", "ranks-wrong")
    if there.size < wanted.size:
        gpu = there.tp if there.tp < wanted.tp else there.size
        raise missing_file(files.folder, wanted, gpu)
    files.require(record.trace.ranks, RANK_RECORD)
    return Origin(record.trace, f"as {RANK_RECORD} says", record)


def _matched(model: Model, files: RankFiles, source_engine: saved.SourceEngine | None) -> Origin:
    matcher = Matcher(model, files)
    matches = matcher.matches(source_engine and source_engine.release)
    if source_engine and source_engine.release.series > NEWEST_LAYOUT:
        message = f"{source_engine.release} is newer than this tool knows; its files are read as"
        model.log.warn("engine-newer", f"{message} {label(NEWEST_LAYOUT)}'s")
    if model.declared_dtype is not matcher.dtype:
        model.declare_dtype(matcher.dtype)
        message = f"set the config's dtype to the files' {matcher.dtype.label}"
        model.log.note("dtype-declared", message)
    _, parallel, tied, layouts = matches[0]
    trace = Trace(matcher.weights(tied), parallel, layouts, steps_of(layouts))
    origin = Origin(
        trace,
        f"as vLLM {source_engine} saves them" if source_engine else "as vLLM saves them",
    )
    try:
        if not source_engine:
            _require_one_meaning(files, matches, matcher.unknown_series())
        rearranged = _experts_as_saved(files, matcher.architecture, trace, source_engine)
    except InputError as error:
        return origin._replace(unsure=error)
    return origin._replace(rearranged=rearranged)


def _require_one_meaning(files: RankFiles, matches: list[Match], unknown_series: str) -> None:
    newest, why = matches[0], ""
    for other in matches[1:]:
        pairs = zip(newest.layouts, other.layouts, strict=True)
        if name := min((name for pair in pairs for name in differing(*pair)), default=None):
            releases = f"vLLM {label(other.series)} and {label(newest.series)}"
            why = f"{releases} put other values in {name}"
    if why := why or (unknown_series and f"vLLM {unknown_series} and later may save others"):
        message = f"{files.folder}: nothing says which release saved these rank files, and {why}"
        raise InputError(message, "pass --source-engine with that release", UNSTATED)


def _experts_as_saved(
    files: RankFiles,
    architecture: Architecture,
    trace: Trace,
    source_engine: saved.SourceEngine | None,
) -> Orders:
    stacks = {n: t for own in files.ranks for n, t in own.items() if n.endswith(saved.GATE_AND_UP)}
    if not stacks:
        return {}
    name, backend = min(stacks), source_engine.backend if source_engine else ""
    if trace.parallel.ep and architecture.settings.get("n_group") not in (None, 1):
        why = f"with EP, --expert-placement-strategy decides which experts {name} has on each rank"
        raise unknown(files, why)
    if not backend:
        raise InputError(
            f"{files.folder}: vLLM saves {name} in the order of its MoE backend, "
            "and nothing says which that was",
            "pass --source-engine RELEASE:BACKEND, with the MoE backend that vLLM's log names: "
            + ", ".join(saved.BACKENDS),
            UNSTATED,
        )
    if backend == saved.AS_LOADED:
        return {}
    if backend not in saved.RUNS or "pairs" in architecture.axes:
        why = f"the order in which {backend} keeps {name} is not known"
        raise unknown(files, why, f"save them with --moe-backend {saved.AS_LOADED}, or ")
    orders = {}
    for own in files.ranks:  # with EP, a rank may have an expert more than another
        for name in stacks.keys() & own.keys():
            if not (pieces := saved.gate_then_up(own[name].shape, backend)):
                message = f"{own[name].path}: {backend} cannot have saved {name} in this shape"
                raise InputError(message, "correct --source-engine", UNSTATED, [name])
            orders[name, own[name].shape] = pieces
    return orders
