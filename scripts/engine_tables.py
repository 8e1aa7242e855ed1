"""Writes mappings/vllm/releases.py from the source in vLLM's wheels. Nothing in them is run.

Usage: python -m scripts.engine_tables URL_OF_A_SIMPLE_PACKAGE_INDEX
"""

import ast
import json
import re
import sys
import textwrap
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

from scripts import wheels

ROOT = Path(__file__).parents[1]
OUTPUT = ROOT / "normalize_ckpt" / "mappings" / "vllm" / "releases.py"
CACHE = ROOT / "build" / "wheels"
OLDEST = (0, 4, 1)
WANTED = r"vllm/(model_executor|models|lora|config|transformers_utils).*\.py|.*\.dist-info/METADATA"
REGISTRY = r"vllm/model_executor/models/(registry|__init__)\.py"
MODELS = r"vllm/(model_executor/)?models/.*"
EXPERTS = "FusedMoE|RoutedExperts"
# A trait: the files to look in, and the text that shows it.
TRAITS = {
    "ties Llama's head": (r".*/models/llama\.py", "tie_word_embeddings"),
    "unties a differing head": (r".*/weight_tying\.py", ""),
    "falls back to transformers": (REGISTRY, "TransformersModel|TransformersForCausalLM"),
    "converts classifiers": (r".*/models/adapters\.py", "as_seq_cls_model"),
    "reads nested VLM names": (r".*/models/llava\.py", r'"model\.language_model\."'),
    "reads fused experts": (r".*/fused_moe/.*", r'experts\.gate_up_proj|"gate_up_proj"'),
    "prefers consolidated": (r".*/model_loader/.*", 'if load_format == "auto"'),
    "reads GLM-4V": (r".*/models/(chatglm|glm4v)\.py", "vision_config"),
    "refuses activation order": (r".*/quantization/.*", "normalize_and_validate_gptq_desc_act"),
    "refuses split bitsandbytes": (r".*/model_loader/.*", "Prequant BitsAndBytes models with"),
    "pads GGUF": (
        r".*/vocab_parallel_embedding\.py",
        r"shape\[output_dim\] = self.num_embeddings_",
    ),
    "refuses sparsity": (r".*/quantization/.*", "Sparsity support has been removed"),
    "GPTQ of any kind": (r".*/quantization/gptq\.py", "class GPTQConfig"),
    "gptq experts": (r".*/quantization/(auto_)?gptq(_marlin)?\.py", EXPERTS),
    "awq experts": (r".*/quantization/(auto_)?awq(_marlin)?\.py", EXPERTS),
    "fp8 experts": (r".*/quantization/fp8\.py", EXPERTS),
    "compressed-tensors experts": (r".*/compressed_tensors/compressed_tensors\.py", EXPERTS),
    "bitsandbytes experts": (r".*/quantization/bitsandbytes\.py", EXPERTS),
    "rsLoRA": (r".*/lora/peft_helper\.py", r"math\.sqrt"),
    "LoRA patterns": (r".*/lora/peft_helper\.py", "alpha_pattern"),
    "LoRA classifiers": (r".*/lora/peft_helper\.py", '"classifier", "score"'),
    "LoRA embeddings by flag": (r"vllm/config/lora\.py", "enable_embedding_modules"),
    "LoRA of the text model": (r".*/lora/model_manager\.py", "_get_text_lora_name"),
}
# A trait that comes with the oldest transformers that the engine accepts.
TRANSFORMERS = {"transformers 5": (5, 0), "reads chat_template.jinja": (4, 47)}


def texts(sources, pattern):
    return [text for name, text in sources.items() if re.fullmatch(pattern, name)]


def assigned(text):
    """The module's top-level assignments, by name."""
    for node in ast.parse(text).body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        if isinstance(target, ast.Name) and node.value:
            yield target.id, node.value


def registry(sources):
    """Each architecture's class."""
    tables = (v for text in texts(sources, REGISTRY) for _, v in assigned(text))
    return {
        key.value: value.elts[1].value
        for table in tables
        if isinstance(table, ast.Dict)
        for key, value in zip(table.keys, table.values, strict=True)
        if isinstance(key, ast.Constant) and isinstance(value, ast.Tuple)
    }


def lora_classes(sources):
    """Those that inherit SupportsLoRA, or that list LoRA modules as the oldest versions did."""
    bases = defaultdict(set)
    for text in texts(sources, MODELS):
        for name, listed, body in re.findall(r"(?ms)^class (\w+)\((.*?)\):(.*?)(?=^\S|\Z)", text):
            bases[name].update(re.findall(r"\w+", listed))
            bases[name].update(["SupportsLoRA"] * ("supported_lora_modules =" in body))
    found = {"SupportsLoRA"}
    while more := {name for name in bases.keys() - found if bases[name] & found}:
        found |= more
    return found


def strings_of(sources, pattern, names):
    values = (v for text in texts(sources, pattern) for n, v in assigned(text) if n in names)
    for value in values:
        nodes = value.keys if isinstance(value, ast.Dict) else ast.walk(value)
        yield from (node.value for node in nodes if isinstance(node, ast.Constant))


def facts(sources):
    classes, with_lora = registry(sources), lora_classes(sources)
    [metadata] = texts(sources, r".*/METADATA")
    least = re.search(r"Requires-Dist: transformers.*?>= ?(\d+)\.(\d+)", metadata).groups()
    traits = {
        t for t, (at, mark) in TRAITS.items() if any(re.search(mark, s) for s in texts(sources, at))
    }
    methods = ("QUANTIZATION_METHODS", "QuantizationMethods")
    return {
        "ARCHITECTURES": set(classes),
        "WITH_LORA": {name for name, kind in classes.items() if kind in with_lora},
        "QUANTIZATIONS": set(strings_of(sources, r".*/layers/quantization/__init__\.py", methods)),
        "WITHOUT_FLOAT16": set(
            strings_of(sources, "vllm/config.*", ["_FLOAT16_NOT_SUPPORTED_MODELS"])
        ),
        "TRAITS": traits
        | {t for t, need in TRANSFORMERS.items() if tuple(map(int, least)) >= need},
    }


def fetch(version, wheel):
    if not (kept := CACHE / f"{version}.json").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(wheels.sources(*wheel, WANTED)))
    return facts(json.loads(kept.read_text()))


def spans(found, table, name):
    runs = groupby(found, lambda version: name in found[version][table])
    kept = [list(versions) for present, versions in runs if present]
    return " ".join(f"{run[0]}-{run[-1] if run[-1] != list(found)[-1] else ''}" for run in kept)


def module(found):
    def rows(*tables):
        for name in sorted({name for own in found.values() for name in own[tables[0]]}):
            cells = ", ".join(f'"{spans(found, table, name)}"' for table in tables)
            yield f'    "{name}": ({cells}),' if tables[1:] else f'    "{name}": {cells},'

    versions, indent = "".join(f'"{version}", ' for version in found), " " * 4
    lines = [
        '"""What each vLLM release has. Written by scripts/engine_tables.py: do not edit.\n',
        'A value lists the first and last release of each run; an open run goes on.\n"""\n',
        "RELEASES = (",
        *textwrap.wrap(versions, 100, initial_indent=indent, subsequent_indent=indent),
        ")  # fmt: skip",
        "# The releases that have an architecture, and those that have LoRA for it.",
        "_CLASSES = {",
        *rows("ARCHITECTURES", "WITH_LORA"),
        "}",
        "ARCHITECTURES = {name: releases for name, (releases, _) in _CLASSES.items()}",
        "WITH_LORA = {name: releases for name, (_, releases) in _CLASSES.items() if releases}",
    ]
    for table in ("QUANTIZATIONS", "WITHOUT_FLOAT16", "TRAITS"):
        lines += [f"{table} = {{", *rows(table), "}"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    listed = wheels.releases(sys.argv[1], "vllm").items()
    chosen = {".".join(map(str, version)): wheel for version, wheel in listed if version >= OLDEST}
    with ThreadPoolExecutor(4) as pool:
        OUTPUT.write_text(
            module(dict(zip(chosen, pool.map(fetch, chosen, chosen.values()), strict=True)))
        )
