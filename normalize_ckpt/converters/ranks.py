"""A folder of vLLM rank files, judged from its headers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from normalize_ckpt.converters.description import read_description
from normalize_ckpt.converters.tokenizer import conform_side_files
from normalize_ckpt.converters.weight_files import WeightFiles, read_tensors
from normalize_ckpt.errors import FETCH_AGAIN, InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.layout import Layout
from normalize_ckpt.mappings.engine import Engine, parse_version
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.vllm.files import RANK_RECORD, rank_file
from normalize_ckpt.mappings.vllm.schemes import GPUS, OLDEST
from normalize_ckpt.mappings.vllm.tables import Case, NoRanksError
from normalize_ckpt.model import Model
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.tensors import Tensor

if TYPE_CHECKING:
    from normalize_ckpt.rank_record import Record

FORMAT = "vLLM rank files"
NAME = re.compile(r"model-rank-(\d{1,4})-part-\d+\.safetensors")
OF_RANK = "{} of rank {}"
FROM_SOURCE = "convert the checkpoint that they were made from"


def count_ranks(path: Path) -> int:
    """0, if it has no rank files."""
    matches = (NAME.fullmatch(file.name) for file in (path.iterdir() if path.is_dir() else ()))
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def read_ranks(folder: Path) -> tuple[Model, list[dict[str, Tensor]]]:
    """The model's weights are all the ranks' tensors, each under its rank's number."""
    model, files = Model(folder, {}, {}), defaultdict[int, list[Path]](list)
    with model.refusals.kept():
        model = read_description(folder, "source")
    for file in sorted(folder.iterdir()):
        if match := NAME.fullmatch(file.name):
            files[int(match[1])].append(file)
    ranks: list[dict[str, Tensor]] = [{} for _ in range(count_ranks(folder))]
    for rank, tensors in enumerate(ranks):
        with model.refusals.kept():
            if rank not in files:
                name = rank_file(Parallel(len(ranks)), rank, "*")
                raise InputError(f"{folder} has no {name}", FETCH_AGAIN, "file-missing", [name])
            tensors |= read_tensors(WeightFiles(files[rank]))
    if not model.refusals:
        model.weights = {
            OF_RANK.format(n, r): t for r, own in enumerate(ranks) for n, t in own.items()
        }
    model.format = FORMAT
    return model, ranks


def read_record(folder: Path) -> "Record | None":
    """What says where each weight lies, beside rank files whose layout was traced."""
    if not (file := folder / RANK_RECORD).exists():
        return None
    from normalize_ckpt.rank_record import read_record

    try:
        return read_record(read_object(file))
    except ValueError as error:
        fix = f"copy it again, use the release of this tool that wrote it, or {FROM_SOURCE}"
        message = f"{file} cannot be used: {error}"
        raise InputError(message, fix, "record-invalid", [file.name]) from error


def sizes_of(folder: Path) -> Parallel:
    """The names of SGLang's files do not tell stages from ranks."""
    with suppress(InputError):  # it is told when the files are examined
        if record := read_record(folder):
            return record.trace.parallel
    return Parallel(count_ranks(folder))


def examine_ranks(
    folder: Path, sizes: Mapping[str, Any], engine: Engine | None, gpu: str | None
) -> Model:
    model, ranks = read_ranks(folder)
    for key, own in zip(("tp", "pp"), sizes_of(folder), strict=False):
        if (given := sizes.get(key, own)) != own:
            size = f"{key.upper()} {own}"
            wrong = f"the rank files are for {size}, not {given}; an engine may only warn of that"
            model.flaw(f"{key}-mismatch", wrong, f"serve them with {size}, or {FROM_SOURCE}")
    if not engine:
        model.flaw("format-unsupported", "transformers does not load rank files", FROM_SOURCE)
    elif engine.name == "vllm" and engine.version[:2] < OLDEST:
        wrong = f"{engine} has another rank layout than these files may have"
        model.doubt("ranks-unjudged", wrong)
    elif not model.refusals:
        with model.refusals.kept():
            if record := read_record(folder):
                _compare_with_record(model, record, engine, gpu)
            else:
                _compare_with_table(model, len(ranks), engine, gpu)
            conform_side_files(model)
    model.problems = [
        replace(p, fix=FROM_SOURCE, repairable=False) if p.repairable else p for p in model.problems
    ]
    return model


def _compare_with_record(model: Model, record: "Record", engine: Engine, gpu: str | None) -> None:
    require_layouts(model, record.trace.ranks, RANK_RECORD)
    version, fits = record.versions.get(engine.name), ", ".join(record.gpus)
    if not version:
        wrong = f"the rank files are for another engine than {engine.target.title}"
        model.flaw("engine-mismatch", wrong, f"{FROM_SOURCE}, with --target {engine.name}")
        return
    ask = (
        "pass --engine-python to find out whether they fit" if engine.target.probed else FROM_SOURCE
    )
    if parse_version(version) != engine.version or (engine.target.release and not engine.is_known):
        made = f"the files are for {engine.target.title} {version}"
        model.doubt("ranks-unjudged", f"{made}, and may not fit {engine}; {ask}")
    if not record.is_for(model.config):
        model.doubt("ranks-unjudged", f"the config has changed since the files were made; {ask}")
    if gpu and gpu not in record.gpus:
        wrong = f"the rank files are for {fits}, not {gpu}; vLLM may only warn of that"
        model.flaw("gpu-mismatch", wrong, f"{FROM_SOURCE}, with --gpu-arch {gpu}")
    elif not gpu and len(record.gpus) < len(GPUS):
        model.warn("gpu-specific", f"the rank files are for GPUs of the family {fits} only")


def _compare_with_table(model: Model, tp: int, engine: Engine, gpu: str | None) -> None:
    architecture, dtype = architecture_of(replace(model, weights={})), model.declared_dtype
    if (
        not architecture
        or not dtype
        or "quantization_config" in model.config
        or not engine.is_known
        or engine.name != "vllm"
    ):
        model.doubt("ranks-unjudged", f"no rank layout is known for this model on {engine}")
        return
    tied = bool(architecture.settings.get("tie_word_embeddings"))
    try:
        layouts, _ = Case(architecture, Parallel(tp), dtype, tied).layouts(engine, gpu)
    except NoRanksError as error:
        model.doubt("ranks-unjudged", error.why)
        return
    require_layouts(model, layouts, "the config")


def require_layouts(model: Model, layouts: Sequence[Layout], authority: str) -> None:
    wanted = {
        (OF_RANK.format(name, rank), slot.dtype, slot.shape)
        for rank, layout in enumerate(layouts)
        for name, slot in layout.items()
    }
    there = {(name, tensor.dtype, tensor.shape) for name, tensor in model.weights.items()}
    if names := sorted({name for name, *_ in wanted ^ there}):
        raise InputError(
            f"{model.path}: the files are not what {authority} calls for with "
            f"{count(len(layouts), 'rank')}: {some(names)} is missing, surplus or misshapen",
            f"copy the missing files, or {FROM_SOURCE}",
            "ranks-wrong",
            names,
        )
