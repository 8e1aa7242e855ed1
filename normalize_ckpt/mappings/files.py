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
    r"|trainer_state\.json|zero_to_fp32\.py|latest"
    r"|iter_\d{7}$|latest_checkpointed_iteration\.txt|(latest_)?train_state\.pt"  # Megatron's
)
TRAINING = re.compile(_TRAINING)
NOT_THE_MODEL = re.compile(
    r"\.|adapter_model|new_embeddings|consolidated|model-(rank|pp)-|model_world_size"
    rf"|.*_states\.pt|openvino|events\.out\.|runs|logs|wandb|{_TRAINING}"
)
HIDDEN = re.compile(r"\..*|lost\+found|__pycache__", re.DOTALL)
LOGS = re.compile(
    r"(\w+[-_])?logs?|runs|wandb|swanlog|mlruns|mlflow\.db|tensorboard|events\.out\..*"
    r"|(.*\.(log([-.]\d+)?|out|err)|(.*[-_.])?(logs?|stdout|stderr)([-_.].*)?\.txt)(\.gz)?",
    re.IGNORECASE,
)
_SPLIT = r"train(ing)?|test|val(id(ation)?)?|eval"
DATA_FOLDERS = re.compile(
    r"(\w+[-_])?(data(sets?)?|predictions|completions|generations)|train|val(id(ation)?)?",
    re.IGNORECASE,
)
_RECORDS = r"(data|corpus|log|history)(set|split)?s?|pred(iction)?s|prediction|generations"
_OF_SPLIT = r"sets?|splits?|examples|samples|prompts|outputs|answers|texts|ids"
_ABOUT = r"config|args|info|results|metrics|stats|summary|card|licen[cs]e|readme|requirements"
# Tables and records by their type, and general formats by the words of their name.
DATA = re.compile(
    r"(.*\.(jsonl|ndjson|csv|tsv|parquet|arrow|feather|tfrecords?|xlsx)"
    rf"|((.*[-_.])?({_SPLIT})[-_]?(set|split)?s?[-_.\d]*|dev[-_.\d]*|.*prediction.*"
    rf"|(?!.*({_ABOUT}))(.*[-_.])?({_RECORDS}|({_SPLIT})[-_]({_OF_SPLIT}))([-_.\d].*)?)"
    r"\.(json|txt|npy|npz|pkl|pickle|hdf5|db|sqlite3?|zip|tar|tgz))(\.(gz|zst|xz|bz2|zip))?",
    re.IGNORECASE,
)
# Words in a name that tell a table which the model needs from its data. The first outrank the rest.
SPLITS = re.compile(rf"(?<![a-z])({_SPLIT}|dev|predictions?|preds)(?![a-z])", re.IGNORECASE)
LOOKUP_TABLES = re.compile(
    r"vocab|tokenizer|merges|label(?!l?ed)|lexicon|(?<![a-z])(tokens|class(es)?|categories|tags|dict"
    r"(ionary)?|map(ping)?s?|phonemes?|speakers?|languages?)(?![a-z])",
    re.IGNORECASE,
)
# The same model once more, for another framework or runtime.
COPIES = re.compile(
    r"(pytorch_model|model)(-\d+-of-\d+|\.fp\d+.*)?\.(bin|safetensors)|consolidated.*|openvino.*"
    r"|.*\.(index\.json|gguf|h5|msgpack|ot|onnx|onnx_data|tflite)|onnx|coreml|original|metal"
)
_BOOKKEEPING = r"SHA256SUMS|\.?normalize-ckpt(-state)?\.json|rank-layout\.json|(vllm|sglang)\.yaml"
BOOKKEEPING = re.compile(_BOOKKEEPING)
# What we write ourselves, and what would make a loader look for other weights.
REPLACED = re.compile(rf"config\.json|adapter_config\.json|params\.json|{_BOOKKEEPING}")
RESERVED = re.compile(  # even from --copy, and on a file system that ignores case
    rf"{REPLACED.pattern}|.*\.(safetensors|index\.json)|(pytorch_model|adapter_model|consolidated).*",
    re.IGNORECASE,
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
# Less usual vocabularies, and those that come with remote code.
TOKENIZER_EXTRAS = re.compile(
    r"[^/]*\.(model|tiktoken|spm|codes)|(tokenizer|(\w+_)?vocab)[^/]*\.(json|jsonl|txt)"
    r"|(normalizer|emoji)\.json|dict\.txt|tokenization_\w+\.py"
)
PROCESSOR = "processor_config.json"
PROCESSORS = {"preprocessor_config.json", PROCESSOR, "video_preprocessor_config.json"}
PROCESSOR_FILES = re.compile(r"(\w+_)?(pre)?processor_config\.json|audio_tokenizer_config\.json")
# The sections of PROCESSOR, and the files that each once had to itself.
NESTED_PROCESSORS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
MODULES = "modules.json"  # sentence-transformers' list of what follows the model
EMBEDDING_SETTINGS = re.compile(
    r"(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json"
)
# The JSON objects that loaders read.
LOADED_JSON = {GENERATION, PROCESSOR_TEMPLATE, *PROCESSORS} | {
    name for name in TOKENIZER if name.endswith(".json")
}
