"""How a byte-pair tokenizer cuts text into words, by the name in `tokenizer.ggml.pre`."""

import re
from typing import NamedTuple

from normalize_ckpt.model import Config


class SplitRule(NamedTuple):
    """With `whole_words`, a word in the vocabulary is one token whatever the merges say.

    `nfc` is what the rule's publisher does. GGUF does not record it, and llama.cpp never does it.
    """

    steps: list[Config]
    whole_words: bool = False
    bos: bool = False
    nfc: bool = False


def byte_level(use_regex: bool) -> Config:
    """With `use_regex` it also splits as GPT-2 does."""
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return step | {"use_regex": use_regex}


def _split_by(*patterns: str) -> list[Config]:
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    return [*(split | {"pattern": {"Regex": pattern}} for pattern in patterns), byte_level(False)]


def _code_points(ranges: str) -> str:
    """For a character class. Written as numbers, since editors normalize some of these."""
    return re.sub(r"(\w+) ?", lambda match: chr(int(match[1], 16)), ranges)


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(digits: str, letters: str = r"\p{L}") -> list[Config]:
    word = f"{letters}+" if letters == r"\p{L}" else f"[{letters}]+"
    return _split_by(
        rf"{CONTRACTION}|{LEAD}{word}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"
    )


def _by_case(digits: str, ending: str = "", after_signs: str = "/", but: str = "") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    words = f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{SPACES}"


KIMI = r"[\p{Han}]+|" + _by_case(DIGITS, f"{CONTRACTION}?", "", r"&&[^\p{Han}]")
CASED_LETTERS = _code_points(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 "
    "388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA "
    "1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 "
    "1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB "
    "1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D "
    "212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 "
    "A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A "
    "FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF "
    "1E900-1E943"
)
ASIAN = f"[{_code_points('4E00-9FA5 800-4E00 AC00-D7FF')}]+"
DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{CASED_LETTERS}]+",
    rf"\s?[!-/:-~{_code_points('FF01-FF0F FF1A-FF5E 2018-201F 3000-3002')}]+",
    r"\s+$",
    ASIAN,
    r"\p{N}+",
)
DEEPSEEK_V3 = (
    DIGITS,
    f"[{_code_points('4E00-9FA5 3040-309F 30A0-30FF')}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACES,
)
FALCON = (
    r"[\p{P}$+<=>^~|`]+",
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "[0-9]{3}",
)
SPLIT_RULES = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2 mpt olmo exaone4 gigachat mellum trillion granite-docling": SplitRule(
            [byte_level(True)]
        ),
        "smollm refact starcoder command-r exaone codeshell minerva-7b": SplitRule(
            [{"type": "Digits", "individual_digits": True}, byte_level(True)]
        ),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": SplitRule(_by_letters(DIGITS), True, True),
        "dbrx smaug-bpe chatglm-bpe": SplitRule(_by_letters(DIGITS)),
        "glm4": SplitRule(_by_letters(DIGITS), True),
        "stablelm2 hunyuan megrez": SplitRule(_by_letters(DIGIT)),
        "qwen2 deepseek-r1-qwen": SplitRule(_by_letters(DIGIT), nfc=True),
        "qwen35": SplitRule(_by_letters(DIGIT, r"\p{L}\p{M}"), nfc=True),
        "gpt-4o llama4": SplitRule(_split_by(_by_case(DIGITS, f"{CONTRACTION}?")), True),
        "minimax-m2": SplitRule(_split_by(_by_case(DIGITS, f"{CONTRACTION}?"))),
        "tekken pixtral": SplitRule(_split_by(_by_case(DIGIT)), True, True),
        "kimi-k2": SplitRule(_split_by(KIMI), True),
        "deepseek-llm": SplitRule(_split_by(*DEEPSEEK_LLM)),
        "deepseek-coder": SplitRule(_split_by(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ASIAN, DIGIT)),
        "deepseek-v3 hunyuan-dense": SplitRule(_split_by(*DEEPSEEK_V3)),
        "falcon": SplitRule(_split_by(*FALCON)),
    }.items()
    for name in names.split()
}
