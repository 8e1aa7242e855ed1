"""The content of Hugging Face tokenizer files, from GGUF metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.gguf_config import USE_BASE
from normalize_ckpt.model import Config

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "\u2581"  # how SentencePiece writes one
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def _byte_level(use_regex: bool) -> Config:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _by_pattern(pattern: str) -> list[Config]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split | {"invert": False}, _byte_level(False)]


def _llama3_pattern(digits: str) -> list[Config]:
    return _by_pattern(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}" + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )  # fmt: skip


class SplitRule(NamedTuple):
    """With `whole_words`, a word in the vocabulary is one token whatever the merges say."""

    steps: list[Config]
    whole_words: bool = False
    bos: bool = False


UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLIT_RULES = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2 mpt olmo": SplitRule([_byte_level(True)]),
        "smollm refact starcoder command-r": SplitRule(
            [{"type": "Digits", "individual_digits": True}, _byte_level(True)]
        ),
        "llama-bpe llama3 llama-v3": SplitRule(_llama3_pattern("{1,3}"), True, True),
        "dbrx smaug-bpe": SplitRule(_llama3_pattern("{1,3}")),
        "qwen2 deepseek-r1-qwen stablelm2": SplitRule(_llama3_pattern("")),
        "tekken": SplitRule(_by_pattern(TEKKEN), True, True),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self._path, prefix = path, "tokenizer.ggml."
        self._keys = {
            k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)
        }
        tokens = self._list("tokens", str)
        kinds = self._list("token_type", int, [NORMAL] * len(tokens))
        size = len(tokens)
        while size and kinds[size - 1] == UNUSED and tokens[size - 1].startswith("[PAD"):
            size -= 1  # the converter made these up to fill the embedding
        self.tokens, self._kinds = tokens[:size], kinds[:size]
        self._model = self._keys.get("model")
        if self._model == "llama":  # the converter gave added tokens real spaces
            pairs = zip(self.tokens, self._kinds, strict=True)
            self.tokens = [t.replace(" ", SPACE) if k == USER_DEFINED else t for t, k in pairs]
        self._ids = {token: i for i, token in enumerate(self.tokens)}
        if len(self._ids) < size:
            twice = next(token for i, token in enumerate(self.tokens) if self._ids[token] != i)
            raise InputError(f"{path}: the tokenizer has {twice!r} twice", USE_BASE)

    def _list(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        value = self._keys.get(key, default)
        if not isinstance(value, list) or not value or type(value[0]) is not kind:
            raise InputError(f"{self._path} has no usable tokenizer.ggml.{key}", USE_BASE)
        if default and len(value) < len(default):
            raise InputError(f"{self._path}: tokenizer.ggml.{key} is too short", USE_BASE)
        return value

    def id_of(self, role: str) -> int | None:
        defaults = {"unknown": 0, "bos": 1, "eos": 2} if self._model == "llama" else {}
        number = self._keys.get(f"{role}_token_id", defaults.get(role))
        return number if isinstance(number, int) and 0 <= number < len(self.tokens) else None

    def token_ids(self) -> Config:
        """For config.json."""
        ids = {f"{name}_token_id": self.id_of(ROLES[name]) for name in ("bos", "eos", "pad")}
        return {key: number for key, number in ids.items() if number is not None}

    def stop_ids(self) -> list[int]:
        ids = dict.fromkeys(map(self.id_of, ("eos", "eot", "eom")))
        return [number for number in ids if number is not None]

    def settings(self) -> Config:
        """tokenizer_config.json, under the one class that obeys tokenizer.json in every version."""
        ids = {f"{name}_token": self.id_of(role) for name, role in ROLES.items()}
        named = {key: self.tokens[number] for key, number in ids.items() if number is not None}
        general = {"tokenizer_class": "PreTrainedTokenizerFast"}
        inputs = {"model_input_names": ["input_ids", "attention_mask"]}
        return general | inputs | named | {"clean_up_tokenization_spaces": False}

    def tokenizer(self) -> Config:
        """tokenizer.json."""
        builders = {"llama": self._sentencepiece, "gpt2": self._byte_pairs}
        if not isinstance(self._model, str) or self._model not in builders:
            message = f"{self._path}: the tokenizer model {self._model} is not supported"
            raise InputError(message, USE_BASE)
        content, bos = builders[self._model]()
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": i, "content": self.tokens[i], "special": kind != USER_DEFINED} | flags
            for i, kind in enumerate(self._kinds)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
        return {
            "version": "1.0",
            "added_tokens": added,
            "post_processor": self._ends(bos),
        } | content

    def _sentencepiece(self) -> tuple[Config, bool]:
        """A piece is merged from any two halves that are pieces, the best score first."""
        ids, kinds = self._ids, self._kinds
        scores = self._list("scores", float, [0.0] * len(self.tokens))
        normal = (i for i, kind in enumerate(kinds) if kind == NORMAL)
        pieces = (self.tokens[i] for i in sorted(normal, key=lambda i: -scores[i]))
        merges = [
            (left, right)
            for piece in pieces
            for cut in range(1, len(piece))
            if (left := piece[:cut]) in ids and (right := piece[cut:]) in ids
        ]
        prefix, unknown = self._keys.get("add_space_prefix", True), self.id_of("unknown")
        spaces = {"type": "Metaspace", "replacement": SPACE, "split": False}
        decoders: list[Config] = [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": int(bool(prefix)), "stop": 0},
        ]
        model = {"type": "BPE", "fuse_unk": True, "byte_fallback": True}
        fallback = {"unk_token": None if unknown is None else self.tokens[unknown]}
        return {
            "pre_tokenizer": spaces | {"prepend_scheme": "first" if prefix else "never"},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": model | fallback | {"vocab": ids, "merges": merges},
        }, True

    def _byte_pairs(self) -> tuple[Config, bool]:
        if not (rule := SPLIT_RULES.get(name := str(self._keys.get("pre", "default")))):
            message = (
                f"{self._path}: the split rule that tokenizer.ggml.pre calls {name} is unknown"
            )
            raise InputError(message, USE_BASE)
        model = {"type": "BPE", "ignore_merges": rule.whole_words}
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": rule.steps},
            "decoder": _byte_level(True),
            "model": model | {"vocab": self._ids, "merges": self._list("merges", str)},
        }, rule.bos

    def _ends(self, bos_by_default: bool) -> Config:
        """The post-processor that adds BOS and EOS."""
        wanted = {"bos": bos_by_default, "eos": False}
        wanted = {role: self._keys.get(f"add_{role}_token", add) for role, add in wanted.items()}
        ids = {role: n for role in wanted if wanted[role] and (n := self.id_of(role)) is not None}
        names = {role: self.tokens[number] for role, number in ids.items()}

        def template(text: str) -> list[Config]:
            before, after = (
                [{"SpecialToken": {"id": names[role], "type_id": 0}}] if role in names else []
                for role in wanted
            )
            return [*before, {"Sequence": {"id": text, "type_id": 0}}, *after]

        return {
            "type": "TemplateProcessing",
            "single": template("A"),
            "pair": template("A") + template("B"),
            "special_tokens": {
                name: {"id": name, "ids": [ids[role]], "tokens": [name]}
                for role, name in names.items()
            },
        }


def chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """By name."""
    prefix = "tokenizer.chat_template"
    return {
        key.removeprefix(prefix).removeprefix(".") or "default": text
        for key, text in metadata.items()
        if (key == prefix or key.startswith(f"{prefix}.")) and isinstance(text, str)
    }
