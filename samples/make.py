"""Writes the samples: a random Llama, a LoRA for it, and the model as Q8_0 GGUF.

Run from the project's root: .venv-dev/bin/python -m samples.make
"""

from pathlib import Path

import gguf
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from tests.support.adapters import adapted
from tests.support.models import edit_json, load, read_json, tiny

HERE = Path(__file__).parent
SPECIAL = ["<|pad|>", "<|start|>", "<|end|>"]
TEXT = "the weights are merged, split and checksummed, and then the engine serves them"
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"


def save_tokenizer(folder):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT], 300, 1, show_progress=False, special_tokens=SPECIAL)
    trained.save(str(folder / "tokenizer.json"))
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    file = str(folder / "tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file=file, chat_template=TEMPLATE, **roles).save_pretrained(
        folder
    )
    return read_json(folder / "tokenizer.json")["model"]


def save_gguf(path, model, bpe):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens := sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_types([3 if token in SPECIAL else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.state_dict().items():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp interleaves each head's halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(names.get_name(key, (".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    model, folder = tiny(), HERE / "models" / "tiny-llama"
    model.save_pretrained(folder)
    save_gguf(HERE / "models" / "tiny-q8_0.gguf", model, save_tokenizer(folder))
    adapted(load(folder), HERE / "adapter")
    edit_json(HERE / "adapter" / "adapter_config.json", base_model_name_or_path="models/tiny-llama")
    (HERE / "adapter" / "README.md").unlink()
