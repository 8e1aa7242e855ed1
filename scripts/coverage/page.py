"""The results as docs/support.md."""

from collections import Counter
from textwrap import shorten

from scripts.coverage.trial import BFLOAT16, FLOAT32, GPU, TP

LONGEST = 170
HEAD = """\
# Traced architectures

Look an architecture up here to see whether [`--engine-python`](engine.md) gives it rank files.

`make coverage` writes this page. For each text generator that both transformers and vLLM know, it
makes a tiny random model, converts that [through the probe](engine.md) at TP {tp} for {gpu}, and
has vLLM load the files on a CPU. It ran vLLM {vllm} with transformers {transformers}.

| Result | Count | Meaning |
|---|---|---|
{counts}

The logits are those of one prompt, against transformers' in float32. They agree if the relative
error is under {bfloat16} in bfloat16, or else under {float32} in float32. They were not run
where the forward pass needs a GPU kernel for which the tests have no stand-in. Where they
differ, the `hf` layout gives the very same logits. For Cohere2-Vision, vLLM multiplies them by the
text model's `logit_scale`, and transformers does not.

A failure is that of the generated model. A published checkpoint has another config, and may pass.
Every architecture still gets the `hf` layout.

| Architecture | Result | Logits | Remark |
|---|---|---|---|
"""
MEANINGS = {
    "passes": "every parameter has the bits that vLLM's default loader gives it from `hf`",
    "last bit": "the same, but for one unit in the last place of Mamba's `-exp(A_log)`",
    "refused": "no rank files were written, for the reason given",
    "no model": "transformers did not build a tiny model from the shrunken config",
    "unjudged": "rank files were written, but the tests' vLLM could not build the reference",
    "WRONG": "rank files were written, and vLLM rejects them or gets other parameters",
}


def row(name, result):
    logits = "not run" * (result["result"] == "passes")
    if (error := result.get("logits")) is not None:
        logits = f"{'agree' if result['agrees'] else 'differ'}, {error:.1g}"
    why = shorten(result["why"].partition(". ")[0], LONGEST, placeholder=" ...")
    why = why.replace("|", "/").replace("`", "'").replace("<", "&lt;")
    return f"| {name} | {result['result']} | {logits} | {why} |\n"


def page(results, versions):
    tally = Counter(result["result"] for result in results.values())
    counts = "\n".join(f"| {kind} | {tally[kind]} | {text} |" for kind, text in MEANINGS.items())
    limits = {"bfloat16": BFLOAT16, "float32": FLOAT32}
    head = HEAD.format(tp=TP, gpu=GPU, counts=counts, **limits, **versions)
    return head + "".join(row(*pair) for pair in sorted(results.items()))
