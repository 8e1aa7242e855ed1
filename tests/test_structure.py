"""Imports run one way, and the base install needs no torch."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import normalize_ckpt
from tests.support import ROOT

# A module imports only from its own line and those below. The plain data at the top is on the last.
LAYERS = """
    __main__
    cli
    display flags
    __init__
    commands
    pipeline/write
    pipeline
    engines/__init__
    engines/vllm engines/sglang engines/hf
    engines
    evaluation
    options
    converters/load converters/readers
    converters/megatron converters/mlx converters/unread
    converters/transforms
    converters/adapters
    converters/repairs
    converters/ranks converters/gguf converters/quantized
    converters/hf
    converters/trainers
    converters/locate converters/hub converters/contents converters/__init__
    compute
    kernels
    mappings
    probe formats
    buckets
""".strip().splitlines()
DEPTHS = {tuple(name.split("/")): i for i, line in enumerate(LAYERS) for name in line.split()}
PACKAGE = ROOT / "normalize_ckpt"
MODULES = {file.relative_to(PACKAGE).with_suffix("").parts: file for file in PACKAGE.rglob("*.py")}


def resolve(name):
    first, *parts = name.split(".")
    found = (key for key in ((*parts,), (*parts, "__init__")) if key in MODULES)
    return next(found, None) if first == "normalize_ckpt" else None


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (resolve(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (
                resolve(f"{node.module}.{a.name}") or resolve(node.module) for a in node.names
            )


GRAPH = {module: set(filter(None, imports_of(file))) for module, file in MODULES.items()}


def depth(module):
    """Raises for a package that has no place among the layers."""
    if module[:2] in DEPTHS:
        return DEPTHS[module[:2]]
    return len(LAYERS) - 1 if len(module) == 1 else DEPTHS[module[:1]]


def test_imports_run_down_the_layers():
    assert sum(map(len, GRAPH.values())) > len(MODULES)
    upward = [(a, b) for a, imported in GRAPH.items() for b in imported if depth(b) < depth(a)]
    assert not upward


def test_no_converter_passes_over_a_bucket_paths_own_methods():
    """From Python 3.14 on, `filter(Path.exists, files)` finds nothing in a bucket."""
    readers = (file for module, file in MODULES.items() if module[0] in ("converters", "formats"))
    unbound = re.compile(r"\bPath\.(exists|is_\w+|stat|iterdir|r?glob|open|resolve)\b")
    assert [file.name for file in readers if unbound.search(file.read_text())] == []


def test_no_modules_import_each_other():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def loaded_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "normalize_ckpt", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


def test_each_command_loads_only_what_it_needs(out):
    heavy = {"torch", "transformers", "numpy", "llvmlite", "tokenizers", "huggingface_hub", "gguf"}
    heavy |= {"obstore", "botocore"}
    assert loaded_by(ROOT / "samples" / "adapter", out, "--tp", "2") & heavy == {
        "numpy",
        "llvmlite",
    }
    assert not loaded_by("verify", out) & heavy
    assert not loaded_by("inspect", ROOT / "samples" / "adapter") & heavy
    assert not loaded_by("--help") & heavy


def test_a_plain_folder_loads_no_other_reader_and_no_merge(base, out):
    others = {"gguf.model", "megatron.model", "trainers.dcp", "adapters.merge"}
    assert all(("converters", *name.split(".")) in MODULES for name in others)
    loaded = {name.removeprefix("normalize_ckpt.converters.") for name in loaded_by(base, out)}
    assert "hf.reader" in loaded
    assert not loaded & others


def test_layouts_are_proved_for_the_newest_release_that_the_tables_know():
    """Neither is derived from the other, which would vouch for layouts that nobody has traced."""
    from normalize_ckpt.mappings.release import KNOWN_RELEASES
    from normalize_ckpt.mappings.vllm.model_class import NEWEST_LAYOUT

    assert KNOWN_RELEASES[-1][:2] == NEWEST_LAYOUT


def test_the_reference_names_all_that_is_public():
    from normalize_ckpt.cli import commands

    text = (ROOT / "docs" / "reference.md").read_text()
    flags = {
        o for c in commands.commands.values() for p in c.params for o in p.opts if o[:2] == "--"
    }
    assert [name for name in (*flags, *normalize_ckpt.__all__) if f"`{name}" not in text] == []
