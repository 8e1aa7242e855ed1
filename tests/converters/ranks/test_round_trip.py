"""hf to rank files, to other rank files, to hf: the same bits, whatever the shapes and sizes."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from normalize_ckpt import InputError, convert
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.vllm.classes import classes_of
from normalize_ckpt.mappings.vllm.model_class import GPUS
from normalize_ckpt.model import Model
from tests.support.models import assert_same_tensors, codes, tensors_in

# Those whose every size is drawn below. The others go there and back as tiny models.
DRAWN = """
    Llama Mistral Granite Qwen2 Qwen3 Ministral3 Olmo2 Phi3 Gemma2 Gemma3 Glm Glm4 Mixtral MiniMaxM2
    Qwen2Moe Qwen3Moe Glm4Moe Glm4MoeLite DeepseekV2 DeepseekV3 GptOss"""
NAMES = [f"{name}ForCausalLM" for name in DRAWN.split()]
NAMES += [f"{n}ForConditionalGeneration" for n in ("Gemma3", "Qwen2_5_VL", "Llava", "Chameleon")]
NAMES += ["GPT2LMHeadModel", "ChatGLMModel", "GLM4VForCausalLM"]
RELEASES = ("0.20.0", "0.22.1", "0.24.0", "0.28.0", "0.31.0", "0.32.0", "0.34.0", "0.35.0")


def random_config(name, dice):
    unit, pick, coin = dice.choice((4, 6, 12)), dice.randint, lambda: dice.random() < 0.5
    heads, head, layers = unit * pick(1, 2), 2 * pick(1, 3), pick(1, 5)
    groups = dice.choice([n for n in range(1, heads + 1) if heads % n == 0])
    hidden, ffn, vocab, experts = heads * head, unit * pick(1, 9), pick(3, 200), pick(2, 13)
    text = {
        **dict.fromkeys(("hidden_size", "n_embd"), hidden),
        **dict.fromkeys(("intermediate_size", "n_inner", "ffn_hidden_size"), ffn),
        **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers"), layers),
        **dict.fromkeys(("num_attention_heads", "n_head"), heads),
        **dict.fromkeys(("num_key_value_heads", "multi_query_group_num"), groups),
        **dict.fromkeys(("head_dim", "kv_channels", "qk_nope_head_dim"), head),
        **dict.fromkeys(("vocab_size", "padded_vocab_size"), vocab),
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        **dict.fromkeys(("attention_bias", "add_qkv_bias"), coin()),
        **{key: pick(1, 9) for key in ("n_positions", "v_head_dim", "kv_lora_rank")},
        **{
            k: unit * pick(1, 40)
            for k in ("moe_intermediate_size", "shared_expert_intermediate_size")
        },
        **{key: coin() for key in ("mlp_bias", "norm_topk_prob", "multi_query_attention")},
        "tie_word_embeddings": coin() and "GLM" not in name,
        "qk_rope_head_dim": 2,
        "q_lora_rank": dice.choice((None, 5)),
        "first_k_dense_replace": pick(0, layers - 1),
    }
    seen = {
        **dict.fromkeys(("num_attention_heads", "num_heads"), unit),
        **dict.fromkeys(("num_hidden_layers", "depth"), pick(2, 3)),
        "hidden_size": unit * pick(1, 3),
        "intermediate_size": unit * pick(1, 5),
        "patch_size": 2,
        "image_size": 6,
        "num_positions": 10,
        "in_channels": 3,
    }
    if name.startswith(("Llava", "Gemma3ForCond")):
        text = {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    if "text_config" in text or "VL" in name or "4V" in name:
        text["vision_config"] = seen
    return text | {"architectures": [name], "dtype": dice.choice(("bfloat16", "float32"))}


def save_random(folder, name, dice):
    """Straight from the table, which is quicker than transformers and takes any shape."""
    config = random_config(name, dice)
    tied = config["tie_word_embeddings"]
    architecture = architecture_of(Model(Path(), config, {}))
    config["model_type"] = architecture.family.model_type
    for scheme in filter(None, classes_of(architecture).values()):
        architecture.model.text_config.update(scheme.assumes)
        config["tie_word_embeddings"] = {"must": True, "cannot": False}.get(scheme.ties, tied)
    architecture = architecture_of(architecture.model)
    torch.manual_seed(dice.getrandbits(32))
    dtype = getattr(torch, config["dtype"])
    tensors = {row.name: torch.randn(row.shape).to(dtype) for row in architecture.rows()}
    tensors |= {n: torch.randn(t.shape) for n, t in tensors.items() if "correction_bias" in n}
    if config["tie_word_embeddings"]:
        del tensors[architecture.head]
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def split_at_random(source, folder, dice):
    """Draws until the model can be split so. Returns the release."""
    for _ in range(200):
        release, ep = dice.choice(RELEASES), dice.random() < 0.4
        sizes = {"tp": dice.choice((1, 2, 2, 3, 4, 4, 6, 8)), "pp": dice.choice((1, 1, 2, 3))}
        options = {"engine_version": release, "gpu_arch": dice.choice(GPUS), "ep": ep, **sizes}
        try:
            convert(
                source, folder, layout="ranks", max_shard_size=dice.choice((9000, 10**9)), **options
            )
        except InputError as error:
            undividable = error.code in ("tp-indivisible", "pp-too-deep", "ep-without-experts")
            if not undividable and "cannot become rank files" not in error.message:
                raise
        else:
            return release
    raise AssertionError(f"nothing splits {source}")


@pytest.mark.parametrize("seeds", [(0, 1), pytest.param((2, 3), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.one_in(3)
def test_there_and_back_again(tmp_path, name, seeds):
    for seed in seeds:
        dice = random.Random(f"{name} {seed}")
        source, first, second, back = (tmp_path / f"{seed}{step}" for step in "abcd")
        tensors = save_random(source, name, dice)
        split_at_random(source, first, dice)
        release = split_at_random(first, second, dice)
        if seed % 2:  # then the tables must tell as much as the record
            (second / "rank-layout.json").unlink()
        report = convert(second, back, target="hf", source_engine=f"{release}:triton")
        absent = [n for f in report.findings if f.code == "weights-absent" for n in f.subjects]
        assert bool(absent) == name.startswith("Llava"), codes(report)
        kept = {name: tensor for name, tensor in tensors.items() if name not in absent}
        assert_same_tensors(tensors_in(back), kept)
