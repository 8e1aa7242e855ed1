"""Makes a model's draft (MTP) layers agree with its config.

transformers loads a model without them and saves it so, with a config that still declares them.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from normalize_ckpt.converters.hf.reader import read_hf
from normalize_ckpt.converters.quantized import listing
from normalize_ckpt.converters.quantized.settle import settle_quantization
from normalize_ckpt.converters.repairs.draft_gaps import blocks_of, gaps_in
from normalize_ckpt.converters.repairs.names import drop_matching
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.mappings.by_layer import ENTRY_FOR_EACH_LAYER
from normalize_ckpt.mappings.drafts import (
    APART,
    COPIES,
    Drafts,
    declared_drafts,
    draft_names,
    draft_prefixes,
    drafts_of,
)
from normalize_ckpt.mappings.families import embedding_and_head
from normalize_ckpt.mappings.names import generates
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import stored_in


class UnrestorableError(Exception):
    """Why the base's draft layers are of no use."""


def settle_drafts(model: Model, base: Path | None, dropped: Sequence[str]) -> None:
    """`dropped` has the patterns of --drop, which hold for the base's tensors too."""
    if not (drafts := drafts_of(model)) or not generates(model):
        return
    declared, names = declared_drafts(model), draft_names(model)
    if declared == 0 and (drafts.apart or not names):
        return
    if not drafts.apart and (layers := _ordinary_layers(model, drafts, names)):
        wrong = f"{some(layers)} is beyond num_hidden_layers, but has none of a draft's own tensors"
        fix = "if it is one of the model's layers, correct num_hidden_layers; or else --drop it"
        model.log.unrepairable("mtp-ambiguous", wrong, fix, layers)
        return
    gaps = gaps_in(model, drafts) if names else []
    if names and not gaps:
        _declare_found(model, drafts)
    else:
        _mend(model, drafts, gaps, base, dropped)
    _follow_the_ends(model)


def _ordinary_layers(model: Model, drafts: Drafts, names: list[str]) -> list[str]:
    return [p[:-1] for p in blocks_of(names) if not any(p + e in model.weights for e in drafts.own)]


def _found(model: Model) -> int:
    return len(blocks_of(draft_names(model)).keys() - {APART})


def _declare_found(model: Model, drafts: Drafts) -> None:
    declared, found = declared_drafts(model) or 0, _found(model)
    layers, done = count(found, "draft (MTP) layer"), f"set {drafts.key} to {found}"
    if found < declared:
        wrong = f"{drafts.key} is {declared}, but there is only {layers}"
        model.log.warn("mtp-missing", wrong, [drafts.key])
        model.log.note("mtp-declared", done, [drafts.key])
    elif found > declared and not drafts.apart:
        wrong = f"the config does not declare its {layers}, so loaders have no place for them"
        model.log.repair("mtp-declared", wrong, done, [drafts.key])
    else:
        return
    _declare(model, drafts, found)


def _declare(model: Model, drafts: Drafts, number: int) -> None:
    config, before = model.text_config, declared_drafts(model) or 0
    depth = config.get("num_hidden_layers")
    for key in ENTRY_FOR_EACH_LAYER:  # some of these lists go on through the drafts
        if (
            type(depth) is int
            and type(own := config.get(key)) is list
            and len(own) == depth + before
        ):
            config[key] = own[: depth + number]
    config[drafts.key] = number
    if drafts.switch in config:
        config[drafts.switch] = bool(number)


def _mend(
    model: Model, drafts: Drafts, gaps: list[str], base: Path | None, dropped: Sequence[str]
) -> None:
    """A part of a draft is of no use, and two drafts are never mixed."""
    declared, remains = declared_drafts(model), draft_names(model)
    wrong = f"the config declares {count(declared or 1, 'draft (MTP) layer')} with no tensors"
    if gaps:
        wrong = f"the draft (MTP) layers have missing or misshapen tensors, at {some(gaps)}"
    wrong += ", so it serves, but not with MTP"
    for name in remains:
        del model.weights[name]
    model.packed.difference_update(remains)
    try:
        restored = _restore(model, drafts, base, dropped)
    except UnrestorableError as why:
        if declared or remains:  # a config that is silent promises nothing
            model.log.warn("mtp-missing", f"{wrong}; {why}", gaps or [drafts.key])
            _declare(model, drafts, 0)
            rest = f", and dropped the draft's other {count(len(remains), 'tensor')}" * bool(gaps)
            model.log.note("mtp-cleared", f"set {drafts.key} to 0{rest}", [drafts.key, *remains])
        return
    stale = "those of --base fit, though fewer of their tokens may be accepted after training"
    lost = wrong if declared or remains else "it lacks the draft (MTP) layers that its base has"
    model.log.warn("mtp-missing", f"{lost}; {stale}", gaps or [drafts.key])
    done = f"took the {count(len(restored), 'tensor')} of the draft (MTP) layers from the base"
    model.log.note("mtp-restored", done, restored)
    _follow_the_ends(model, restored=True)


def _restore(
    model: Model, drafts: Drafts, folder: Path | None, dropped: Sequence[str]
) -> list[str]:
    """Returns the names. The model is changed only if all goes well."""
    if not folder:
        raise UnrestorableError("--base restores them from a model that has them")
    base = _read_drafts(model, drafts, folder, dropped)
    as_read = dict(base.weights)
    alike = bool(model.packed) and listing.can_hold(model, base)
    try:
        settle_quantization(base, dequantize=not alike)
        base.log.allow(())
        base.log.refusals.raise_any()
    except InputError as error:
        raise UnrestorableError(f"those of --base cannot be read: {error.message}") from None
    trial = replace(model.draft(), packed=model.packed | base.packed)
    trial.weights |= base.weights
    if gaps := gaps_in(trial, drafts):
        raise UnrestorableError(f"those of --base do not fit it, in {some(gaps)}")
    if model.packed and not listing.exempt_plain(trial, base.weights):
        raise UnrestorableError("its quantization_config cannot exempt the plain ones of --base")
    model.config, model.weights, model.packed = trial.config, trial.weights, trial.packed
    model.as_read |= as_read
    if number := declared_drafts(base):
        _declare(model, drafts, min(number, _found(model)))
    used = {tensor.path for tensor in stored_in(as_read.values())}
    source = next(source for source in model.sources[1:] if source.path == folder)
    source.files.update({f: stamp for f, stamp in base.sources[0].files.items() if f in used})
    return list(base.weights)


def _read_drafts(model: Model, drafts: Drafts, folder: Path, dropped: Sequence[str]) -> Model:
    """The base with only its draft tensors, numbered for this model, which may be less deep."""
    base = read_hf(folder, "base", None)
    if base.log.refusals:
        raise UnrestorableError(f"--base cannot give them: {base.log.refusals[0].message}")
    if drafts_of(base) != drafts or not (names := draft_names(base)):
        raise UnrestorableError("--base has none either")
    base.weights = {name: base.weights[name] for name in names}
    own = draft_prefixes(base)
    moved = zip(own, draft_prefixes(model, len(own)), strict=False)
    base.weights = {
        new + name.removeprefix(old): weight
        for old, new in moved
        for name, weight in base.weights.items()
        if name.startswith(old)
    }
    before = len(base.weights)
    drop_matching(base, dropped)
    if len(base.weights) < before:
        raise UnrestorableError("--drop leaves out those of --base")
    return base


def _follow_the_ends(model: Model, restored: bool = False) -> None:
    """A draft's embedding and head are copies of the model's, and go stale when those change."""
    stale = {}
    for copy, end in zip(COPIES, embedding_and_head(model), strict=True):
        if not end or end not in model.weights or end in model.packed:
            continue
        weight = model.weights[end]
        changed = restored or end in model.unmerged or end in model.replaced
        for name in (prefix + copy for prefix in draft_prefixes(model) if prefix != APART):
            own = model.weights.get(name)
            if own and name not in model.packed and (changed or own.shape != weight.shape):
                stale[name] = weight
    if stale := {name: w for name, w in stale.items() if model.weights[name] is not w}:
        model.weights |= stale
        done = f"set {some(stale)} to the model's own embedding and head"
        model.log.note("mtp-ends-copied", done, stale)
