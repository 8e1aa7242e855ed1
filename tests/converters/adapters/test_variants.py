"""Every kind of adapter: the merged model against the live, unmerged one."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from normalize_ckpt import convert
from normalize_ckpt.mappings import vendors
from tests.support.adapters import LINEAR, adapted, lora, swap_expert_factors
from tests.support.models import (
    TOKENS,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    randomize,
    read_json,
    save_tiny,
    tensors_in,
)

BOUND = 1e-4
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CONV1D = {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": FUSED}
VARIANTS = {
    "plain": ("llama", {}),
    "rank 256": ("llama", {"r": 256, "lora_alpha": 64}),
    "rsLoRA": ("llama", {"use_rslora": True}),
    "DoRA": ("qwen2", {"use_dora": True}),
    "patterns": (
        "llama",
        {
            "rank_pattern": {
                r"layers\.1\..*_proj": 2,
                "q_proj": 7,
                "^model.layers.0.mlp.up_proj": 3,
            },
            "alpha_pattern": {"v_proj": 20, r"0\.self_attn\.v_proj": 1, "proj": 99},
        },
    ),
    "some layers": ("llama", {"layers_to_transform": [0]}),
    "lora_bias": ("llama-biased", {"lora_bias": True}),
    "bias all": ("llama-biased", {"bias": "all", "target_modules": ["q_proj"]}),
    "bias lora_only": ("qwen2", {"bias": "lora_only"}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding DoRA": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "scaled embedding": ("gemma2", {"target_modules": ["embed_tokens"]}),
    "Conv1D": ("gpt2", CONV1D),
    "Conv1D DoRA": ("gpt2", CONV1D | {"use_dora": True}),
    "modules_to_save": ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "tied, embedding": ("llama-tied", {"target_modules": ["embed_tokens"]}),
    "tied, head": ("llama-tied", {"target_modules": ["lm_head"]}),
    "tied, both": ("qwen3-tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied, head of GPT-2": ("gpt2", {"target_modules": ["lm_head"]}),
    "tied, Mamba": ("mamba", {"target_modules": ["embeddings", "x_proj"]}),
    "head of GPT-NeoX": ("neox", {"target_modules": r".*(lm_head|embed_out)"}),
    "tied, saved head": ("llama-tied", {"modules_to_save": ["lm_head"]}),
    "tied, saved embedding": ("llama-tied", {"modules_to_save": ["embed_tokens"]}),
    "stays tied, saved": (
        "llama-tied",
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "stays tied, LoRA": (
        "llama-tied",
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "stays tied, tokens": ("llama-tied", {"trainable_token_indices": [99, 0, 5, 299]}),
    "tokens": ("llama", {"trainable_token_indices": {"embed_tokens": [5, 17], "lm_head": [3]}}),
    "layer_replication": ("llama", {"layer_replication": [[0, 2], [1, 2], [0, 1]]}),
    "experts": ("qwen3-moe", EXPERTS),
    "square experts": ("qwen3-moe-square", EXPERTS),
    "down experts": ("qwen3-moe", EXPERTS | {"target_parameters": FUSED[1:]}),
    "experts and router": (
        "qwen3-moe",
        EXPERTS | {"target_parameters": [*FUSED, "mlp.gate.weight"]},
    ),
    "experts by old names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate", "q_proj"]}),
    "transposed experts": ("gpt-oss", EXPERTS),
}
IN_VLLM = [
    name
    for name, (kind, _) in VARIANTS.items()
    if kind.startswith(("llama", "qwen")) and "moe" not in kind
]


def prepare(tmp_path, variant, **saving):
    kind, settings = VARIANTS[variant]
    base = save_tiny(tmp_path / "base", kind)
    before = logits(load(base))
    expected = logits(adapted(load(base), tmp_path / "adapter", lora(**settings), **saving))
    assert distance(before, expected) > 100 * BOUND
    return tmp_path / "adapter", expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_merge_answers_as_the_live_adapter_does(tmp_path, out, variant):
    adapter, expected = prepare(tmp_path, variant)
    convert(adapter, out, dtype="float32")
    assert distance(logits(load(out)), expected) < BOUND
    assert not list(out.glob("adapter*"))
    if "tied" in variant:
        stays = variant.startswith("stays")
        assert read_json(out / "config.json")["tie_word_embeddings"] is stays
        assert ("lm_head.weight" in tensors_in(out)) is not stays


@pytest.mark.parametrize("variant", IN_VLLM)
@pytest.mark.one_in(4)
def test_vllm_serves_the_merge(vllm, tmp_path, out, variant):
    adapter, expected = prepare(tmp_path, variant)
    convert(adapter, tmp_path / "hf", dtype="float32")
    convert(adapter, out, dtype="float32", tp=2)
    assert distance(vllm.serve(out, against=tmp_path / "hf", tokens=TOKENS), expected) < BOUND


@pytest.mark.parametrize("variant", ["DoRA", "experts", "tokens", "Conv1D DoRA", "lora_bias"])
def test_a_merge_is_rounded_once(tmp_path, out, variant):
    adapter, _ = prepare(tmp_path, variant)
    convert(adapter, tmp_path / "exact", dtype="float32")
    convert(adapter, out)
    ours = tensors_in(out)
    for name, exact in tensors_in(tmp_path / "exact").items():
        assert torch.equal(ours[name], exact.bfloat16()), name


@pytest.mark.parametrize("variant", ["experts", "square experts"])
@pytest.mark.parametrize("published_fused", [False, True])
def test_a_base_with_fused_experts(monkeypatch, tmp_path, out, variant, published_fused):
    if published_fused:  # as Qwen3.5's are
        monkeypatch.delitem(vendors.EXPERTS, "qwen3_moe")
        monkeypatch.setattr("normalize_ckpt.converters.repairs.weights.family_of", lambda _: None)
    adapter, expected = prepare(tmp_path, variant)
    load(tmp_path / "base").save_pretrained(tmp_path / "fused", save_original_format=False)
    convert(adapter, out, base=tmp_path / "fused")
    assert ("model.layers.0.mlp.experts.gate_up_proj" in tensors_in(out)) is published_fused
    assert distance(logits(load(out)), expected) < BOUND


@pytest.mark.parametrize("variant", ["experts", "square experts"])
def test_expert_factors_in_the_sense_of_peft_0_18(tmp_path, out, variant):
    adapter, expected = prepare(tmp_path, variant)

    edit_tensors(adapter / "adapter_model.safetensors", swap_expert_factors)
    edit_json(adapter / "adapter_config.json", peft_version="0.18.0")
    convert(adapter, out, dtype="float32")
    assert distance(logits(load(out)), expected) < BOUND


@pytest.mark.parametrize("kind", ["llama", "llama-tied"])
@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_a_grown_vocabulary(tmp_path, out, kind, settings):
    base, adapter = save_tiny(tmp_path / "base", kind), tmp_path / "adapter"
    for name, text in {
        "tokenizer.json": "{}",
        "vocab.json": "{}",
        "chat_template.jinja": "kept",
    }.items():
        (base / name).write_text(text)
    model = load(base)
    model.resize_token_embeddings(303, mean_resizing=False)
    live = adapted(model, adapter, lora(**settings), save_embedding_layers=True)
    assert "tokenizer-not-grown" in [f.code for f in convert(adapter, out, dry_run=True).findings]
    (adapter / "tokenizer.json").write_text('{"grown": true}')
    convert(adapter, out, dtype="float32")
    assert distance(logits(load(out), [1, 302, 7]), logits(live, [1, 302, 7])) < BOUND
    assert read_json(out / "config.json")["vocab_size"] == 303
    assert read_json(out / "tokenizer.json") == {"grown": True}
    assert (out / "chat_template.jinja").read_text() == "kept"
    assert not (out / "vocab.json").exists()


def test_trainable_tokens_beyond_the_bases_vocabulary(tmp_path, out):
    model = load(save_tiny(tmp_path / "base", "llama-tied"))
    model.resize_token_embeddings(302, mean_resizing=False)
    config = lora(trainable_token_indices=[301, 300])
    live = adapted(model, tmp_path / "adapter", config, save_embedding_layers=False)
    convert(tmp_path / "adapter", out, dtype="float32")
    assert distance(logits(load(out), [1, 301, 300]), logits(live, [1, 301, 300])) < BOUND


def test_rows_in_new_embeddings_are_appended(base, adapter, out):
    rows = {f"{side}_embeddings": torch.randn(2, 128).bfloat16() for side in ("input", "output")}
    save_file(rows, adapter / "new_embeddings.safetensors")
    convert(base, out, lora=[adapter])
    before, after = tensors_in(base), tensors_in(out)
    for name, new in zip(
        ("model.embed_tokens.weight", "lm_head.weight"), rows.values(), strict=True
    ):
        assert torch.equal(after[name], torch.cat([before[name], new]))


@pytest.mark.parametrize(
    ("kind", "task", "labels"),
    [
        ("llama", "SEQ_CLS", 1),
        ("qwen2-tied", "SEQ_CLS", 3),
        ("gpt2", "SEQ_CLS", 2),
        ("gemma3", "SEQ_CLS", 2),
        ("llama", "TOKEN_CLS", 5),
    ],
)
def test_classification_and_reward_heads(tmp_path, out, kind, task, labels):
    what = "Sequence" if task == "SEQ_CLS" else "Token"
    auto = getattr(transformers, f"AutoModelFor{what}Classification")
    model = auto.from_pretrained(
        save_tiny(tmp_path / "base", kind), num_labels=labels, dtype="float32"
    )
    config = lora(task_type=task, **(CONV1D if kind == "gpt2" else {}))
    live = adapted(model, tmp_path / "adapter", config)
    report = convert(tmp_path / "adapter", out, dtype="float32", tp=2)
    assert (report.architecture, report.layout) == (type(model).__name__, "hf")
    assert distance(logits(load(out, auto)), logits(live)) < BOUND


def test_several_weighted_adapters(base, tmp_path, out):
    adapted(load(base), tmp_path / "b", lora(r=2, target_modules=LINEAR[:4]), seed=2)
    live = adapted(load(base), tmp_path / "a")
    live.load_adapter(tmp_path / "b", "b")
    live.base_model.set_adapter(["default", "b"])
    for module in live.modules():
        for name, weight in {"default": 0.5, "b": -2}.items():
            if name in getattr(module, "lora_A", ()):
                module.set_scale(name, weight)
    report = convert(
        base, out, lora=[f"{tmp_path / 'a'}:0.5", (tmp_path / "b", -2)], dtype="float32"
    )
    assert distance(logits(load(out)), logits(live.eval())) < BOUND
    assert [len(f.subjects) for f in report.findings if f.code == "merged"] == [14, 8]


def test_a_convolution(tmp_path, out):
    config = transformers.ViTConfig(
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        image_size=32,
    )
    model, auto = (
        transformers.ViTForImageClassification(config),
        transformers.AutoModelForImageClassification,
    )
    randomize(model.named_parameters())
    model.save_pretrained(tmp_path / "base")
    settings = lora(target_modules=["projection"], use_dora=True)
    live = adapted(load(tmp_path / "base", auto), tmp_path / "adapter", settings)
    convert(tmp_path / "adapter", out)
    image = torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        assert distance(load(out, auto)(image).logits, live(image).logits) < BOUND


def test_question_answering(tmp_path, out):
    auto = transformers.AutoModelForQuestionAnswering
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 300}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained(tmp_path / "b")
    settings = lora(task_type="QUESTION_ANS", target_modules=["value"])
    live = adapted(auto.from_pretrained(tmp_path / "b"), tmp_path / "adapter", settings)
    convert(tmp_path / "adapter", out, dtype="float32")
    with torch.no_grad():
        ours, theirs = (m(torch.tensor([TOKENS])).start_logits for m in (load(out, auto), live))
    assert distance(ours, theirs) < BOUND


def test_trainable_tokens_alone(base, tmp_path, out):
    config = peft.TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=[17, 5])
    live = adapted(load(base), tmp_path / "tokens", config)
    convert(tmp_path / "tokens", out, dtype="float32")
    assert (
        distance(logits(load(out)), logits(live))
        < BOUND
        < distance(logits(load(base)), logits(live))
    )


def test_two_adapters_on_the_head_which_peft_saves_with_each(base, tmp_path, out):
    adapted(load(base), tmp_path / "b", lora(target_modules=["lm_head"]), seed=2)
    live = adapted(load(base), tmp_path / "a", lora(target_modules=["lm_head"]))
    live.load_adapter(tmp_path / "b", "b")
    live.base_model.set_adapter(["default", "b"])
    convert(base, out, lora=[tmp_path / "a", tmp_path / "b"], dtype="float32")
    assert distance(logits(load(out)), logits(live.eval())) < BOUND


def test_draft_layers_that_training_left_out_are_kept(tmp_path, out):
    deeper = tensors_in(save_tiny(tmp_path / "deeper", "phi", num_hidden_layers=3))
    draft = {name: tensor for name, tensor in deeper.items() if ".layers.2." in name}
    adapted(load(base := save_tiny(tmp_path / "base", "phi")), tmp_path / "adapter")
    edit_tensors(base / "model.safetensors", lambda tensors: tensors | draft)
    convert(tmp_path / "adapter", out)
    assert all(torch.equal(tensors_in(out)[name], tensor) for name, tensor in draft.items())
