"""Wrong and absurd arguments. The signatures and the flags say what is tried, so new ones are."""

import inspect
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import chdir, suppress
from pathlib import Path
from typing import get_args, get_origin

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import normalize_ckpt
from normalize_ckpt import NormalizeError, UsageError, batch, cli, convert
from tests.support.samples import ADAPTER, MODEL, weights
from tests.support.surface import run

PUBLIC = (getattr(normalize_ckpt, name) for name in normalize_ckpt.__all__)
FUNCTIONS = list(filter(inspect.isfunction, PUBLIC))
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
# With a valid value, these would start a cluster, another program or torch.
ELSEWHERE = {"ray", "engine_python", "logits"}
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 7, 64, 10**9, 10**19, 10**400])
TEXTS = NUMBERS.map(str) | st.sampled_from([
    "", " ", "nan", "-inf", "1e999", "0.5", "٣", "²", "=", "a=b", "a=[", ":", "a:", "*", "[", "\0",
    "\udcff", "\ud800", "x" * 5000, "9" * 5000, "0." + "9" * 5000, "hf", "ranks", "sglang", "fp16",
    "0.35.0", "0.1", "h100", "2GB", "cuda:" + "9" * 30, str(ADAPTER), f"{ADAPTER}:1e999",
])  # fmt: skip
WORDS = TEXTS.filter(lambda text: text not in ("\0", "\ud800"))  # which no command line can hold


class BytesPath:
    def __fspath__(self):
        return b"in"


@pytest.fixture(scope="module", autouse=True)
def scratch(tmp_path_factory):
    """The working folder, with a jobs file. A made-up name is not looked up on the Hub."""
    folder = tmp_path_factory.mktemp("arguments")
    (folder / "jobs").write_text(f"[[job]]\nsrc = '{MODEL}'\ndst = 'out'")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield


def required(function):
    names = [
        p.name for p in inspect.signature(function).parameters.values() if p.default is p.empty
    ]
    return {name: {"dst": "out", "jobs": "jobs"}.get(name, str(MODEL)) for name in names}


def wrong_values(parameter):
    yield from (object(), b"in", BytesPath(), [object()], [None], {1: 2}, [("a", "b", "c")], 1j)
    accepted = str(parameter.annotation)
    for name, values in {"str": ["false", ""], "float": [2.5], "int|float": [7]}.items():
        yield from values if not any(word in accepted for word in name.split("|")) else ()
    yield from (True, False) if "bool" not in accepted else ()
    yield from [None] if not re.search("None|bool|Sequence", accepted) else ()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_wrong_type_is_a_usage_error_that_names_the_argument(function):
    for name, parameter in inspect.signature(function).parameters.items():
        for value in wrong_values(parameter):
            with pytest.raises(UsageError, match=f"^(--)?{name.replace('_', '-')} cannot be"):
                function(**required(function) | {name: value})


def values_of(kind):
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin is Sequence:
        return st.lists(values_of(parts[0]), max_size=2)
    if origin is Mapping:
        return st.dictionaries(*map(values_of, parts), max_size=2)
    if origin is tuple:
        return st.tuples(*map(values_of, parts))
    if origin is type(int | str):
        return st.one_of(*map(values_of, parts))
    plain = {bool: st.booleans(), int: NUMBERS, float: NUMBERS | st.floats(), str: TEXTS}
    return plain.get(origin, TEXTS.map(Path) if "Path" in str(origin) else st.none())


@pytest.mark.parametrize("function", FUNCTIONS)
@SEEDED
@given(data=st.data())
@pytest.mark.one_in(2)
def test_any_keywords_give_a_result_or_our_own_error(function, data):
    parameters = inspect.signature(function).parameters
    names = data.draw(st.sets(st.sampled_from(sorted(parameters.keys() - ELSEWHERE)), max_size=3))
    drawn = {name: data.draw(values_of(parameters[name].annotation)) for name in sorted(names)}
    dry = {"dry_run": True} if "dry_run" in parameters else {}
    with suppress(NormalizeError):
        json.dumps(function(**required(function) | drawn | dry).to_dict(), allow_nan=False)


@pytest.mark.parametrize("function", FUNCTIONS)
@SEEDED
@given(data=st.data())
@pytest.mark.one_in(2)
def test_any_flags_give_an_exit_code_and_one_json_object(function, data):
    command = cli.commands.commands[function.__name__.replace("evaluate", "eval")]
    flags = [p for p in command.params if isinstance(p, click.Option) and p.name not in ELSEWHERE]
    words = [command.name, *required(function).values(), "--json"]
    words += ["--dry-run"] * any(flag.name == "dry_run" for flag in flags)
    for flag in data.draw(st.lists(st.sampled_from(flags), max_size=3)):
        words += [flag.opts[0]] if flag.is_flag else [flag.opts[0], data.draw(WORDS)]
    code, printed = run(*words)
    assert code in range(6)
    assert json.loads(printed)["ok"] == (code == 0)


@pytest.mark.parametrize("name", cli.commands.commands)
def test_an_absurd_number_is_refused_before_the_source_is_read(name):
    command = cli.commands.commands[name]
    paths = ["/no/such/path" for each in command.params if isinstance(each, click.Argument)]
    for flag in (each for each in command.params if each.type is click.INT):
        assert run(name, *paths, flag.opts[0], 10**19)[0] == 2, flag


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 1000000000 --pad-for-tp",
        "--pp 1025",
        "--max-memory " + "9" * 400,
    ],
)
def test_absurd_flags_exit_2(flags):
    assert run("/no/such/path", "out", *flags.split())[0] == 2


@pytest.mark.parametrize("path", ["", "a\0", "\ud800"])
def test_what_no_file_can_be_called_is_a_usage_error(path):
    for function in FUNCTIONS:
        for name in required(function):
            with pytest.raises(UsageError):
                function(**required(function) | {name: path})


def test_what_is_unusual_but_clear_is_taken():
    usual = convert(MODEL, "out", lora=ADAPTER, dry_run=True)
    for keywords in (
        {"lora": ADAPTER.parent.glob(ADAPTER.name), "drop": None, "force": None, "ep": 0},
        {"lora": [[ADAPTER, 1]], "max_memory": 2e9},
        {"lora": {ADAPTER}, "max_shard_size": "5000000000"},
    ):
        assert convert(MODEL, "out", dry_run=1, **keywords).findings == usual.findings
    assert len(convert(MODEL, "out", max_shard_size="1", dry_run=True).files) > 20


def test_a_mapping_gives_each_adapter_its_weight(tmp_path):
    convert(MODEL, tmp_path / "whole", lora=ADAPTER)
    convert(MODEL, tmp_path / "pair", lora=[(ADAPTER, 0.5)])
    convert(MODEL, tmp_path / "mapping", lora={ADAPTER: 0.5})
    shutil.copytree(ADAPTER, tmp_path / "sft")
    job = f"[[job]]\nsrc = '{MODEL}'\ndst = 'table'\nlora = "
    (jobs := tmp_path / "jobs.toml").write_text(job + "{ sft = 0.5 }")
    assert batch(jobs).ok
    whole, *halves = (weights(tmp_path / name) for name in ("whole", "pair", "mapping", "table"))
    assert halves == [halves[0]] * 3
    assert whole != halves[0]
    for wrong in ("{ sft = true }", "{ sft = 0 }", "[{ path = 'sft', weight = 0.5 }]"):
        jobs.write_text(job + wrong)
        with pytest.raises(UsageError, match=r"job 1: .*lora cannot be"):
            batch(jobs)
