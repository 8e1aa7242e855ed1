"""The hint beside the serve command, held against vLLM's registries of parsers."""

import re
import shutil

import pytest

from normalize_ckpt import check, cli, convert
from normalize_ckpt.mappings.release import parse_version
from normalize_ckpt.mappings.vllm.parsers import OLDEST, REASONING, TOOLS, parser_for
from tests.support import ROOT, unavailable
from tests.support.judge import NEWEST, OLDER, SLOW
from tests.support.models import with_tokenizer

HERMES = "return a json object with function name and arguments within <tool_call></tool_call>"
XML = "<tool_call>\n<function=name>"
SWITCHED = "{% if enable_thinking is false %}<think></think>{% endif %}"
OPENED = "{{ '<|im_start|>assistant\\n<think>' }}"
FLAGS = "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes"


@pytest.mark.parametrize("version", [NEWEST, *(pytest.param(r, marks=SLOW) for r in OLDER)])
def test_the_release_registers_every_name(version):
    folder = ".venv-vllm/lib/*/site-packages" if version == NEWEST else f".tools/vllm-{version}"
    if not (source := next(ROOT.glob(f"{folder}/vllm"), None)):
        unavailable("vLLM is not installed; `make test` installs it on x86-64 Linux")
    assert parse_version(version) >= OLDEST
    for package, table in (("reasoning", REASONING), ("tool_parsers", TOOLS)):
        registry = (source / package / "__init__.py").read_text()
        assert {row.name for row in table} <= set(re.findall(r'^    "(.+)": \(', registry, re.M))


@pytest.mark.parametrize(
    ("model_type", "template", "reasoning", "tools"),
    [
        ("qwen3", HERMES + SWITCHED, "qwen3", "hermes"),
        ("qwen3_moe", HERMES + OPENED, "deepseek_r1", "hermes"),  # it always thinks
        ("qwen3_moe", HERMES + OPENED.replace("\\n", "\n"), "deepseek_r1", "hermes"),
        ("qwen3_moe", HERMES + "<think>", None, "hermes"),  # it only strips earlier reasoning
        ("qwen3_moe", XML, None, "qwen3_coder"),
        ("qwen3_5", XML + SWITCHED + OPENED, "qwen3", "qwen3_coder"),
        ("nemotron_h", XML + SWITCHED + OPENED, "nemotron_v3", "qwen3_coder"),
        ("glm4_moe", "<|assistant|><think>{function-name}\n<arg_key>", "glm45", "glm45"),
        ("glm4_moe", "<|assistant|><think>{function-name}<arg_key>", "glm45", "glm47"),
        ("olmo3", OPENED + "<function_calls>", "olmo3", None),  # it shows the model no tools
        ("gpt_oss", "", "openai_gptoss", "openai"),
        ("qwen3", "{{ messages }}", None, None),
        ("gpt2", HERMES + SWITCHED, None, None),
    ],
)
def test_the_template_chooses_among_a_familys_parsers(model_type, template, reasoning, tools):
    found = [parser_for(table, [model_type], template) for table in (REASONING, TOOLS)]
    assert found == [reasoning, tools]


def test_the_hint_stands_beside_the_command_and_not_in_it(family, tmp_path, out, capsys):
    source = with_tokenizer(shutil.copytree(family("qwen3"), tmp_path / "in"))
    assert check(source).chat_flags is None
    with (source / "chat_template.jinja").open("a") as template:
        template.write(HERMES + SWITCHED)
    report = convert(source, out)
    assert (report.chat_flags, check(out).chat_flags) == (FLAGS, FLAGS)
    assert "parser" not in report.command + (out / "vllm.yaml").read_text()
    for words in (["check", str(out)], [str(source), str(out)]):
        assert cli.execute(words) == 0
        assert FLAGS in "".join(capsys.readouterr())
    for other in ({"target": "sglang"}, {"target": "hf"}, {"engine_version": "0.19"}):
        assert convert(source, out, dry_run=True, force=True, **other).chat_flags is None
