from pathlib import Path

import pytest

from normalize_ckpt.commands.arguments import split_lora
from normalize_ckpt.converters.hub.ids import id_in_url, parse_id

SITE = "https://huggingface.co"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (f"{SITE}/org/name/", ("org/name", None, "")),
        (f"{SITE}/gpt2/tree/main", ("gpt2", None, "")),
        ("hf.co/org/name-1.5B?library=vllm", ("org/name-1.5B", None, "")),
        (f"{SITE}/org/name/tree/v2/step%20900/", ("org/name", "v2", "step 900")),
        (f"{SITE}/org/name/tree/refs%2Fpr%2F3", ("org/name", "refs/pr/3", "")),
        (f"{SITE}/org/name/blob/main/Q4/a.gguf", ("org/name", None, "Q4/a.gguf")),
        (f"{SITE}/org/name/resolve/0a1b/a.gguf?download=true", ("org/name", "0a1b", "a.gguf")),
    ],
)
def test_the_url_of_a_model_gives_its_id(url, expected):
    assert parse_id(id_in_url(url)) == expected


@pytest.mark.parametrize(
    "url",
    [f"{SITE}/datasets/org/name", f"{SITE}/org/name/discussions/3", f"{SITE}.example/org/name"],
)
def test_other_urls_give_none(url):
    assert id_in_url(url) is None


@pytest.mark.parametrize("page", ["", "/tree/main"])
def test_an_adapters_url_may_have_a_weight(page):
    assert split_lora(f"{SITE}/org/name{page}:0.5", Path()) == ("hf://org/name", 0.5)
