"""The parsers with which vLLM takes reasoning and tool calls out of a model's answers.

A model type does not settle the format: Qwen3 and Qwen3-Coder call tools differently, and a
fine-tune may have learnt another. So a row also names what the chat template must contain. A wrong
parser loses answers, so a template that fits no row gets none.
"""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

from collections.abc import Collection, Iterable
from typing import NamedTuple

OLDEST = (0, 20)  # every release since has all these names


class Parser(NamedTuple):
    """It is for these types of language model, if the template has all the `marks`."""

    name: str
    model_types: str
    marks: tuple[str, ...] = ()


QWEN3 = """qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_text qwen3_5_moe
    qwen3_5_moe_text"""
GLM, GEMMA4 = "glm4_moe glm4_moe_lite glm_moe_dsa", "gemma4 gemma4_text"
KIMI, MISTRAL = "kimi_k2 kimi_k25", "mistral ministral3 mistral3 mixtral"
LLAMA4 = "llama4 llama4_text"
JSON_IN_TAGS = "json object with function name and arguments within <tool_call>"
BARE_JSON = '{"name": function name, "parameters"'
OPENS_THINKING = r"assistant\n<think>"  # in the generation prompt

# The first row that fits applies. A row without marks is for a format that vLLM has built in.
REASONING = (
    # Without enable_thinking, this parser takes an answer for reasoning until it sees </think>.
    Parser("qwen3", QWEN3, ("<think>", "enable_thinking is false")),
    Parser("deepseek_r1", f"{QWEN3} qwen2", (OPENS_THINKING, "!enable_thinking")),
    Parser("deepseek_r1", "deepseek_v3 llama qwen2 qwen3", ("<｜Assistant｜><think>", "!thinking")),
    Parser("deepseek_v3", "deepseek_v3", ("<｜Assistant｜>", "not thinking is defined")),
    Parser("deepseek_v3", "deepseek_v32"),
    Parser("deepseek_v4", "deepseek_v4"),
    Parser("gemma4", GEMMA4, ("<|channel>",)),
    Parser("glm45", GLM, ("<think>", "<|assistant|>")),
    Parser("kimi_k2", KIMI, ("<think>", "<|im_assistant|>")),
    Parser("minimax_m2", "minimax_m2", ("<think>",)),
    Parser("nemotron_v3", "nemotron_h", (OPENS_THINKING, "enable_thinking")),
    Parser("olmo3", "olmo3", (OPENS_THINKING,)),
    Parser("openai_gptoss", "gpt_oss"),
)
TOOLS = (
    Parser("qwen3_coder", f"{QWEN3} nemotron_h", ("<tool_call>", "<function=")),
    Parser("hermes", f"{QWEN3} qwen2 qwen2_moe qwen2_5_vl llama", (JSON_IN_TAGS,)),
    Parser("deepseek_v3", "deepseek_v3", ("<｜tool▁sep｜>", "```json", " in tools")),
    Parser(
        "deepseek_v31", "deepseek_v3", ("<｜tool▁sep｜>", "not thinking is defined", " in tools")
    ),
    Parser("deepseek_v32", "deepseek_v32"),
    Parser("deepseek_v4", "deepseek_v4"),
    Parser("gemma4", GEMMA4, ("<|tool_call>",)),
    Parser("glm47", GLM, ("{function-name}<arg_key>",)),
    Parser("glm45", GLM, ("<arg_key>",)),
    Parser("granite4", "granite granitemoehybrid", (JSON_IN_TAGS,)),
    Parser("granite", "granite", ("<|tool_call|>",)),
    Parser("kimi_k2", KIMI, ("<|tool_calls_section_begin|>",)),
    Parser("llama3_json", "llama", (BARE_JSON,)),
    Parser("llama4_json", LLAMA4, (BARE_JSON,)),
    Parser("llama4_pythonic", LLAMA4, ("[func_name1(",)),
    Parser("minimax_m2", "minimax_m2", ("<minimax:tool_call>",)),
    Parser("mistral", MISTRAL, ("[TOOL_CALLS]",)),
    Parser("olmo3", "olmo3", ("<function_calls>", "tools is")),
    Parser("openai", "gpt_oss"),
)


def parser_for(table: Iterable[Parser], model_types: Collection[str], template: str) -> str | None:
    """A mark that starts with `!` must be absent."""
    template = template.replace("\n", r"\n").replace(r"\"", '"')  # Jinja has either spelling
    for name, own, marks in table:
        found = ((mark.lstrip("!") in template) != mark.startswith("!") for mark in marks)
        if not set(own.split()).isdisjoint(model_types) and all(found):
            return name
    return None
