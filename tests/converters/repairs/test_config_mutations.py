"""Each field of a config is changed, and transformers and vLLM say whether they reject that."""

import json
import random
import shutil
from collections import Counter

import pytest

from normalize_ckpt import InputError, check, convert, inspect
from tests.support import fixtures, mutations
from tests.support.families import KINDS, STORED
from tests.support.models import read_json, with_tokenizer
from tests.support.mutations import CONFIG, GENERATION, objection_of_transformers

QUICK = ("llama", "gemma3", "qwen3-moe", "gpt2", "llava")
UNJUDGED = (*STORED, "kimi_k25")  # transformers has no class under that name
# One of each model type that both libraries have a class for.
PUBLISHED = (
    "Qwen--Qwen2.5-7B-Instruct", "Qwen--Qwen2.5-VL-7B-Instruct", "Qwen--Qwen3-32B",
    "Qwen--Qwen3.5-27B", "allenai--Olmo-3.1-32B-Instruct", "deepseek-ai--DeepSeek-V3.1",
    "google--gemma-3-1b-it", "google--gemma-3-27b-it", "meta-llama--Llama-3.2-3B-Instruct",
    "microsoft--phi-4", "mistralai--Devstral-Small-2507", "openai--gpt-oss-20b",
    "zai-org--GLM-4.5-Air",
)  # fmt: skip


def is_senseless(mutation, source):
    """Both libraries start with some values that no model can have, and fail or err later."""
    original = mutation.original(source)
    if mutation.value is ...:
        return mutation.path[-1] in ("factor", "mrope_section")
    if mutation.value is None:
        return any("rope" in key or "window" in key for key in mutation.path)
    unknown = "unheard_of" in str(mutation.value) or mutation.value in (0, -1)
    return unknown or type(mutation.value) is not type(original)


def judge(source, chosen, vllm, scratch):
    """Counts the outcomes, and lists the mutations that `check` is wrong about."""
    architecture = read_json(source / CONFIG)["architectures"][0]

    def objection(folder):
        return objection_of_transformers(folder, architecture) or vllm.objection(folder)

    assert not objection(source)
    assert not check(source).findings
    counts, wrong = Counter(), []
    for number, mutation in enumerate(chosen):
        folder = mutation.write(source, scratch / str(number))
        rejected, result = objection(folder), check(folder)
        invalid = [finding for finding in result.findings if finding.code == "config-invalid"]
        counts["rejected" if rejected else "accepted", f"exit {result.exit_code}"] += 1
        if rejected and result.ok:
            wrong.append(f"{mutation} passes: {rejected}")
        refused = not all(finding.repairable for finding in invalid)
        if refused and not rejected and not is_senseless(mutation, source):
            wrong.append(f"{mutation} is refused: {invalid[0].message}")
        assert inspect(folder).tensors
        is_small = (folder / "model.safetensors").stat().st_size < 1 << 24
        try:
            convert(folder, out := scratch / f"{number}-out", dry_run=not is_small)
        except InputError:
            assert result.findings
        else:
            if is_small and check(out).ok and (still := objection(out)):
                wrong.append(f"{mutation} is not repaired: {still}")
        shutil.rmtree(scratch)
    print(dict(counts))
    return wrong


@pytest.fixture
def tiny(family, tmp_path):
    def copy(kind):
        source = with_tokenizer(shutil.copytree(family(kind), tmp_path / "in"))
        (source / GENERATION).write_text(json.dumps(mutations.SAMPLING))
        return source

    return copy


@pytest.mark.parametrize("kind, file", [*((kind, CONFIG) for kind in QUICK), ("llama", GENERATION)])
@pytest.mark.one_in(2)
def test_some_mutations(tiny, vllm, tmp_path, kind, file):
    chosen = random.Random(0).sample(list(mutations.mutations(source := tiny(kind), file)), 20)
    assert judge(source, chosen, vllm, tmp_path / "mutated") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, file",
    [*((k, CONFIG) for k in KINDS if k not in UNJUDGED), ("llama", GENERATION)],
)
def test_every_mutation(tiny, vllm, tmp_path, kind, file):
    source = tiny(kind)
    assert judge(source, mutations.mutations(source, file), vllm, tmp_path / "mutated") == []


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_every_mutation_of_a_published_config(vllm, tmp_path, name):
    source = mutations.shallow_stand_in(fixtures("published") / name, tmp_path / "in")
    assert judge(source, mutations.mutations(source), vllm, tmp_path / "mutated") == []
