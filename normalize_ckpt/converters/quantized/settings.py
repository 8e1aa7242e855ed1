"""Where a checkpoint records how it was quantized, and which of those records are understood."""

import re
from collections.abc import Iterator
from typing import Any

from normalize_ckpt.converters.hf.side_files import object_in
from normalize_ckpt.mappings.packings import KEYS, in_config
from normalize_ckpt.model import Config, Model

# Files that older tools kept the settings in, and the method that each implies.
FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
COPY = "quantization_config.json"  # auto-round repeats the config's settings here
# Early files of two tools do not name the method.
IMPLIED_BY = {"quant_algo": "modelopt", **{f"load_in_{n}bit": "bitsandbytes" for n in (4, 8)}}

# Fields that a reader follows, that the tensors repeat, or that only say how the file was made or
# should be run. Any other might change what the weights mean, as a rotation does.
FIELDS = {
    "all": r"""quant_method bits group_size format version backend dequantize ignore ignored_layers
        name_or_path modules_to_(not_)?convert packed_modules_mapping
        kv_cache_\w+ activation_\w+""",
    "GPTQ": r"""checkpoint_format desc_act sym static_groups true_sequential damp_\w+ dynamic meta
        lm_head method pack_dtype pack_impl act_group_aware hyb_act mse v2(_alpha)? batch_size
        dataset tokenizer pad_token_id model_(name_or_path|file_base_name|seqlen) max_input_length
        (use|disable)_exllama exllama_config use_cuda_fp16 block_name_to_quantize
        cache_block_outputs module_name_preceding_first_block modules_in_block_to_quantize""",
    "AWQ": r"zero_point w_bit q_group_size do_fuse fuse_max_seq_len modules_to_fuse",
    "auto-round": r"""packing_format provider autoround_version data_type extra_config amp iters
        (minmax_)?lr nsamples seqlen enable_\w+_tuning enable_quanted_input low_gpu_mem_usage
        train_bs gradient_accumulate_steps scale_dtype quant_block_list to_quant_block_names
        regex_config supported_types act_(bits|data_type|group_size|sym|dynamic)""",
    "bitsandbytes": r"_?load_in_[48]bit bnb_[48]bit_\w+ llm_int8_\w+",
    "FP8": r"fmt scale_fmt weight_block_size expert_dtype (weight|act)_per_tensor",
    "compressed-tensors": r"""config_groups quantization_status global_compression_ratio
        run_compressed use_optimized_inference""",
    "ModelOpt": r"producer quant_algo quantized_layers exclude_modules quant_library",
}
KNOWN = re.compile("|".join(" ".join(FIELDS.values()).split()))


def read_settings(model: Model) -> Config:
    """Empty if there are none. Otherwise their `quant_method` is a string in lower case."""
    if not (settings := next(filter(None, _records(model)), None)):
        return {}
    if isinstance(inner := settings.get("quantization"), dict):  # ModelOpt's own form
        settings = {key: v for key, v in settings.items() if key != "quantization"} | inner
    return settings | {"quant_method": str(_method(settings)).lower()}


def _records(model: Model) -> Iterator[Config]:
    yield from in_config(model)
    for name, method in FILES.items():
        if name in model.files:
            yield {"quant_method": method} | object_in(model.files, name)


def _method(settings: Config) -> Any:
    implied = next((method for field, method in IMPLIED_BY.items() if settings.get(field)), None)
    return settings.get("quant_method") or implied or "not given"


def unknown_fields(settings: Config) -> list[str]:
    """A field that is null, false or empty switches nothing on."""
    sparsity = settings.get("sparsity_config")
    stores_its_zeros = isinstance(sparsity, dict) and sparsity.get("format") == "dense"
    unknown = (key for key, value in settings.items() if value and not KNOWN.fullmatch(key))
    return [key for key in unknown if not (key == "sparsity_config" and stores_its_zeros)]


def forget_settings(model: Model) -> None:
    for config in (model.config, model.text_config):
        for key in KEYS:
            config.pop(key, None)
    for name in (*FILES, COPY):
        model.files.pop(name, None)
