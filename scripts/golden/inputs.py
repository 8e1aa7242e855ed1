"""Builds the inputs in the current folder, with 0.1.0's own tool and tests' helpers.

It is started by path with that release as PYTHONPATH. `cases` finds the inputs by their folders.
"""

import itertools
import json
import os
import shutil
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file
from tests.check import test_engines, test_faults, test_side_files
from tests.check.test_faults import EMBEDDING, HEAD, WEIGHTS, configured, respelled, without
from tests.formats.test_trainers_consolidated import PARAMS, as_the_vendor_has_it

from normalize_ckpt import convert
from tests.support import FIXTURES, ROOT, families, gguf_files, models, packed, quantized, vlms
from tests.support.adapters import adapted, lora
from tests.support.models import edit_json, edit_tensors, with_tokenizer
from tests.support.samples import flip_a_bit

SETTINGS, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
GGUF = "samples/models/tiny-q8_0.gguf"
RANK_1 = "model-rank-1-part-0.safetensors"
LONG_AGO = 1e9
PARTS = "{{ messages[0].content | selectattr('text') | map(attribute='text') | join }}"


def copy(source, name, *changes):
    folder = Path(name)
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    for inner in (folder, *filter(Path.is_dir, folder.rglob("*"))):
        inner.chmod(0o755)
    for change in changes:
        change(folder)
    return folder


def slug(name):
    return "-".join("".join(c if c.isalnum() else " " for c in name.lower()).split())


def written(name, text, encoding="utf-8"):
    return lambda folder: (folder / name).write_text(text, encoding=encoding)


def recoded(name, encoding):
    return lambda f: (f / name).write_text((f / name).read_text(), encoding=encoding)


def edited(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def removed(*patterns):
    return lambda folder: [f.unlink() for pattern in patterns for f in folder.glob(pattern)]


def joined_by(source, pattern="*"):
    return lambda folder: [shutil.copy(file, folder) for file in Path(source).glob(pattern)]


def tensors(change, name=WEIGHTS):
    return lambda folder: edit_tensors(folder / name, change)


def save_models():
    for kind in models.KINDS:
        with_tokenizer(models.save_tiny(Path("saved", kind), kind))
    for kind in vlms.VLMS:
        model = vlms.tiny_vlm(kind).bfloat16()
        vlms.save_vlm(model, Path("vlm", kind))
        vlms.save_vlm(model, Path("vlm", f"{kind}-nested"), save_original_format=False)
    for kind in ("mixtral", "qwen3-moe"):
        models.tiny(kind).save_pretrained(f"saved/{kind}-fused", save_original_format=False)
    for kind in families.KINDS:
        if kind not in families.STORED:
            families.save(Path("family", kind), kind)
        elif FIXTURES.is_dir():
            copy(FIXTURES / "hf" / families.STORED[kind], f"family/{kind}")
    for folder in Path("family").iterdir():
        with_tokenizer(folder)
    models.tiny().save_pretrained("saved/sharded", max_shard_size="150kB")
    for kind in ("llama", "gemma2"):
        with_tokenizer(models.save_tiny(Path("saved", f"{kind}-half"), kind, dtype=torch.float16))
    with_tokenizer(models.save_tiny(Path("saved/gemma3-float"), "gemma3", dtype=torch.float32))


def save_faults():
    for name, (kind, damage, *_) in (test_faults.FAULTS | test_faults.BEYOND_REPAIR).items():
        copy(f"saved/{kind}", f"fault/{slug(name)}", damage)
    tied, yarn = configured(tie_word_embeddings=True), test_side_files.YARN
    rope = {"rope_type": "default", "rope_theta": 1e6}
    faults = {
        "tied-equal": ("llama-tied", test_faults.surplus_head),
        "tied-different": ("llama", tied),
        "untied-equal": ("llama", test_faults.surplus_head),
        "untied-headless": ("llama-tied", configured(tie_word_embeddings=False)),
        "tie-unsaid": ("llama", test_faults.surplus_head, configured(tie_word_embeddings=...)),
        "tied-different-no-table": ("phi", tied),
        "no-embedding": ("llama", without(EMBEDDING)),
        "no-norm": ("llama", without("model.norm")),
        "no-layer": ("llama", without("model.layers.1.")),
        "no-bias": ("qwen2", without("model.layers.0.self_attn.q_proj.bias")),
        "unused-and-absent": ("llama", respelled("down_proj", "down_projs")),
        "unknown-prefix": ("llama", test_faults.prefixed("policy.")),
        "no-weights": ("llama", removed(WEIGHTS)),
        "no-config": ("llama", removed("config.json")),
        "no-tokenizer": ("llama", removed("tokenizer*", TEMPLATE)),
        "no-template": ("llama", removed(TEMPLATE)),
        "no-shard": ("sharded", removed("model-00002*")),
        "being-written": ("llama", lambda f: (f / WEIGHTS).rename(f / ".tmpAb3xYz")),
        "bad-json": ("llama", written("generation_config.json", "{")),
        "cp1252": ("llama", written("config.json", '{"name": "Zoë"}', "cp1252")),
        "not-safetensors": ("llama", written(WEIGHTS, "<html>" * 9)),
        "fewer-layers": ("llama", configured(num_hidden_layers=1)),
        "wrong-shape": ("llama", configured(intermediate_size=64)),
        "bad-field": ("qwen2", configured(hidden_act="swiglu", pad_token_id=300)),
        "no-architecture": ("llama", configured(architectures=...)),
        "new-architecture": ("llama", configured(architectures=["NovelForCausalLM"])),
        "wrong-dtype": ("llama", configured(dtype="float32")),
        "overflow": ("llama", configured(dtype="float16"), tensors(overflow)),
        "nan": ("llama", tensors(lambda ts: ts[HEAD][299, 127:].fill_(torch.nan))),
        "remote-code-absent": ("llama", configured(auto_map={"AutoModel": "modeling.Model"})),
        "remote-code": (
            "llama",
            configured(auto_map={"AutoConfig": "own.Config"}),
            written("own.py", "raise SystemExit"),
        ),
        "leftovers": ("llama", written("optimizer.pt", "x"), written("sparse_linear.pt", "x")),
        "stop-token": (
            "llama",
            edited(SETTINGS, eos_token="<|pad|>"),
            configured(eos_token_id=0),
            removed("generation_config.json"),
        ),
        "more-tokens": (
            "llama",
            edited("tokenizer.json", added_tokens=[{"id": 300, "content": "<image>"}]),
        ),
        "rope-twice": ("qwen3", configured(rope_parameters=rope, rope_scaling=yarn)),
        "rope-contradicts": (
            "qwen3",
            configured(rope_parameters=rope | yarn | {"factor": 2.0}, rope_scaling=yarn),
        ),
        "peft-names": ("llama", respelled("proj.weight", "proj.base_layer.weight")),
        "consolidated": ("llama", consolidate, removed(WEIGHTS, "config.json")),
        "consolidated-same": ("llama", consolidate),
        "consolidated-older": ("llama", consolidate, tensors(lambda ts: ts[HEAD].neg_())),
        "consolidated-broken": ("llama", consolidate, written("params.json", "{")),
    }
    for name, (kind, *changes) in faults.items():
        copy(f"saved/{kind}", f"fault/{name}", *changes)
    copy("trainers/zero2", "trainers/no-step", written("latest", "global_step9"))
    for step in (900, 1000):
        copy("saved/llama", f"fault/run/checkpoint-{step}")
    Path("fault/empty").mkdir()


def consolidate(folder):
    save_file(as_the_vendor_has_it(folder), folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(PARAMS["llama"] | {"rope_theta": 1e4}))


def overflow(found):
    found[HEAD][0, :1].fill_(-65536)


def save_encodings():
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        for name in (TEMPLATE, SETTINGS, "tokenizer.json"):
            copy("family/llava", f"encoded/{slug(name)}-{encoding}", recoded(name, encoding))
        in_json = json.dumps({"chat_template": PARTS})
        for name, text in ((TEMPLATE, PARTS), ("chat_template.json", in_json)):
            changes = removed(TEMPLATE), edited(SETTINGS, chat_template=...)
            folder = f"encoded/parts-{slug(name)}-{encoding}"
            copy("family/llava", folder, *changes, written(name, text, encoding))
    copy("family/llava", "encoded/cp1252", written(TEMPLATE, "Zoë", "cp1252"))


def save_adapters():
    settings = {
        "plain": {},
        "uneven": {"rank_pattern": {"q_proj": 9}, "alpha_pattern": {"up_proj": 1}},
        "rslora": {"use_rslora": True},
        "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
        "dora": {"use_dora": True},
        "saved-head": {"modules_to_save": ["lm_head"]},
        "replicated": {"layer_replication": [[0, 2], [1, 2]]},
        "tokens": {"trainable_token_indices": [5]},
        "pissa": {"init_lora_weights": "pissa"},
    }
    made = {name: ("llama", lora(**fields)) for name, fields in settings.items()} | {
        "bias": ("llama-biased", lora(lora_bias=True)),
        "tied": ("llama-tied", lora()),
        "tied-head": ("llama-tied", lora(target_modules=["lm_head"])),
        "tied-embedding": ("llama-tied", lora(target_modules=["embed_tokens"])),
        "tied-saved": ("llama-tied", lora(modules_to_save=["embed_tokens", "lm_head"])),
        "conv1d": ("gpt2", lora(target_modules=["c_attn"], fan_in_fan_out=True)),
        "experts": ("qwen3-moe", lora(target_modules=[], target_parameters=["experts.down_proj"])),
        "prompt": ("llama", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
    }
    for name, (kind, config) in made.items():
        adapted(models.load(f"saved/{kind}"), f"adapter/{name}", config)
    copy("saved/llama", "fault/peft-state", joined_by("adapter/plain", "*.json"))
    live = adapted(models.load("saved/llama"), "other/live")
    save_file(live.state_dict(), f"fault/peft-state/{WEIGHTS}")
    adapted(models.load("family/llava", transformers.AutoModelForImageTextToText), "other/tower")
    adapted(
        models.load("saved/qwen2-moe"),
        "adapter/router",
        lora(target_modules=["shared_expert_gate"]),
    )
    ia3 = peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])
    adapted(models.load("saved/llama"), "other/ia3", ia3)

    def renamed(old, new):
        return tensors(
            lambda ts: {n.replace(old, new): t for n, t in ts.items()}, "adapter_model.safetensors"
        )

    for name, change in {
        "nested": renamed("model.layers", "model.language_model.layers"),
        "named": renamed(".weight", ".default.weight"),
        "astray": renamed("layers.1", "layers.7"),
        "bias-field": edited("adapter_config.json", bias="all"),
        "no-base": edited("adapter_config.json", base_model_name_or_path="gone"),
        "on-ranks": edited("adapter_config.json", base_model_name_or_path="ranks/vllm"),
        "on-hub": edited("adapter_config.json", base_model_name_or_path="org/llama"),
        "no-weights": removed("*.safetensors"),
        "unnamed-base": edited("adapter_config.json", base_model_name_or_path=None),
    }.items():
        copy("adapter/plain", f"adapter/{name}", change)


def save_quantized():
    for kind in ("llama", "qwen3-moe"):
        packed.save_plain(Path("other", f"wide-{kind}"), kind, num_hidden_layers=1)
    for form in packed.FORMS:
        packed.quantize(copy("other/wide-llama", f"quantized/{form}"), form)
    for form in ("gptq", "awq", "fp8-block", "w4a16"):
        packed.quantize(copy("other/wide-qwen3-moe", f"quantized/moe-{form}"), form)
    ordered = (lambda w: quantized.gptq(w, shuffled=True), test_engines.GPTQ | {"desc_act": True})
    for name, form in (test_engines.UNSERVED | {"act order": ordered}).items():
        quantized.save_quantized(folder := Path("quantized", slug(name)), *form)
        with_tokenizer(folder)
    for name, (source, settings) in {
        "unknown": ("gptq", {"quant_method": "aqlm"}),
        "undeclared": ("gptq", ...),
        "undecodable": ("awq", packed.AWQ | {"version": "gemv"}),
        "unlike-bits": ("gptq", test_engines.GPTQ | {"bits": 8}),
        "exempted": ("awq", packed.AWQ | {"modules_to_not_convert": ["down_proj"]}),
        "order-denied": ("act-order", test_engines.GPTQ),
        "order-claimed": ("gptq", packed.FORMS["gptq"][1] | {"desc_act": True}),
    }.items():
        copy(f"quantized/{source}", f"quantized/{name}", configured(quantization_config=settings))
    copy("quantized/awq", "quantized/no-scales", without("model.layers.0.mlp.up_proj.scales"))
    adapted(models.load("other/wide-llama"), "other/wide-adapter")
    copy("other/wide-llama", "quantized/declared-only", joined_by("quantized/gptq", "config.json"))
    for name, bits in (("bnb-4", "load_in_4bit"), ("bnb-8", "load_in_8bit")):
        config = transformers.BitsAndBytesConfig(**{bits: True})
        transformers.AutoModelForCausalLM.from_pretrained(
            "saved/llama", quantization_config=config, device_map="cpu"
        ).save_pretrained(f"quantized/{name}")


def save_gguf():
    for case in ("qwen3moe", "qwen3moe-scaled", "gemma2", "deepseek-v2", "deepseek-v2-fused"):
        Path("other", case).mkdir()
        gguf_files.save_case(Path("other", case), case)[1].rename(f"gguf/{case}.gguf")
    quantized.save_gguf(Path("gguf/q4_k_m.gguf"))
    for name, (keys, found) in {
        "unknown": ({"general.architecture": "novel"}, {}),
        "projector": ({"general.architecture": "clip"}, {}),
        "no-tensor": ({}, {"blk.0.attn_q.weight": None}),
        "no-key": ({"llama.block_count": None}, {}),
        "new-key": ({"llama.novel": 1}, {}),
        "tower": ({}, {"v.blk.0.norm.weight": torch.ones(4).numpy()}),
        "new-split": ({"tokenizer.ggml.pre": "novel"}, {}),
    }.items():
        quantized.rewrite_gguf(GGUF, f"gguf/{name}.gguf", keys, found)
    Path("gguf/truncated.gguf").write_bytes(Path(GGUF).read_bytes()[:-999])


def save_ranks():
    for name, (source, options) in {
        "vllm": ("saved/llama", {"tp": 2}),
        "sglang": ("saved/llama", {"tp": 2, "target": "sglang"}),
        "old": ("saved/llama", {"tp": 2, "engine_version": "0.22"}),
        "pp": ("family/qwen3-tied", {"tp": 2, "pp": 2}),
        "ep": ("family/qwen3-moe", {"tp": 2, "ep": True}),
        "mla": ("family/deepseek-v3", {"tp": 2}),
        "vision": ("family/llava", {"tp": 2}),
        "padded": ("family/qwen2", {"tp": 3, "pad_for_tp": True}),
        "gptq": ("quantized/gptq", {"tp": 2}),
        "fp8": ("quantized/moe-fp8-block", {"tp": 2}),
    }.items():
        newest = {} if "target" in options else {"engine_version": "0.35", "gpu_arch": "sm90"}
        convert(source, f"ranks/{name}", layout="ranks", **newest | options)
    ours = removed("normalize-ckpt.json", "SHA256SUMS", ".normalize*", "*.yaml", "rank-layout.json")

    def as_engines_save(folder):
        for file in folder.glob("*.safetensors"):
            save_file(models.load_file(file), draft := file.with_suffix(".draft"))
            draft.replace(file)

    for name, changes in {
        "bare": (ours, as_engines_save),
        "unrecorded": (ours,),
        "saved-anew": (as_engines_save,),
        "bad-record": (written("rank-layout.json", "{}"),),
        "no-rank": (removed(RANK_1),),
        "flipped": (lambda folder: flip_a_bit(folder / RANK_1),),
        "other-config": (configured(intermediate_size=64),),
        "two-jobs": (joined_by("ranks/sglang", RANK_1),),
    }.items():
        copy("ranks/vllm", f"ranks/{name}", *changes)


def save_mixed():
    """Folders that hold two formats, which each command must tell apart in its own way."""
    parts = {
        "model": joined_by("saved/llama"),
        "ranks": joined_by("ranks/vllm", "[!.]*"),
        "gguf": joined_by("samples/models", "*.gguf"),
        "adapter": joined_by("adapter/plain"),
        "zero": lambda folder: shutil.copytree("trainers/zero2", folder, dirs_exist_ok=True),
    }
    for a, b in itertools.combinations(parts, 2):
        copy("fault/empty", f"mixed/{a}-{b}", parts[b], parts[a])
    copy("fault/empty", "mixed/gguf", parts["gguf"])
    copy("fault/empty", "mixed/gguf-gguf", parts["gguf"], joined_by("gguf", "q4_k_m.gguf"))
    copy("adapter/plain", "mixed/adapter-inside/adapter")
    parts["model"](Path("mixed/adapter-inside"))
    for name in ("vllm serve x", "vllm serve it's"):
        copy("saved/llama", name)


def save_jobs():
    job = '[[job]]\nsrc = "{}"\ndst = "../out/{}"\n{}\n'.format
    for name, text in {
        "good": "[defaults]\ntp = 2\n"
        + job("../samples/models/*", "{name}", "")
        + job("../saved/llama", "tuned", 'lora = ["../adapter/plain:0.5"]\ndtype = "float16"')
        + job("org/llama", "hub", 'target = "sglang"'),
        "one-fails": job("../saved/llama", "a", "tp = 3") + job("../fault/tied-different", "b", ""),
        "same-destination": job("../saved/llama", "a", "") * 2,
        "unknown-key": job("../saved/llama", "a", "tps = 2"),
        "wrong-type": job("../saved/llama", "a", 'tp = "two"'),
        "no-match": job("../saved/none*", "{name}", ""),
        "not-toml": "[[job",
        "empty": "",
    }.items():
        Path("jobs", f"{name}.toml").write_text(text)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for group in ("family", "gguf", "jobs", "other"):
        Path(group).mkdir()
    copy(ROOT / "samples", "samples")
    copy(ROOT / "tests" / "fixtures" / "trainers", "trainers", removed("*.safetensors", "*.py"))
    if FIXTURES.is_dir():
        copy(FIXTURES / "gguf", "llamacpp")
    save_models()
    save_faults()
    save_encodings()
    save_adapters()
    save_quantized()
    save_gguf()
    save_ranks()
    save_mixed()
    save_jobs()
    for path in Path().rglob("*"):  # the remedy for a damaged file gives its age, if it is recent
        os.utime(path, (LONG_AGO, LONG_AGO))
