"""What the files of a checkpoint's folder are, going by their names."""

import re

CONFIG, ADAPTER_CONFIG, INDEX = "config.json", "adapter_config.json", ".index.json"
USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")  # in the order that loaders prefer
PICKLES = (".bin", ".pt", ".pth")
WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|h5|msgpack|ot|onnx|onnx_data|tflite)"
    r"(\.index\.json)?"
)
_TRAINING = (
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|extra_state|optim_world"
    r"|recipe_state|dataloader|sampler|data\.pt|(tmp-)?checkpoint-\d|global_step).*"
    r"|trainer_state\.json|zero_to_fp32\.py|latest|events\.out\..*|runs|logs|wandb|__pycache__"
)
TRAINING = re.compile(_TRAINING)
NOT_THE_MODEL = re.compile(
    r"\.|adapter_model|new_embeddings|consolidated|model-(rank|pp)-|model_world_size"
    rf"|.*_states\.pt|openvino|{_TRAINING}"
)
# The same model once more, for another framework or runtime.
COPIES = re.compile(
    r"(pytorch_model|model)(-\d+-of-\d+|\.fp\d+.*)?\.(bin|safetensors)|consolidated.*|openvino.*"
    r"|.*\.(index\.json|gguf|h5|msgpack|ot|onnx|onnx_data|tflite)|onnx|coreml|original|metal"
)
# What we write ourselves, and what would make a loader look for other weights.
REPLACED = re.compile(
    r"config\.json|SHA256SUMS|normalize-ckpt\.json|adapter_config\.json|params\.json"
    r"|rank-layout\.json|(vllm|sglang)\.yaml"
)
# No loader opens these, so it does no harm if they never arrived.
MEDIA = re.compile(r".*\.(png|jpe?g|gif|webp|svg|pdf|mp[34]|wav|flac|mov|webm|md)", re.IGNORECASE)
UNFINISHED = re.compile(r".*\.(incomplete|part|partial|crdownload|aria2)|\.tmp\w{6}")

VOCABULARIES = {
    "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json",
    "sentencepiece.bpe.model", "spm.model",
}  # fmt: skip
SETTINGS, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
TOKENIZER = VOCABULARIES | {SETTINGS, "merges.txt", "special_tokens_map.json", "added_tokens.json"}
NAMED_TEMPLATES = "additional_chat_templates/"
PROCESSOR_TEMPLATE = "chat_template.json"  # which a processor prefers to any other
GENERATION = "generation_config.json"
PROCESSORS = {"preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"}
# The JSON objects that loaders read.
LOADED_JSON = {GENERATION, PROCESSOR_TEMPLATE, *PROCESSORS} | {
    name for name in TOKENIZER if name.endswith(".json")
}
