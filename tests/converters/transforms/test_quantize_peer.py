"""--quantize against llm-compressor's model_free_ptq, which `make test-slow` installs."""

import json
import os
import subprocess
import sys

import pytest

from normalize_ckpt import convert
from tests.support import ROOT, unavailable
from tests.support.models import assert_same_tensors, distance, read_json, tensors_in
from tests.support.quantizing import KEY, PRESETS, decompressed, levels, save_wide

pytestmark = pytest.mark.slow
PEER = ROOT / ".tools" / "llmcompressor"
KINDS = ["qwen3", "deepseek-v3", "qwen3-next", "qwen2_5_vl"]
SCRIPT = """
import json, sys
from llmcompressor import model_free_ptq
for source, out, preset, ignore in json.loads(sys.argv[1]):
    model_free_ptq(source, out, preset, ignore=ignore, device="cpu", max_workers=1)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each kind, and what both tools make of it. The peer must be told what to leave."""
    if not PEER.exists():
        unavailable("llm-compressor is not installed; `make test-slow` installs it")
    folder, jobs = tmp_path_factory.mktemp("peer"), []
    for kind in KINDS:
        source = save_wide(folder / kind, kind)
        for scheme, preset in PRESETS.items():
            convert(source, ours := folder / f"{kind}-{scheme}", quantize=scheme)
            ignore = [*read_json(ours / "config.json")[KEY]["ignore"], "re:.*(embed_tokens|conv1d)"]
            jobs.append([str(source), f"{ours}-peer", preset, ignore])
    command = [sys.executable, "-c", SCRIPT, json.dumps(jobs)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(PEER)}, check=True)
    return folder


@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("kind", KINDS)
def test_equal_scales_codes_within_a_step_and_no_larger_error(folder, kind, scheme):
    """The peer rounds each quotient to bfloat16 before it becomes a code, and we do not."""
    both = folder / f"{kind}-{scheme}", folder / f"{kind}-{scheme}-peer"
    source = tensors_in(folder / kind)
    tensors, weights = [*map(tensors_in, both)], [*map(decompressed, both)]
    assert weights[0]
    for name in weights[0]:
        assert (
            levels(tensors[0], name, scheme) - levels(tensors[1], name, scheme)
        ).abs().max() <= 1
        ours, peers = (distance(own[name], source[name].float()) for own in weights)
        assert ours <= peers * 1.0001, name  # the library decodes FP4 only to bfloat16
    codes = {name + end for name in weights[0] for end in ("", "_packed")}
    assert_same_tensors(*({n: t for n, t in own.items() if n not in codes} for own in tensors))
