"""Checks the components of quantized weights against the table of their format."""

from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.layout import Shape
from normalize_ckpt.mappings.architectures import Architecture, Row, squeezed
from normalize_ckpt.mappings.packings import KEY, Packing, packing_of, stored_rows
from normalize_ckpt.mappings.vllm.kv_scales import is_cache_scale
from normalize_ckpt.model import Model


def fits_table(architecture: Architecture) -> bool:
    """Quantized weights keep their tool's names and stacks, which need not be the table's."""
    if not packing_of(model := architecture.model):
        return False
    rows = list(stored_rows(architecture, 1))
    if any(row.name in model.packed and not row.part for row in rows):
        return False
    ours = {name.rpartition(".")[0] for row in architecture.patterns() for name in row.names}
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


def check_components(architecture: Architecture, packing: Packing, patterns: list[Row]) -> None:
    model, missing, wrong = architecture.model, [], []
    for row in patterns:
        dtypes = packing.parts_of(row)[row.part].dtypes
        for name in row.names:
            if not (weight := model.weights.get(name)):
                missing.append(name)
            elif weight.dtype not in dtypes or not _alike(weight.shape, row.shape):
                wrong.append((name, dtypes[0], row.shape))
    if missing:
        fix = f"check that all the shards are there, and that {KEY} matches this checkpoint"
        refuse_missing(model, missing, f"its {KEY} requires", fix)
    for name, dtype, shape in wrong[:1]:
        weight = model.weights[name]
        message = (
            f"{model.path}: {name} is {weight.dtype.label}{list(weight.shape)}, "
            f"but the config implies {dtype.label}{list(shape)}"
        )
        fix = f"use the config.json and {KEY} that these weights were quantized with"
        names = [name for name, _, _ in wrong]
        model.log.refusals.append(InputError(message, fix, "shape-wrong", names))


def _alike(ours: Shape, theirs: Shape) -> bool:
    return ours == theirs or squeezed(ours) == squeezed(theirs)
