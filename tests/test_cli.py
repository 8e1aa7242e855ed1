import inspect
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from gguf import GGUFReader
from safetensors.torch import load_file

import normalize_ckpt
from normalize_ckpt import cli
from normalize_ckpt.codes import codes
from normalize_ckpt.dtypes import DType
from normalize_ckpt.engines import ENGINES
from normalize_ckpt.formats.safetensors import header_bytes
from normalize_ckpt.layout import Slot
from tests.support import ROOT
from tests.support.models import (
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    save_tiny,
    with_tokenizer,
)

COMMAND = [sys.executable, "-m", "normalize_ckpt"]


@pytest.fixture
def run(capsys):
    def call(*arguments):
        capsys.readouterr()
        return cli.execute([str(argument) for argument in arguments]), *capsys.readouterr()

    return call


def test_the_summary_ends_with_the_command_that_serves(run, adapter, tmp_path):
    code, printed, _ = run(adapter, out := tmp_path / "my model", "--target", "vllm", "--tp", "2")
    assert code == 0
    assert "merged 14 modules" in printed
    [command] = [line for line in printed.splitlines() if "vllm serve" in line]
    flags = "--tensor-parallel-size 2 --load-format sharded_state --dtype bfloat16"
    assert shlex.split(command) == ["vllm", "serve", str(out), *flags.split()]


@pytest.mark.parametrize("command", ["convert", "check"])
def test_the_verdict_is_first_and_the_command_last(adapter, out, command):
    more = [out, "--drop", "nothing"] if command == "convert" else []
    words = [*COMMAND, command, adapter, *more]
    done = subprocess.run(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    first, *between, last = done.stdout.splitlines()
    assert first.startswith(f"wrote {out}" if more else f"{adapter} does not serve")
    assert last.startswith("  vllm serve" if more else "  normalize-ckpt")
    assert any(
        line.endswith("[drop-unmatched]" if more else "[adapter-as-model]") for line in between
    )
    assert "% of " not in done.stdout.replace("% of that", "")


def test_routine_repairs_are_listed_only_on_request(run, tmp_path):
    source = ROOT / "samples" / "adapter"
    short, long = (run(source, tmp_path / f"out{v}", *v.split())[1] for v in ("", "-v"))
    assert "3 routine repairs" in short
    assert ("chat_template" in short, "chat_template" in long) == (False, True)
    assert re.search(r"plan [\d.]+ s, write [\d.]+ s, publish [\d.]+ s", long)


def test_a_dry_run_says_what_it_would_do(run, out):
    printed = run(ROOT / "samples" / "adapter", out, "--tp", "2", "--dry-run", "-v")[1]
    changes = [line for line in printed.splitlines() if line.endswith("]")]
    assert len(changes) == 6
    assert all(line.startswith("  would ") for line in changes), changes


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_is_for_terminals_alone(base, terminal, no_color, coloured):
    ours, theirs = pty.openpty() if terminal else os.pipe()
    environment = {**os.environ, "NO_COLOR": no_color}
    subprocess.run([*COMMAND, "check", base], stdout=theirs, check=False, env=environment)
    printed = os.read(ours, 4096)
    assert b"does not serve" in printed
    assert (b"\x1b[" in printed) == coloured


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("chek in/", "check"),
        ("--json verfy in/", "verify"),
        ("chek in/ --deep", "check"),
        ("--tp 2 check in/", "check"),
        ("--verison", "--version"),
        ("in out --dequantise", "--dequantize"),
        ("in out --target vlm", "vllm"),
        ("in out --dtype bflaot16", "bfloat16"),
        ("in out --layout rank", "ranks"),
        ("check in --gpu-arch h10", "h100"),
        ("explain tp-indivisable", "tp-indivisible"),
    ],
)
def test_a_slip_gets_a_suggestion(run, words, meant):
    code, _, complaint = run(*words.split())
    assert code == 2
    assert re.search(f"(?i)did you mean[^?]*{meant}", complaint)


def test_a_folder_may_be_named_like_a_command(run, base, out, monkeypatch):
    monkeypatch.chdir(base.rename(base.with_name("checks")).parent)
    assert run("checks", out)[0] == 0
    assert run("checkpoint", out)[0] == 3


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dtype bf16", {"dtype": "bfloat16"}),
        ("--dtype FP16", {"dtype": "float16"}),
        ("--dtype half", {"dtype": "float16"}),
        ("--dtype fp32", {"dtype": "float32"}),
        ("--tensor-parallel-size 2 --pipeline-parallel-size=2", {"tp": 2, "pp": 2}),
        ("-tp 2 -pp 2", {"tp": 2, "pp": 2}),
    ],
)
def test_the_usual_spellings_work(run, base, out, flags, expected):
    report = json.loads(run(base, out, *flags.split(), "--dry-run", "--json")[1])
    assert expected.items() <= report.items()


def test_explain_knows_every_code(run):
    for name, row in codes().items():
        code, printed, _ = run("explain", name)
        assert code == 0
        assert all(
            text in " ".join(printed.split()) for text in (row.cause, row.engine, row.remedy)
        )
    assert json.loads(run("explain", "lfs-pointer", "--json")[1])["kinds"] == ["refusal"]


@pytest.mark.parametrize("command", ["", *cli.commands.commands])
def test_help_has_examples_before_its_groups_of_flags(run, command):
    code, printed, _ = run(*command.split(), "--help")
    assert code == 0
    assert printed.index("Examples:") < printed.index("Printing:")
    assert not re.search(r"^ +[A-Z]+$", printed, re.MULTILINE)  # an argument, listed as a flag


def test_help_may_follow_the_arguments():
    assert b"Examples:" in subprocess.check_output([*COMMAND, "in", "out", "-h"])


def test_help_names_every_engine(run):
    assert f"--target {'|'.join(ENGINES)} " in run("--help")[1]


def test_remote_code_is_trusted_only_on_the_command_line(run, base, out):
    edit_json(base / "config.json", auto_map={"AutoModel": "modeling.Model"})
    (base / "modeling.py").write_text("raise SystemExit")
    assert "--trust-remote-code" in run(base, out)[1]
    assert "trust" not in (out / "vllm.yaml").read_text()
    assert (out / "modeling.py").exists()


def test_json_is_the_report(run, base, out):
    code, printed, _ = run("convert", base, out, "--json", "--dry-run")
    report = normalize_ckpt.convert(base, out, dry_run=True).to_dict()
    assert code == 0
    assert json.loads(printed) | {"seconds": 0} == report | {"seconds": 0}
    assert not out.exists()


@pytest.mark.parametrize(
    ("flags", "code", "kind"),
    [
        (["--tp", "0"], 2, "UsageError"),
        (["--tp", "two"], 2, "UsageError"),
        (["--no-such-flag"], 2, "UsageError"),
        (["--target", "hf", "--tp", "2"], 2, "UsageError"),
        (["--dtype", "int8"], 2, "UsageError"),
        (["--max-memory", "1MB"], 2, "UsageError"),
        (["--max-shard-size", "big"], 2, "UsageError"),
        (["--tp", "3"], 3, "InputError"),
        (["--lora", "unknown://bucket/adapter"], 3, "InputError"),
    ],
)
def test_failures_have_their_exit_code_and_one_json_object(run, base, out, flags, code, kind):
    got, printed, complaint = run(base, out, *flags, "--json")
    result = json.loads(printed)
    assert (got, result["ok"], result["error"]["type"]) == (code, False, kind)
    error, shown = result["error"], " [tp-indivisible]" * (flags == ["--tp", "3"])
    assert complaint == f"error: {error['message']}{shown}\n  fix: {error['fix']}\n"
    assert error["code"] == (shown[2:-1] or None)
    assert not out.exists()


def test_a_destination_that_cannot_be_made_exits_4(run, base):
    (blocker := base.parent / "file").touch()
    assert run(base, blocker / "out")[0] == 4


def test_verify_and_diff_exit_1_on_a_finding(run, base, adapter, out):
    assert run(with_tokenizer(base), out, "--quiet") == (0, "", "")
    assert (run("verify", out)[0], run("diff", base, out)[0]) == (0, 0)
    code, printed, _ = run("diff", adapter, out)
    assert (code, "14 of 21 weights differ" in printed) == (1, True)
    (out / "vllm.yaml").write_text("")
    code, printed, _ = run("verify", out, "-q")
    assert (code, printed.count("\n")) == (1, 1)
    assert re.fullmatch(r"problem: vllm.yaml .* \[file-changed\]\n", printed)


def test_check_exits_0_1_or_5(run, base, tmp_path):
    assert run("check", base, "--quiet")[0] == 1
    code, printed, _ = run("check", with_tokenizer(base), "--tp", "2")
    assert (code, "valid TP sizes: 1, 2, 4, 8" in printed) == (0, True)
    code, printed, _ = run("--json", "check", with_tokenizer(save_tiny(tmp_path / "in", "neox")))
    assert (code, json.loads(printed)["skipped"][0]["code"]) == (5, "tensors-unjudged")
    assert run("check", tmp_path / "typo")[0] == 3


def test_allow_unjudged_passes_only_what_was_not_judged(run, base, tmp_path):
    unjudged = with_tokenizer(save_tiny(tmp_path / "in", "neox"))
    code, printed, _ = run("check", unjudged, "--allow-unjudged", "--json")
    assert (code, json.loads(printed)["ok"], len(json.loads(printed)["skipped"])) == (0, True, 1)
    assert "[tensors-unjudged]" in run("check", unjudged, "--allow-unjudged")[1]
    assert run("check", base, "--allow-unjudged")[0] == 1


def test_inspect_lists_tensors_as_safetensors_and_gguf_py_do(run, base):
    def listed(source):
        rows = json.loads(run("inspect", source, "--tensors", "--json")[1])["tensor_list"]
        return {row["name"]: (row["dtype"], row["shape"]) for row in rows}

    stored = load_file(base / "model.safetensors").items()
    assert listed(base) == {n: (str(t.dtype).removeprefix("torch."), [*t.shape]) for n, t in stored}
    blocks = GGUFReader(file := ROOT / "samples" / "models" / "tiny-q8_0.gguf").tensors
    assert listed(file) == {t.name: (t.tensor_type.name, t.shape.tolist()[::-1]) for t in blocks}
    assert re.search(
        r"blk.0.ffn_up.weight +Q8_0 +\[192, 128\]", run("inspect", file, "--tensors")[1]
    )
    assert "blk.0" not in run("inspect", file)[1]


def test_odd_paths_and_a_full_stdout_give_no_traceback(run, base, tmp_path):
    assert run("~no-such-user/model", tmp_path / "out")[0] == 3
    (loop := tmp_path / "loop").symlink_to("loop")
    assert run(base, loop)[0] == 3
    assert run(base / "config.json", tmp_path / "out")[0] == 0
    with Path("/dev/full").open("w") as full:
        command = [*COMMAND, "inspect", base, "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (4, 2)


def test_a_reader_that_has_left_is_no_failure(base):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        command = [*COMMAND, "inspect", base]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


def test_names_from_files_cannot_steer_the_terminal(run, base, out):
    edit_tensors(base / "model.safetensors", lambda ts: ts | {"\x1b[2J": ts["lm_head.weight"] + 1})
    assert "\\x1b[2J" in run(base, out)[2]


@pytest.mark.parametrize("name", ["convert", "batch", "check", "inspect", "verify", "diff"])
def test_every_flag_is_a_keyword(name):
    flags = {parameter.name for parameter in cli.commands.commands[name].params}
    keywords = inspect.signature(getattr(normalize_ckpt, name)).parameters.keys()
    assert flags - {"json", "quiet", "verbose"} == keywords - {"progress"}


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("ba", "plain,batch"),
        ("./", "file,./"),
        ("--ra", "plain,--ray"),
        ("a b --tp", "plain,--tp"),
        ("a b --target s", "plain,sglang"),
        ("a b --dtype ha", "plain,half"),
        ("a b --base x", "file,x"),
        ("check a --gpu-arch h10", "plain,h100"),
        ("check a --engine-version 0.35", "plain,0.35.0"),
        ("explain tp-ind", "plain,tp-indivisible"),
    ],
)
def test_shell_completion(monkeypatch, capsys, words, offered):
    monkeypatch.setenv("_NORMALIZE_CKPT_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"normalize-ckpt {words}")
    monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
    with pytest.raises(SystemExit):
        cli.execute([])
    assert capsys.readouterr().out.split() == [offered]


def test_a_terminal_gets_a_bar_in_bytes(base, out):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TQDM_NCOLS": "80", "TQDM_NROWS": "20"}
    subprocess.run([*COMMAND, base, out], stderr=theirs, check=True, env=environment)
    assert b"B/s" in os.read(ours, 4096)


@pytest.mark.parametrize(
    ("number", "arguments"),
    [
        *((number, ["in", "out"]) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)),
        (signal.SIGINT, ["batch", "in/jobs.toml"]),
    ],
)
@pytest.mark.one_in(3)
def test_a_signal_leaves_nothing_behind(tmp_path, number, arguments):
    (source := tmp_path / "in").mkdir()
    (source / "config.json").write_text("{}")
    with (source / "model.safetensors").open("wb") as file:
        file.truncate(file.write(header_bytes({"w": Slot(DType.U8, (2 << 30,))})) + (2 << 30))
    (source / "jobs.toml").write_text("[[job]]\nsrc = '.'\ndst = '../out'")
    process = subprocess.Popen(
        [*COMMAND, *arguments],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job may ignore it
    )
    while process.poll() is None and not list(tmp_path.glob(".out*/*/*/model.safetensors")):
        time.sleep(0.01)
    process.send_signal(number)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.slow
def test_make_converts_every_checkpoint_in_a_folder(vllm, tmp_path):
    served = tmp_path / "served here"
    command = [
        "make",
        "-o",
        ".venv/ready",
        "convert",
        f"TOOL={shlex.join(COMMAND)}",
        f"OUT={served}",
    ]
    first, again = (subprocess.check_output([*command, "TP=2"], cwd=ROOT, text=True) for _ in "12")
    assert (first.count("wrote"), again.count("up to date")) == (2, 2)
    expected = logits(load(ROOT / "samples" / "models" / "tiny-llama"), [1, 2, 3])
    for name in ("tiny-llama", "tiny-q8_0"):
        assert distance(vllm.serve(served / name, tokens=[1, 2, 3]), expected) < 0.05
