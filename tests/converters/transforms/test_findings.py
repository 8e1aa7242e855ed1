"""The codes of the changes that a user asks for."""

from tests.support.findings import planned, refusal
from tests.support.models import edit_json


def test_a_grown_vocabulary(base, out):
    found = planned(base, out, pad_vocab=128)
    assert found["vocabulary-grown"] == {"model.embed_tokens.weight", "lm_head.weight"}


def test_text_only_of_an_unknown_vision_language_model(base, out):
    edit_json(base / "config.json", model_type="novel", vision_config={"depth": 2})
    assert refusal(base, out, text_only=True) == ("tower-inseparable", set())
