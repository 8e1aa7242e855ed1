"""What users' programs can depend on, as sets of facts. It uses only the public interface."""

import dataclasses
import inspect
import io
import json
import re
from contextlib import redirect_stderr, redirect_stdout

import normalize_ckpt
from normalize_ckpt.cli import execute
from tests.support import ROOT
from tests.support.samples import ADAPTER, GGUF, MODEL

STORED = ROOT / "tests" / "fixtures" / "v0_1_0"
COMMANDS = ("convert", "batch", "check", "inspect", "verify", "diff")


def run(*words):
    """The exit code and the standard output."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        return execute(list(map(str, words))), printed.getvalue()


def surface(scratch):
    facts = {"__all__": set(normalize_ckpt.__all__)}
    for name in normalize_ckpt.__all__:
        if callable(public := getattr(normalize_ckpt, name)):
            facts[name] = set(_members(public) if inspect.isclass(public) else _parameters(public))
    facts["own flags"] = {f for f in ("-h", "--help", "--version", "--make-fragment") if _takes(f)}
    facts |= {f"flags of {command}": set(_flags(command)) for command in COMMANDS}
    for case, words in _cases(scratch).items():
        code, printed = run(*words, "--json")
        facts[f"--json of {case}"] = {f"exit code {code}", *_keys(json.loads(printed))}
    manifest = (scratch / "out" / "normalize-ckpt.json").read_text()
    return facts | {"manifest": set(_keys(json.loads(manifest)))}


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    yield f"requires {[p.name for p in parameters if p.default is p.empty]}"
    for place, p in enumerate(parameters):
        yield p.name if p.default is p.empty else f"{p.name}={p.default!r}"
        if p.kind is not p.KEYWORD_ONLY:
            yield f"argument {place} is {p.name}"


def _members(public):
    if dataclasses.is_dataclass(public):
        yield from (f".{field.name}" for field in dataclasses.fields(public))
        yield from (f".{name}" for name in ("ok", "exit_code", "to_dict") if hasattr(public, name))
    else:
        error = public("message", "fix")
        yield f"exit code {error.exit_code}"
        yield from (f".{name}" for name in ("message", "fix") if getattr(error, name) == name)
        yield from (f"is a {base.__name__}" for base in public.__mro__)


def _takes(*words):
    return run(*words)[0] == 0


def _flags(command):
    """Those that its help names and its parser takes, each with a value or without."""
    assert not _takes(command, "--no-such-flag", "--help")
    for flag in set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", run(command, "--help")[1])):
        if _takes(command, f"{flag}=1", "--help"):
            yield f"{flag} VALUE"
        elif _takes(command, flag, "--help"):
            yield flag


def _cases(scratch):
    """Between them, every exit code, and every list with something in it."""
    out, jobs = scratch / "out", scratch / "jobs.toml"
    sources = (MODEL, scratch / "absent")
    jobs.write_text("".join(f"[[job]]\nsrc = '{s}'\ndst = 'to-{s.name}'\n" for s in sources))
    (damaged := scratch / "damaged").mkdir()
    (damaged / "SHA256SUMS").write_text(f"{'0' * 64}  config.json\n")
    return {
        "convert": ("convert", MODEL, out, "--lora", ADAPTER, "--tp", 2),
        "convert, as the default command": (MODEL, scratch / "planned", "--dry-run"),
        "wrong usage": (MODEL, out, "--tp", 0),
        "a refused input": (MODEL, out, "--tp", 3),
        "a folder that cannot be made": (MODEL, jobs / "out"),
        "batch, with a failed job": ("batch", jobs),
        "check": ("check", out),
        "check, with a problem": ("check", ADAPTER),
        "check, unjudged": ("check", STORED / "source", "--engine-version", "0.99"),
        "inspect": ("inspect", GGUF),
        "inspect, of rank files": ("inspect", out),
        "verify": ("verify", out),
        "verify, with a finding": ("verify", damaged),
        "diff": ("diff", MODEL, MODEL),
        "diff, with a difference": ("diff", MODEL, out),
    }


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
