"""Checks the components of quantized weights against the table of their format."""

from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.architectures import Architecture, Row, squeezed
from normalize_ckpt.mappings.packings import KEY, Packing, packing_of, stored_rows
from normalize_ckpt.mappings.vllm.kv_scales import is_cache_scale
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Tensor


def fits_table(architecture: Architecture) -> bool:
    """Quantized weights keep their tool's names and stacks, which need not be the table's."""
    model, rows = architecture.model, list(stored_rows(architecture, 1))
    if not packing_of(model) or any(r.name in model.packed and not r.part for r in rows):
        return False
    modules = {row.name.rpartition(".")[0] for row in architecture.patterns()}
    ours = {name for module in modules for name in architecture.names(module)}
    theirs = {name.rpartition(".")[0] for name in model.weights}
    lacking = bool(ours - theirs)
    others = (n for n in model.weights if lacking and n.rpartition(".")[0] not in ours)
    unknown = any(not architecture.is_spare(n) and not is_cache_scale(n) for n in others)
    inputs_first = any(row.inputs_first and len(row.axes) == 2 for row in rows)  # GPT-2's
    return not inputs_first and not unknown


def refuse_missing(model: Model, names: list[str], who_needs: str, fix: str) -> None:
    if model.absent.issuperset(names):  # no shard is missing: the rank files never had them
        fix = "vLLM does not load these tensors, so rank files omit them: convert the original"
    message = f"{model.path} lacks {some(names)}, which {who_needs}"
    model.log.refusals.append(InputError(message, fix, "tensor-missing", names))


def check_components(architecture: Architecture, packing: Packing, rows: list[Row]) -> None:
    model = architecture.model
    if missing := [row.name for row in rows if row.name not in model.weights]:
        fix = f"check that all the shards are there, and that {KEY} matches this checkpoint"
        refuse_missing(model, missing, f"its {KEY} requires", fix)

    def fits(row: Row, weight: Tensor) -> bool:
        dtypes = packing.parts_of(row)[row.part].dtypes
        same = weight.shape == row.shape or squeezed(weight.shape) == squeezed(row.shape)
        return same and weight.dtype in dtypes

    present = (row for row in rows if row.name in model.weights)
    if wrong := [row for row in present if not fits(row, model.weights[row.name])]:
        first, weight = wrong[0], model.weights[wrong[0].name]
        wanted = packing.parts_of(first)[first.part].dtypes[0]
        message = (
            f"{model.path}: {first.name} is {weight.dtype.label}{list(weight.shape)}, "
            f"but the config implies {wanted.label}{list(first.shape)}"
        )
        fix = f"use the config.json and {KEY} that these weights were quantized with"
        names = [row.name for row in wrong]
        model.log.refusals.append(InputError(message, fix, "shape-wrong", names))
