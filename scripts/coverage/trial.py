"""One architecture: generate it, convert it through the probe, and have the oracle judge that."""

from contextlib import suppress

import torch

from normalize_ckpt import NormalizeError, convert
from scripts.coverage import tiny
from tests.support.judge import RejectedError
from tests.support.models import TOKENS, distance, logits

TP, GPU = 2, "sm90"
# Relative errors. A bfloat16 run beyond its limit, as when routing flips, is repeated in float32.
BFLOAT16, FLOAT32 = 0.04, 1e-3
# By the words in the oracle's complaint. Its forward pass comes after the comparison.
VERDICTS = {
    "the forward pass": "passes",
    "the last bit of an exponential": "last bit",
    "building the reference": "unjudged",
}


def brief(error, folder):
    text = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
    return " ".join(text.replace(str(folder), "").split()).rpartition("become rank files: ")[2]


def generate(name, source):
    """Returns transformers' logits in float32, if it can compute them."""
    model, expected = tiny.make(name), None
    with suppress(Exception):
        expected = logits(model)
    model.to(torch.bfloat16).save_pretrained(source)
    return expected


def try_architecture(name, folder, python, judge):
    """The page explains each `result`."""
    source = folder / "in"
    try:
        expected = generate(name, source)
    except Exception as error:
        return {"result": "no model", "why": brief(error, source)}

    def served(dtype, tokens):
        options = {"dtype": dtype, "force": True}
        ranks = {"tp": TP, "layout": "ranks", "engine_python": python, "gpu_arch": GPU}
        report = convert(source, folder / "ranks", **options, **ranks)
        convert(source, folder / "hf", **options)
        return report, lambda: judge.serve(folder / "ranks", folder / "hf", tokens, exact=True)

    try:
        report, serve = served("bfloat16", None if expected is None else TOKENS)
    except NormalizeError as error:
        return {"result": "refused", "why": brief(error, source)}
    gaps = [f.message for f in report.findings if f.code in ("engine-ignores", "engine-defaults")]
    passes = {"result": "passes", "why": "; ".join(gaps), "logits": None}
    try:
        found = serve()
    except RejectedError as error:
        result = next((kind for words, kind in VERDICTS.items() if words in str(error)), "WRONG")
        said = brief(error, folder).rpartition("rank ")[2].partition(", ")[2] or str(error)
        return passes | (
            {"forward": said} if result == "passes" else {"result": result, "why": said}
        )
    if found is None or found.shape != expected.shape:
        return passes
    if (error := distance(found, expected)) < BFLOAT16:
        return passes | {"logits": error, "agrees": True}
    usual = judge.serve(folder / "hf", tokens=TOKENS, tensor_parallel_size=TP)
    if not torch.equal(found.nan_to_num(), usual.nan_to_num()):
        return {"result": "WRONG", "why": "the logits are not those of the hf layout"}
    with suppress(NormalizeError, RejectedError):
        error = distance(served("float32", TOKENS)[1](), expected)
    return passes | {"logits": error, "agrees": error < FLOAT32}
