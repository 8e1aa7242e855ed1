"""The cases: patterns of inputs, and the command lines to run on each, where {} is the input.

A case is one or more steps in an empty `out`. A step is the tool's arguments, or else:

    old ARGUMENTS      run by the release, whichever tree is on trial
    killed ARGUMENTS   likewise, and killed when it has written two parts
    sh COMMAND         run by the shell
    cd FOLDER          where the later steps run
    API                describes all in `__all__`
"""

# ruff: noqa: T201
import json
import shlex
import zlib
from pathlib import Path

THEN = " ; "
COMMANDS = ("convert", "batch", "check", "inspect", "verify", "diff")
TEXT_SHARE = 6  # JSON shows more, so only one case in so many is also run without --json
ON_THE_HUB = {
    "org/llama": "saved/llama",
    "org/llama@v1": "saved/llama-tied",
    "org/gated": "saved/llama",
    "org/adapter": "adapter/on-hub",
    "org/models": "samples/models",
    "org/ranks": "ranks/vllm",
}
IN_PARTS = "samples/adapter out/a --tp 2 --max-shard-size 20kB --threads 1"

TABLE = {
    "family/*": """
        {} out/a --tp 2
        {} out/a --tp 2 --pp 2 --engine-version 0.35 --gpu-arch sm90
        {} out/a --tp 2 --target sglang
        {} out/a --tp 3 --pad-for-tp
        {} out/a --tp 4 --engine-version 0.22 --dry-run
        check {} --tp 3
        check {} --tp 16 --target sglang
    """,
    "family/*moe* family/mixtral family/deepseek* family/gpt-oss quantized/moe-*": """
        {} out/a --tp 2 --engine-version 0.35 --gpu-arch sm90
        {} out/a --tp 4 --ep --engine-version 0.34 --gpu-arch sm80
        {} out/a --tp 2 --engine-version 0.35
        {} out/a --tp 2 --ep --target sglang
    """,
    "saved/* vlm/*": """
        {} out/a --target hf
        check {} --tp 2 --engine-version 0.8.5
    """,
    "vlm/* family/glm-4v family/chameleon": """
        {} out/a --text-only
        check {} --tp 2
    """,
    "saved/llama saved/qwen3-moe-fused saved/neox family/llava family/gpt-oss": """
        inspect {}
        check {} --target hf
        check {} --target hf --tp 2
        check {} --target sglang
        check {} --target sglang --engine-version 0.4 --tp 2
        check {} --target sglang --engine-version 9.0 --tp 2
        check {} --engine-version 0.99 --tp 2
        check {} --pp 3 --ep
        {} out/a
        {} out/a --tp 3
        {} out/a --tp 3 --layout hf
        {} out/a --tp 3 --target sglang
        {} out/a --tp 3 --target sglang --pad-for-tp
        {} out/a --tp 3 --layout hf --pad-for-tp
        {} out/a --tp 2 --target hf
        {} out/a --layout ranks
        {} out/a --layout ranks --target hf
        {} out/a --tp 2 --layout ranks --engine-version 0.99
        {} out/a --tp 2 --engine-version 0.99
        {} out/a --tp 2 --engine-version 0.6.6
        {} out/a --tp 2 --gpu-arch sm100
        {} out/a --target sglang
        {} out/a --target sglang --pp 2
        {} out/a --target sglang --tp 2 --ep
        {} out/a --target sglang --tp 2 --engine-version 9.0
        {} out/a --pad-vocab 128 --tp 2
    """,
    "fault/*": """
        check {} --deep
        {} out/a
    """,
    "fault/*tie* fault/no-* fault/unused-and-absent fault/head-alone fault/an-unknown-tensor": """
        check {} --target hf
        check {} --target sglang --tp 2
        check {} --engine-version 0.28 --tp 3
        {} out/a --tp 2
        {} out/a --target hf --pad-vocab 64
        inspect {}
    """,
    "saved/*-half saved/gemma2 saved/gemma3-float fault/overflow quantized/awq": """
        check {}
        check {} --engine-version 0.6.6
        check {} --target sglang
        {} out/a --dtype float16
        {} out/a --dtype float16 --target hf
        {} out/a --dtype bfloat16 --engine-version 0.6.6
        {} out/a --dtype float32 --tp 2
    """,
    "encoded/*": """
        {} out/a
        {} out/a --text-only
        check {} --engine-version 0.8.5
    """,
    "adapter/*": """
        {} out/a --tp 2
        {} out/a --no-merge
        check {} --base saved/llama
    """,
    "adapter/plain adapter/uneven adapter/nested adapter/dora llamacpp/lora/*.gguf": """
        inspect {}
        check {}
        check {} --base saved/llama --target hf
        check {} --base saved/llama --target sglang
        check {} --base saved/llama --tp 3
        check {} --base saved/llama --engine-version 0.30
        check {} --base ranks/vllm
        {} out/a --base ranks/vllm
        {} out/a --base ranks/vllm --no-merge
        {} out/a --no-merge --target sglang
        {} out/a --no-merge --target hf
        {} out/a --no-merge --tp 3
        {} out/a --base fault/no-layer
        {} out/a --base fault/no-head
        diff {} saved/llama --base saved/llama
    """,
    "quantized/*": """
        {} out/a --tp 2
        {} out/a --dequantize
        check {} --tp 8
    """,
    "quantized/gptq quantized/moe-fp8-block quantized/un* quantized/act-order quantized/bnb-4": """
        inspect {}
        check {} --target hf
        check {} --target sglang --tp 2
        check {} --engine-version 0.5.2
        {} out/a --tp 2 --target sglang
        {} out/a --tp 2 --gpu-arch sm80 --engine-version 0.29
        {} out/a --tp 3 --pad-for-tp
        {} out/a --pad-vocab 128
        diff {} other/wide-llama
        diff {} {}
    """,
    "gguf/* samples/models/*.gguf llamacpp/*/*q4_k_m.gguf llamacpp/*/*00001-of*": """
        {} out/a --tp 2
    """,
    "gguf/* llamacpp/gpt_oss*/*.gguf llamacpp/llama/*bf16.gguf llamacpp/variants/*": """
        inspect {}
        check {} --engine-version 0.6.6 --tp 2
        {} out/a --target hf --dry-run
    """,
    "trainers/*": """
        {} out/a --base trainers/zero3-fp16
        check {}
        inspect {}
    """,
    "ranks/*": """
        check {}
        check {} --target sglang
        check {} --target hf
        check {} --tp 4
        check {} --engine-version 0.24
        inspect {}
        verify {}
        {} out/a --target hf
        {} out/a --tp 4
    """,
    "ranks/vllm ranks/sglang ranks/bare ranks/ep": """
        check {} --deep --pp 2 --ep
        check {} --gpu-arch sm100
        check {} --engine-version 0.99
        check {} --engine-version 0.6.6
        check {} --target sglang --tp 4 --engine-version 9.0
        check {} --source-engine 0.30
        {} out/a --tp 2 --target sglang
        {} out/a --source-engine 0.30
        diff {} saved/llama --source-engine 0.30
    """,
    "mixed/* mixed/*-ranks/config.json mixed/ranks-*/*rank-0* mixed/ranks-gguf/*.gguf": """
        {} out/a
        check {}
        inspect {}
    """,
    "vllm?serve*": """
        check {}
        check {} --base org/llama
        inspect {}
        {} out/a --base org/llama
    """,
    "jobs/*": "batch {}",
    "jobs/good.toml": """
        batch {} --dry-run
        batch {} --quiet ; batch {} ; batch {} --force
    """,
    "samples/models/tiny-llama": """
        {} out/a --lora samples/adapter:0.5 --lora samples/adapter:-2
        {} out/a --lora samples/adapter:0.5 --lora samples/adapter --no-merge
        {} out/a --no-merge
        {} out/a --drop *.layers.1.*
        {} out/a --drop none --rename typo=x
        {} out/a --lora samples/adapter:0
        {} out/a --lora samples/adapter:0.001
        {} out/a --ep --tp 2
        {} out/a --device cpu --threads 1 --max-memory 2GB --max-shard-size 40kB --quiet
        {} out/a --max-memory 1kB
        {} out/a --device cuda
        {} out/a --verify-source
        {} out/a --ray local --dry-run
        {} out/a --text-only --dequantize
        {} out/a --engine-python none
        {} out/a --tp 0
        {} out/a --tp two
        {} out/a --dtype int3
        {} out/a --target other
        {} out/a --layout other
        {} out/a --gpu-arch sm1
        {} out/a --engine-version new
        {} out/a --engine-version 0.1
        {} out/a --engine-version 0.30 --target hf
        {} out/a --max-shard-size big
        {} out/a --pad-vocab 0
        {} out/a --rename x
        {} out/a --unknown
        {} {}/inner
        {} unknown://bucket/a
        {}
        {}/model.safetensors out/a --base {}
        {} out/a ; {} out/a ; {} out/a --tp 2 ; {} out/a --tp 2 --force
        sh mkdir out/a && echo x > out/a/notes ; {} out/a --force
        old {} out/a ; sh echo >> out/a/config.json ; verify out/a ; {} out/a --tp 2
        old {} out/a ; sh rm out/a/tokenizer.json && echo x > out/a/notes ; verify out/a
        old {} out/a --tp 2 ; verify out/a ; out/a out/b --pp 2 --verify-source ; diff out/a out/b
        verify {}
        check {} --quiet
        diff {} samples/adapter
        diff {} samples/adapter --atol 1 --quiet
        diff {} samples/models/tiny-q8_0.gguf
        diff {} saved/qwen3
        diff {} fault/truncated
    """,
    "saved/llama": """
        diff {} fault/nan
        diff {} fault/tied-different
        diff {} fault/no-layer
        fault/unknown-prefix out/a --rename policy.=
        fault/no-tokenizer out/a --base {}
        fault/no-config out/a --base {}
        adapter/pissa out/a --residual-base
        mixed/model-adapter out/a --already-merged
        mixed/model-adapter out/a --base {}
        mixed/adapter-inside out/a --already-merged
        ranks/flipped out/a --verify-source
        llamacpp/lora/adapter-f32.gguf out/a --base llamacpp/llama/hf
        fault/an-unknown-tensor out/a --drop probe.*
        {} out/a --lora adapter/saved-head:0.5
        other/tower out/a --text-only
        other/wide-adapter out/a --base quantized/gptq
        other/wide-adapter out/a --base quantized/gptq --dequantize
        other/wide-adapter out/a --base quantized/gptq --no-merge
        check other/wide-adapter --base quantized/gptq
        diff other/wide-adapter other/wide-llama --base quantized/gptq
        diff other/wide-adapter other/wide-llama --base quantized/unknown
        adapter/router out/a --no-merge --base saved/qwen2-moe
        check adapter/router --base saved/qwen2-moe
        saved/llama-tied out/a --engine-version 0.4.1
        family/granite out/a --target sglang --pp 2
        check family/chameleon --engine-version 0.5.4 --tp 2
        check family/glm-4v --engine-version 0.4.3
        check {}/model.safetensors
        samples/models/tiny-q8_0.gguf out/a --base samples/models/tiny-llama
        gguf/gemma2.gguf out/a --base {}
        check {} --ep --tp 2
        check family/granite --target sglang --pp 2
        check adapter/no-base
        check adapter/unnamed-base
        check adapter/on-ranks
        check gguf/gemma2.gguf --base {}
        check fault/consolidated --base saved/mistral
        {} out/a --lora adapter/plain:1e-12
        mixed/gguf out/a --base {}
        family/qwen2 out/a --tp 3 --pad-for-tp --engine-version 0.6.6 --layout hf
        family/llama-biased out/a --tp 3 --pad-for-tp --pad-vocab 100
        gone out/a
        check gone
        check org/llama
        check org/llama@v1 --target sglang --tp 2
        check org/llama@v9
        check org/none
        check org/gated
        check org/ranks
        check org/adapter --base org/llama
        check org/adapter --base org/llama@v1
        check adapter/plain --base org/llama --target sglang
        check hf://org/models/tiny-llama
        check hf://org/models/tiny-q8_0.gguf
        inspect org/llama
        org/llama out/a --tp 2 --dry-run ; org/llama out/a --tp 2 --verify-source ; verify org/llama
        org/adapter out/a
        org/adapter out/a --no-merge
        hf://org/models/tiny-q8_0.gguf out/a
        diff org/llama {}
    """,
}
# These import torch, which takes seconds, so they run only with --json.
SLOW = [
    "other/ia3 out/a",
    "diff samples/adapter samples/models/tiny-llama --logits --max-memory 1GB",
]
WITH_ENGINE = [
    "saved/neox out/a --tp 2 --engine-python {0} ; check saved/neox --tp 2 --engine-python {0}"
    " ; check out/a --engine-python {0} ; out/a out/b",
    "check fault/an-unknown-tensor --engine-python {0}",
    "check gguf/q4_k_m.gguf --engine-python {0} ; check ranks/unrecorded --engine-python {0}",
]
# The tool's version is a part of a job's identity, so these hold only between equal versions.
SAME_JOB = [
    f"old {IN_PARTS} ; {IN_PARTS}",
    f"old {IN_PARTS} ; {IN_PARTS} --force",
    f"killed {IN_PARTS} ; {IN_PARTS}",
    "old fault/wrappers out/a ; fault/wrappers out/a",
    "old adapter/plain out/a --no-merge ; adapter/plain out/a --no-merge",
]
AS_THEY_ARE = ["API", "", "--help", "--version", *(f"{name} --help" for name in COMMANDS)]


def with_json(case: str) -> str:
    others = ("old ", "killed ", "sh ", "cd ")
    return THEN.join(s if s.startswith(others) else f"{s} --json" for s in case.split(THEN))


def listed(work: Path, fixtures: Path, engine: Path, same_version: bool) -> list[str]:
    """Says what cannot be run here."""
    found = [
        line.strip().replace("{}", shlex.quote(str(path.relative_to(work))))
        for patterns, lines in TABLE.items()
        for pattern in patterns.split()
        for path in sorted(work.glob(pattern))
        for line in lines.strip().splitlines()
    ]
    reported = fixtures.with_name("cases")
    for file in sorted(reported.glob("*/case.json")):
        found.append(f"cd {file.parent} ; {shlex.join(json.loads(file.read_text())['command'])}")
    found += SAME_JOB * same_version
    slow = SLOW + [line.format(engine.resolve() / "bin" / "python") for line in WITH_ENGINE]
    for present, why in (
        (fixtures.is_dir(), f"the inputs from {fixtures}, which is absent"),
        (reported.is_dir(), f"the cases of {reported}, which is absent"),
        (has_engine := (engine / "ready").exists(), "--engine-python; `make test` installs vLLM"),
        (same_version, "repeating the release's jobs, since the version differs"),
    ):
        if not present:
            print(f"NOT RUN: {why}")
    text = [c for c in found if "batch" in c or zlib.crc32(c.encode()) % TEXT_SHARE == 0]
    found += slow if has_engine else SLOW
    return list(dict.fromkeys([*AS_THEY_ARE, *map(with_json, found), *text]))
