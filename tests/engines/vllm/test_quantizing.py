"""What --quantize writes, as vLLM's loaders see it at TP 2."""

import re
from contextlib import closing
from functools import cache

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from normalize_ckpt import convert
from tests.support import families
from tests.support.findings import planned
from tests.support.judge import NEWEST, OLDER, SLOW, Judge, RejectedError, python_of
from tests.support.models import edit_tensors, randomize
from tests.support.packed import SIZES
from tests.support.quantizing import ERRORS, PRESETS, save_wide

IN_EVERY_SCHEME = ["qwen3", "deepseek-v3", "qwen3-next", "qwen2_5_vl"]
# vLLM has dropped Chameleon, and GPT-2 has no nn.Linear. The others are too narrow for any block.
OTHERS = [k for k in families.KINDS if k not in (*IN_EVERY_SCHEME, "gpt2", *families.STORED)]
OTHERS = [kind for kind in OTHERS if not kind.endswith("-tied")]
WITHOUT_RANK_FILES = ("gpt-oss", "deepseek-v4", "granite-4", "granite-4-dense")
QUICK = [("deepseek-v3", "nvfp4")]
CASES = [
    *((kind, scheme) for kind in IN_EVERY_SCHEME for scheme in PRESETS),
    *((kind, scheme) for kind in OTHERS for scheme in ("fp8", "nvfp4")),
    *((kind, "w4a16") for kind in OTHERS if kind in families.MOE_KINDS),
]
CASES = [(kind, scheme) for kind, scheme in CASES if "granite-4" not in kind or scheme == "fp8"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return cache(lambda kind: save_wide(tmp_path_factory.mktemp("wide") / kind, kind))


@pytest.fixture(scope="module", params=sorted({"0.20.0", "0.28.0", "0.34.0"} & {*OLDER}))
def older(request, tmp_path_factory):
    with closing(Judge(tmp_path_factory.mktemp("older"), python_of(request.param))) as judge:
        yield request.param, judge


@pytest.fixture
def loads(vllm, tmp_path):
    """The default loader's state decodes to the source's, and rank files give that very state."""

    def judge(source, scheme, ranks=True, **options):
        options |= {"quantize": scheme, "tp": 2, "engine_version": NEWEST, "gpu_arch": "sm90"}
        convert(source, tmp_path / "hf", layout="hf", **options)
        vllm.serve(tmp_path / "hf", against=source, within=2 * ERRORS[scheme])
        if ranks:
            convert(source, tmp_path / "ranks", layout="ranks", **options)
            vllm.serve(tmp_path / "ranks", against=tmp_path / "hf")

    return judge


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [case if case in QUICK else pytest.param(*case, marks=SLOW) for case in CASES],
)
def test_both_layouts_load(loads, wide, kind, scheme):
    loads(wide(kind), scheme, ranks=kind not in WITHOUT_RANK_FILES)


@SLOW
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("kind", ["qwen3", "deepseek-v3"])
def test_older_releases_load_fp4(older, wide, tmp_path, kind, scheme):
    """The other schemes are among the forms of test_quantized_ranks.py."""
    release, vllm = older
    for layout in ("hf", "ranks"):
        options = {"quantize": scheme, "tp": 2, "engine_version": release, "layout": layout}
        convert(wide(kind), tmp_path / layout, **options)
    for sm in (90, 100):
        vllm.serve(tmp_path / "ranks", against=tmp_path / "hf", sm=sm)


@SLOW
@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp4", "nvfp4"])
def test_whole_experts_in_two_stages(loads, wide, scheme):
    loads(wide("deepseek-v3"), scheme, ep=True, pp=2)


@SLOW
@pytest.mark.parametrize(
    ("kind", "glob", "ranks"),
    [
        ("qwen3", "*.0.self_attn.k_proj", True),
        ("qwen2_5_vl", "*.1.mlp", True),
        ("deepseek-v3", "*.q_a_proj", True),
        ("qwen3-moe", "*.1.mlp.experts.3.down_proj", False),
        ("mixtral", "*.0.*.w2", False),
        ("granite-4-dense", "*.in_proj", False),
    ],
)
def test_the_engine_finds_what_was_spared(loads, wide, kind, glob, ranks):
    loads(wide(kind), "w4a16", ranks, keep_precision=glob)


@SLOW
@pytest.mark.parametrize("kind", [*IN_EVERY_SCHEME, *OTHERS])
def test_the_engine_knows_each_name_that_is_ignored(loads, wide, out, kind):
    """It would load a plain weight into an FP8 layer without a word."""
    *others, _ = sorted(planned(wide(kind), out, quantize="fp8")["quantized"], key=is_attention_out)
    others = {re.sub(r"(?<=\.experts)\..*", "", name) for name in others}  # they may be stacked
    loads(wide(kind), "fp8", ranks=False, keep_precision=sorted(others))


def is_attention_out(name):
    return name.endswith((".o_proj.weight", ".wo_b.weight"))


@SLOW
@pytest.mark.parametrize("model_type", ["gpt_neox", "opt", "phi", "olmoe"])
def test_without_a_table(loads, tmp_path, model_type):
    sizes = SIZES | {"num_hidden_layers": 1, "ffn_dim": 512, "word_embed_proj_dim": 256}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "eos_token_id": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes))
    randomize(model.named_parameters())
    model.bfloat16().save_pretrained(tmp_path / "trained")
    convert(tmp_path / "trained", tmp_path / "in")
    loads(tmp_path / "in", "fp8", ranks=False)


@SLOW
def test_the_judge_sees_scales_that_miss_their_codes(vllm, wide, out):
    convert(wide("qwen3"), out, quantize="fp8", tp=2, layout="hf")
    name = "model.layers.1.mlp.up_proj.weight_scale"
    edit_tensors(out / "model.safetensors", lambda own: own | {name: own[name].flip(0)})
    with pytest.raises(RejectedError, match=r"gate_up_proj\.weight is wrong"):
        vllm.serve(out, against=wide("qwen3"), within=2 * ERRORS["fp8"])


@SLOW
def test_packed_rows_are_refused_where_ranks_share_a_mamba_group(vllm, wide, out, refused):
    source = wide("granite-4-dense")
    refused(source, "Mamba group", "--tp 1; or use --quantize fp8", quantize="w4a16", tp=2)
    convert(source, out, quantize="w4a16")
    with pytest.raises(RejectedError, match=r"in_proj\.weight is wrong"):
        vllm.serve(out, against=source, within=2 * ERRORS["w4a16"], tensor_parallel_size=2)
