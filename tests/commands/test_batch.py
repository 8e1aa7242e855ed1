import json
import shutil

import pytest

from normalize_ckpt import UsageError, batch, cli, convert
from normalize_ckpt.commands import convert as command
from tests.support import ROOT
from tests.support.samples import ADAPTER, GGUF, MODEL, WEIGHTS, flip_a_bit, hashes

JOB = '[[job]]\nsrc = "models/tiny-llama"\ndst = "out"\n'
EVERY = '[[job]]\nsrc = "models/*"\ndst = "out/{name}"\n'


@pytest.fixture
def jobs(tmp_path, offline):
    shutil.copytree(MODEL.parent, tmp_path / "models")

    def write(text, encoding="utf-8"):
        (file := tmp_path / "jobs.toml").write_text(text, encoding)
        return file

    return write


def statuses(result):
    return [job.report.status if job.report else job.error["exit_code"] for job in result.jobs]


def test_the_sample_gives_what_single_conversions_give(tmp_path, out):
    file = shutil.copytree(ROOT / "samples", tmp_path / "samples") / "pipeline" / "jobs.toml"
    assert statuses(batch(file, dry_run=True)) == ["planned"] * 3
    assert not (tmp_path / "served").exists()
    seen = []
    result = batch(file, progress=lambda *figures: seen.append(figures))
    assert seen[-1] == (sum(job.report.nbytes for job in result.jobs),) * 2
    tuned = {"lora": [(ADAPTER, 0.5)], "dtype": "float16"}
    singles = {"tiny-llama": (MODEL, {}), "tiny-q8_0": (GGUF, {}), "tuned": (MODEL, tuned)}
    for name, (source, options) in singles.items():
        convert(source, out / name, tp=2, **options)
    assert hashes(tmp_path / "served" / "batch") == hashes(out)
    assert statuses(batch(file)) == ["up-to-date"] * 3


def test_all_are_planned_first_and_a_failure_stops_no_other(jobs, monkeypatch, tmp_path, out):
    for name in ("a-changes", "z-damaged"):
        shutil.copytree(MODEL, tmp_path / "models" / name)
    (tmp_path / "models" / "z-damaged" / WEIGHTS).write_text("")
    (tmp_path / "models" / "README.md").write_text("no checkpoint")
    plan = command.make_plan

    def watch(source, options):
        assert not out.exists()
        if "z-damaged" in source:
            flip_a_bit(tmp_path / "models" / "a-changes" / WEIGHTS)
        return plan(source, options)

    monkeypatch.setattr(command, "make_plan", watch)
    result = batch(jobs(EVERY + '[[job]]\nsrc = "models/none-*"\ndst = "other/{name}"'))
    assert (statuses(result), result.ok) == ([3, "written", "written", 3, 3], False)
    assert sorted(folder.name for folder in out.iterdir()) == ["tiny-llama", "tiny-q8_0"]


def test_the_command_prints_a_table_or_json(jobs, capsys):
    file = str(jobs("[defaults]\ntp = 3\n" + JOB + JOB.replace("out", "good") + "tp = 2"))
    assert cli.execute(["batch", file]) == 1
    table, errors = capsys.readouterr()
    assert [line.split()[0] for line in table.splitlines()] == ["2", "status", "failed", "written"]
    assert "fix:" in errors
    assert cli.execute(["batch", file, "--json"]) == 1
    bad, good = json.loads(capsys.readouterr().out)["jobs"]
    assert (bad["error"]["type"], good["report"]["status"]) == ("InputError", "up-to-date")


def test_a_name_is_what_the_wildcards_matched(jobs, tmp_path, out):
    for name in ("a/step-1/final", "b/step-1/final"):
        shutil.copytree(MODEL, tmp_path / "runs" / name)
    assert batch(jobs(EVERY.replace("models/*", "runs/*/step-?/final"), "utf-8-sig")).ok
    assert sorted(folder.name for folder in out.iterdir()) == ["a-step-1", "b-step-1"]


def test_no_job_writes_into_the_input_of_another(jobs, tmp_path):
    other = f'[[job]]\nsrc = "models/{GGUF.name}"\ndst = "models/tiny-llama/gguf"'
    assert statuses(batch(jobs(JOB + other))) == ["written", 3]
    assert hashes(tmp_path / "models" / "tiny-llama") == hashes(MODEL)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", r"needs \[\[job"),
        (JOB.replace("[[job]]", "[job]"), r"needs \[\[job"),
        (JOB.replace("job", "jobs"), "unknown key jobs\n  fix: use job"),
        (JOB + "max-shard-size = 5", "use max_shard_size"),
        (JOB + "tp = ", "not valid TOML"),
        (JOB + 'force = "false"', "true or false"),
        (JOB + 'ray = "local"', "whole batch"),
        (JOB + EVERY + 'tp = "2"', "job 2: --tp cannot be '2'"),
        ('[[job]]\nsrc = "in"', "job 1: it has no dst"),
        (EVERY.replace("{name}", "{stem}"), "no placeholder but"),
        (EVERY.replace("{name}", "all"), "would both be written"),
        (JOB + EVERY, "would both be written"),
    ],
)
def test_a_faulty_file_runs_nothing(jobs, out, text, words):
    with pytest.raises(UsageError, match=rf"(?s)jobs\.toml.*{words}"):
        batch(jobs(text))
    assert not out.exists()
