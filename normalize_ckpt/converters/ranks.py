"""A folder of vLLM rank files, judged from its headers."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from normalize_ckpt.converters.description import read_description
from normalize_ckpt.converters.tokenizer import conform_side_files
from normalize_ckpt.converters.weight_files import WeightFiles, read_tensors
from normalize_ckpt.errors import FETCH_AGAIN, InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.mappings import vllm
from normalize_ckpt.mappings.architectures import architecture_of
from normalize_ckpt.mappings.engine import Engine
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Tensor

FORMAT = "vLLM rank files"
NAME = re.compile(r"model-rank-(\d{1,4})-part-\d+\.safetensors")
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
                name = vllm.RANK_FILE.format(rank=rank, part="*")
                raise InputError(f"{folder} has no {name}", FETCH_AGAIN, "file-missing", [name])
            tensors |= read_tensors(WeightFiles(files[rank]))
    if not model.refusals:
        model.weights = {
            f"{n} of rank {r}": t for r, own in enumerate(ranks) for n, t in own.items()
        }
    model.format = FORMAT
    return model, ranks


def examine_ranks(folder: Path, tp: int | None, engine: Engine | None) -> Model:
    model, ranks = read_ranks(folder)
    if tp not in (None, len(ranks)):
        wrong = f"the rank files are for TP {len(ranks)}, not {tp}; vLLM may only warn of that"
        model.flaw("tp-mismatch", wrong, f"serve them with TP {len(ranks)}, or {FROM_SOURCE}")
    if not engine:
        model.flaw("format-unsupported", "transformers does not load rank files", FROM_SOURCE)
    elif engine.version[:2] < vllm.OLDEST:
        wrong = f"{engine} has another rank layout than these files may have"
        model.doubt("ranks-unjudged", wrong)
    elif not model.refusals:
        with model.refusals.kept():
            _compare(model, ranks, engine)
            conform_side_files(model)
    model.problems = [
        replace(p, fix=FROM_SOURCE, repairable=False) if p.repairable else p for p in model.problems
    ]
    return model


def _compare(model: Model, ranks: list[dict[str, Tensor]], engine: Engine) -> None:
    architecture, dtype, tp = architecture_of(model), model.declared_dtype, len(ranks)
    if (
        not architecture
        or not dtype
        or "quantization_config" in model.config
        or not engine.is_known
    ):
        model.doubt("ranks-unjudged", f"no rank layout is known for this model on {engine}")
        return
    tied = bool(model.config.get("tie_word_embeddings"))
    for rank, found in enumerate(ranks):
        layout = vllm.rank_layout(architecture, rank, tp, dtype, tied)
        wanted, there = ({(n, t.dtype, t.shape) for n, t in s.items()} for s in (layout, found))
        if names := sorted({name for name, *_ in wanted ^ there}):
            raise InputError(
                f"{model.path}: rank {rank} is not what the config calls for with "
                f"{count(tp, 'rank')}: {some(names)} is missing, surplus or misshapen",
                f"copy the missing files, or {FROM_SOURCE}",
                "ranks-wrong",
                names,
            )
