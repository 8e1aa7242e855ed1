"""Every table, held against a trace of the engine. A new release fails here by tensor name."""

from contextlib import closing

import pytest
from safetensors.torch import load_file

from normalize_ckpt import InputError, check, convert
from normalize_ckpt.converters.load import Request
from normalize_ckpt.engines.vllm.engine import Vllm
from normalize_ckpt.engines.vllm.from_tables import layout_from_tables
from normalize_ckpt.engines.vllm.from_trace import layout_from_trace
from normalize_ckpt.engines.vllm.rules import served_architecture
from normalize_ckpt.mappings.release import parse_version
from normalize_ckpt.mappings.vllm import classes
from normalize_ckpt.mappings.vllm.splits import stage_layers
from normalize_ckpt.mappings.vllm.tables import NoRanksError
from normalize_ckpt.options import Options
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.pipeline.examine import examine
from tests.support import families, judge
from tests.support.judge import NEWEST, OLDER, ONLY_NEWEST, OTHER_GPUS, SLOW, python_of
from tests.support.models import TOKENS, codes, distance, logits

# Their classes are those of the kinds without the suffix.
KINDS = [k for k in families.KINDS if k == "llama-tied" or not k.endswith("-tied")]
OLDER_MOE = [kind for kind in families.MOE_KINDS if kind not in families.RECENT]
STAGES_SINCE = (0, 32)
# By model type: the minor versions for which rank files must be refused.
NO_TABLE = {"chameleon": range(29, 100), "qwen2_5_vl": range(28, 33), "gpt_oss": [24]}
NO_TABLE |= dict.fromkeys(("olmo3", "granitemoehybrid"), range(26))
NO_TABLE |= dict.fromkeys(("gemma4", "gemma4_text"), range(28))
# Each of the others has the class of one of these, less a tower or some experts.
QUICK = {*KINDS} - {
    *("olmo2", "ministral3", "llama4-text", "gemma4-text", "nemotron-h", "granite-4-dense"),
    *("qwen3.5-text", "qwen3.5-moe-text", "qwen3_5", "qwen3_vl", "deepseek-v3.2"),
}


def moved(source, release, parallel, gpu):
    """The tensors in which table and trace differ. Only `NO_TABLE` excuses a table."""
    engine = Vllm(parse_version(release))
    options = Options(Request(strict=True), parallel=parallel, gpu_arch=gpu)
    model = examine(str(source), options, engine)
    model.log.refusals.raise_any()
    if not served_architecture(model, engine.release) and model.model_type != "chameleon":
        pytest.skip(f"{engine} has no {model.architecture}")
    if engine.version[1] in NO_TABLE.get(model.model_type, ()):
        with pytest.raises(NoRanksError, match="no rank layout is known"):
            layout_from_tables(model, options, engine.release)
        return []
    traced = layout_from_trace(model, options, python_of(release))
    tabled = layout_from_tables(model, options, engine.release)
    assert tabled.transformers_backend == traced.transformers_backend
    return tabled.trace.differences(traced.trace)


@pytest.mark.parametrize("kind", families.sampled(KINDS, *QUICK))
@pytest.mark.one_in(3)
def test_a_table_is_what_the_engine_does(release, family, kind):
    since = (0, 35) if kind.startswith("granite-4") else STAGES_SINCE
    staged = parse_version(release) >= since and kind not in ("gemma4-edge", "mistral3")
    source = family(kind, **families.deeper(kind))
    assert moved(source, release, Parallel(2, 1 + staged), "sm100") == []


@SLOW
@pytest.mark.parametrize("kind", families.MOE_KINDS)
def test_so_is_its_rounding_and_dealing_of_experts(release, family, kind):
    assert moved(family(kind), release, Parallel(4), "sm90") == []
    assert moved(family(kind), release, Parallel(2, ep=True), "sm100") == []


@pytest.mark.parametrize(
    "kind",
    [k if k == "deepseek-v3" else pytest.param(k, marks=SLOW) for k in families.MOE_KINDS],
)
def test_experts_are_rounded_as_on_each_gpu(release, family, kind):
    for gpu in OTHER_GPUS:
        assert moved(family(kind), release, Parallel(2), gpu) == [], gpu


@SLOW
@ONLY_NEWEST
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in families.MOE_KINDS])
def test_a_dense_model_is_the_same_on_each_gpu(release, family, kind):
    for gpu in OTHER_GPUS:
        assert moved(family(kind), release, Parallel(2), gpu) == [], gpu


FORMS = {
    "a head size of its own": ("phi3", {"head_dim": 48}, Parallel(2)),
    "one key head for many ranks": ("phi3", {"num_key_value_heads": 1}, Parallel(4)),
    "experts dealt unevenly": ("qwen3-moe", {"num_experts": 7}, Parallel(4, ep=True)),
    "every second layer dense": ("qwen2-moe", {"decoder_sparse_step": 2}, Parallel(2)),
    "layers dealt unevenly": ("mistral", {"num_hidden_layers": 6}, Parallel(1, 4)),
    "a tied mixture": ("mixtral", {"tie_word_embeddings": True}, Parallel(2)),
    "an untied GPT-2": ("gpt2", {"tie_word_embeddings": False}, Parallel(2)),
    "the last layer's features": ("llava", {"outer": {"vision_feature_layer": [-1]}}, Parallel(2)),
    "another tower": ("llava", {"tower": {"model_type": "siglip_vision_model"}}, Parallel(2)),
    "a hybrid that is tied": ("qwen3_5", {"outer": {"tie_word_embeddings": True}}, Parallel(2)),
    "latent experts": ("nemotron-3", {"moe_latent_size": 64}, Parallel(2)),
    "a head that the class cannot tie": ("qwen3-next", {"tie_word_embeddings": True}, Parallel(2)),
    "no Mamba at all": ("granite-4-dense", {"layer_types": ["full_attention"] * 2}, Parallel(2)),
    "one Mamba group": ("nemotron-h", {"n_groups": 1}, Parallel(2)),
    "a tower that TP cannot split": ("kimi_k25", {}, Parallel(8)),
    "another language model": ("llava", {"model_type": "qwen2"}, Parallel(2)),
}


@SLOW
@pytest.mark.parametrize("form", FORMS)
def test_and_its_rarer_forms(release, family, form):
    kind, changes, parallel = FORMS[form]
    if parallel.pp > 1 and parse_version(release) < STAGES_SINCE:
        pytest.skip("vLLM has no rank files for pipeline stages before 0.32")
    assert moved(family(kind, **changes), release, parallel, "sm90") == []


@SLOW
def test_layers_without_an_indexer(release, family):
    source = family("glm-5", indexer_types=["full", "shared"])
    found = [problem.code for problem in check(source, engine_version=release).findings]
    assert ("engine-differs" in found) == (parse_version(release) < (0, 34))
    assert "engine-differs" in found or moved(source, release, Parallel(2), "sm90") == []


def test_a_wrong_table_would_show(release, family, monkeypatch):
    wrong = classes.PLAIN if release == NEWEST else classes.CHUNKED
    monkeypatch.setitem(classes.CLASSES, "phi3", {classes.OLDEST_LAYOUT: wrong})
    expected = [f"model.layers.{i}.mlp.gate_up_proj.weight" for i in range(2)]
    assert moved(family("phi3"), release, Parallel(2), "sm90") == expected


@SLOW
@pytest.mark.parametrize(
    ("older", "kinds"),
    [
        ("0.34.0", ["phi3", "glm", *OLDER_MOE, "glm-5", "qwen3_5_moe", "nemotron-3"]),
        ("0.28.0", ["chameleon", "olmo3"]),
        ("0.26.0", OLDER_MOE),
        ("0.22.1", ["phi3", *OLDER_MOE]),
    ],
)
def test_an_older_release_loads_its_files(tmp_path, family, older, kinds):
    if older not in OLDER:
        pytest.skip(f"NOT RUN: vLLM {older} is not among ENGINES")
    with closing(judge.Judge(tmp_path, python_of(older))) as vllm:
        for kind in kinds:
            source, out = family(kind), tmp_path / kind
            options = {"tp": 2, "layout": "ranks", "engine_version": older, "gpu_arch": "sm90"}
            convert(source, out, **options)
            vllm.serve(out, against=source)
            if kind in families.MOE_KINDS:
                convert(source, out, ep=True, force=True, **options)
                vllm.serve(out, against=source)
            # The oracle's kernels fit only the later ones.
            if parse_version(older) >= (0, 28) and kind not in families.WITHOUT_LOGITS:
                convert(source, out, dtype="float32", force=True, **options)
                expected = logits(families.reference(source, kind))
                drawn = expected > -1e30  # Chameleon forbids its image tokens
                assert distance(vllm.serve(out, tokens=TOKENS)[drawn], expected[drawn]) < 1e-5, kind


@pytest.mark.parametrize(("version", "kept"), [("0.23", True), ("0.26", True), ("0.27", False)])
def test_the_map_of_a_ranks_experts_is_state_until_0_27(family, out, version, kept):
    convert(family("mixtral"), out, tp=2, ep=True, layout="ranks", engine_version=version)
    held = load_file(out / "model-rank-1-part-0.safetensors")
    maps = [tensor.tolist() for name, tensor in held.items() if name.endswith("._expert_map")]
    assert maps == [[-1, -1, 0, 1]] * 2 * kept


def test_files_for_another_release_load_and_answer_wrongly(vllm, family, out):
    convert(family("phi3"), out, tp=2, layout="ranks", engine_version="0.34.0", dtype="float32")
    expected = logits(families.reference(family("phi3"), "phi3"))
    assert distance(vllm.serve(out, tokens=TOKENS), expected) > 0.1


@pytest.mark.parametrize(
    ("kind", "options", "flag"),
    [
        ("phi3", {"tp": 2}, "--engine-version"),
        ("glm", {"tp": 2}, "--engine-version"),
        ("gpt-oss", {"tp": 2}, "--engine-version"),
        ("gemma3", {"pp": 2}, "--engine-version"),
        ("llava", {"pp": 2}, "--engine-version"),
        ("chameleon", {"tp": 2}, "0.20 to 0.28"),
        ("deepseek-v3", {"tp": 2, "engine_version": "0.35"}, "--gpu-arch"),
        ("nemotron-3", {"tp": 2, "engine_version": "0.30"}, "--gpu-arch"),
        ("llama", {"pp": 2, "engine_version": "0.31"}, "pipeline stages"),
        ("phi3", {"tp": 1}, None),
        ("gemma3", {"tp": 2}, None),
        ("qwen3_5", {"tp": 2}, None),
        ("nemotron-h", {"tp": 2}, None),
        ("olmo3", {"tp": 2}, "--engine-version"),
        ("llama", {"tp": 2, "pp": 2}, None),
        ("gpt-oss", {"tp": 2, "engine_version": "0.35"}, None),
        ("deepseek-v3", {"tp": 2, "engine_version": "0.30"}, None),
    ],
)
def test_release_and_gpu_are_asked_for_only_where_they_matter(family, out, kind, options, flag):
    if not flag:
        assert convert(family(kind), out, layout="ranks", **options).layout == "ranks"
        return
    with pytest.raises(InputError, match=flag):
        convert(family(kind), out, layout="ranks", **options)
    report = convert(family(kind), out, **options)
    assert (report.layout, "layout-fallback" in codes(report)) == ("hf", True)


@pytest.mark.parametrize(
    ("kind", "changes", "version"),
    [
        ("qwen3", {"attention_bias": True}, "0.35"),
        ("qwen3-moe", {"attention_bias": True}, "0.35"),
        ("qwen3.5-text", {"attention_bias": True}, "0.35"),
        ("granite-4", {"mamba_conv_bias": False}, "0.35"),
        ("gemma2", {"tie_word_embeddings": False}, "0.35"),
        ("qwen2", {"head_dim": 48}, "0.34"),
        ("llava", {"outer": {"vision_feature_layer": [1, -1]}}, "0.35"),
    ],
)
def test_a_class_that_builds_another_model(family, out, refused, kind, changes, version):
    source, options = family(kind, **changes), {"engine_version": version, "gpu_arch": "sm80"}
    assert "engine-differs" in [problem.code for problem in check(source, **options).findings]
    refused(source, f"vLLM {version}", tp=2, layout="ranks", **options)
    report = convert(source, out, tp=2, **options)
    assert report.layout == "hf"
    assert {"engine-differs", "layout-fallback"} <= set(codes(report))


def test_rank_files_that_an_older_class_would_misread(family, out):
    convert(family("qwen2", head_dim=48), out, tp=2, layout="ranks", engine_version="0.35")
    assert "engine-differs" in [found.code for found in check(out, engine_version="0.34").findings]


def test_sizes_that_vllm_would_refuse(family, refused):
    refused(family("llama"), "2 layers", "--pp 2", pp=3)
    refused(family("llama"), "no experts", "--ep", tp=2, ep=True)
    refused(family("mixtral"), "4 experts", "--tp 1, 2 or 4", tp=8, ep=True)


def test_layers_are_divided_as_vllm_divides_them():
    assert [len(stage) for stage in stage_layers(61, 8)] == [7, 7, 8, 8, 8, 8, 8, 7]
    assert stage_layers(3, 2) == [range(2), range(2, 3)]
