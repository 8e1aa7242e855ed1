"""What tokenizer.json says of token ids, without parsing the merges that make up most of it."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.formats.jsonfile import invalid, read_text

PARSED_WHOLE_BELOW = 1 << 20


class Tokens(NamedTuple):
    """`ordinary` is one more than the largest id that is not an added token's."""

    added: dict[str, int]
    ordinary: int


def read_tokens(file: Path | bytes) -> Tokens:
    path = file if isinstance(file, Path) else Path("tokenizer.json")
    text = read_text(file) if isinstance(file, Path) else file.decode()
    if len(text) >= PARSED_WHOLE_BELOW and text[-64:].rstrip().endswith("}"):
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            return _tokens(_value_of(text, "added_tokens"), _value_of(text, "vocab"))
    try:
        fields = json.loads(text)
        return _tokens(fields.get("added_tokens", []), fields.get("model", {}).get("vocab", []))
    except (ValueError, RecursionError) as error:
        raise invalid(path, str(error)) from error
    except (TypeError, KeyError, AttributeError) as error:
        raise invalid(path, "its added_tokens or its vocab is malformed") from error


def load_tokenizer(text: str) -> Any:
    """Since tokenizers 1.0, one must be compiled before it is validated or can encode."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(text)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _value_of(text: str, key: str) -> Any:
    if not (match := re.search(rf'"{key}"\s*:\s*(?=[\[{{])', text)):
        raise KeyError(key)
    return json.JSONDecoder().raw_decode(text, match.end())[0]


def _tokens(added: Any, vocabulary: Any) -> Tokens:
    ids = {str(token["content"]): range(token["id"]).stop for token in added}
    if isinstance(vocabulary, list):  # a Unigram model numbers its pieces by place
        return Tokens(ids, len(vocabulary))
    return Tokens(ids, 1 + max(set(vocabulary.values()) - set(ids.values()), default=-1))
