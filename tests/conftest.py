import os
import shlex
import shutil
from collections import Counter
from functools import cache

import pytest

from normalize_ckpt import InputError, check, cli, convert
from normalize_ckpt.findings import Finding, as_planned
from tests.support import fixtures, s3, unavailable
from tests.support.judge import NEWEST, OLDER, PYTHON, SLOW, Judge, RejectedError, python_of

# Triton reads this when it is imported. `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
NOWHERE = s3.isolate()

WRONG = 0.02  # of float32 logits; a right answer is within 1e-4


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the cases of a test marked `one_in(n)`, all but every nth are left to the long suites."""
    seen = Counter()
    for item in items:
        marks = {mark.name: mark for mark in item.iter_markers()}
        if "one_in" in marks and marks.keys().isdisjoint(("slow", "engines")):
            if seen[item.function] % marks["one_in"].args[0]:
                item.add_marker("engines" if "vllm" in item.fixturenames else "slow")
            seen[item.function] += 1


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, however many tests it stopped."""
    skipped = terminalreporter.stats.get("skipped", [])
    if reasons := Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped):
        terminalreporter.section("tests that did not run", yellow=True)
    for reason, tests in reasons.most_common():
        terminalreporter.line(f"{tests:5}  {reason.removeprefix('NOT RUN: ')}")


@pytest.fixture(autouse=True)
def changes_can_be_told_as_plans(monkeypatch):
    """A dry run turns the first word of each change into "would ...", so it must know them all."""
    make = Finding.__init__

    def checked(self, *arguments, **keywords):
        make(self, *arguments, **keywords)
        is_change = not self.warning and self.code != "gpu-specific"
        assert not is_change or as_planned(self.message) != self.message, self

    monkeypatch.setattr(Finding, "__init__", checked)


@pytest.fixture
def offline(monkeypatch):
    """For tests whose made-up names could pass for ids on the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    if not PYTHON.exists():
        unavailable("vLLM is not installed; `make test` installs it on x86-64 Linux")
    judge = Judge(tmp_path_factory.mktemp("judge"))
    yield judge
    judge.close()


@pytest.fixture(scope="module", params=[NEWEST, *(pytest.param(r, marks=SLOW) for r in OLDER)])
def release(request, vllm, tmp_path_factory):
    """Each release of vLLM in turn, with its probe kept running."""
    from normalize_ckpt.engines.vllm import probe_client

    install = probe_client.find_install(python_of(request.param))
    with pytest.MonkeyPatch.context() as patch, probe_client.kept_running(install.python):
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(probe_client, "find_install", lambda _: install)
        yield request.param


@pytest.fixture(scope="session")
def gguf_fixtures():
    return fixtures("gguf")


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """A tiny Llama as `base`, and a LoRA for it as `adapter`."""
    from tests.support import adapters, models

    folder = tmp_path_factory.mktemp("pristine")
    adapters.adapted(models.load(models.save_tiny(folder / "base")), folder / "adapter")
    return folder


@pytest.fixture
def base(pristine, tmp_path):
    return shutil.copytree(pristine / "base", tmp_path / "base")


@pytest.fixture
def adapter(pristine, tmp_path):
    return shutil.copytree(pristine / "adapter", tmp_path / "adapter")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def refused(out):
    """Asserts that a job is refused in these words, with a remedy, and leaves nothing behind."""

    def refuse(source, *words, error=InputError, **options):
        before = set(out.parent.iterdir())
        with pytest.raises(error) as caught:
            convert(source, out, **options)
        assert caught.value.fix
        assert all(word in str(caught.value) for word in words), caught.value
        assert set(out.parent.iterdir()) == before

    return refuse


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the tiny checkpoint of a kind, which is shared and must not be changed."""
    from tests.support import families

    made = {}

    def saved(kind, **changes):
        if (key := repr((kind, changes))) not in made:
            made[key] = families.save(tmp_path_factory.mktemp("family") / kind, kind, **changes)
        return made[key]

    return saved


@pytest.fixture(scope="session")
def quantizable(tmp_path_factory):
    """Gives a copy of a model that is wide enough for every packing, and sound on any release."""
    from tests.support import packed

    @cache
    def saved(kind):
        folder, changes = tmp_path_factory.mktemp(kind), {"num_experts": 8} if "moe" in kind else {}
        convert(packed.save_plain(folder / "in", kind, **changes), folder / "out", target="hf")
        return folder / "out"

    ours = shutil.ignore_patterns("SHA256SUMS", "normalize-ckpt.json")
    return lambda kind, folder: shutil.copytree(saved(kind), folder, ignore=ours)


@pytest.fixture
def llama(quantizable, tmp_path):
    return quantizable("llama", tmp_path / "llama")


@pytest.fixture
def repaired():
    """Sees `check` name just these problems, runs the command that it gives, and checks again."""

    def repair(source, *codes, **options):
        findings = check(source, **options).findings
        assert sorted(finding.code for finding in findings) == sorted(codes), findings
        assert all(finding.repairable and finding.subjects for finding in findings), findings
        [command] = {finding.command for finding in findings}
        _, _, out, *_ = words = shlex.split(command)
        assert cli.execute([*words[1:], "--quiet"]) == 0
        kept = {
            key: value for key, value in options.items() if key != "base" or "--no-merge" in words
        }
        again = check(out, **kept)
        assert not again.findings
        return again.source

    return repair


@pytest.fixture
def verdict(vllm):
    """What vLLM makes of a folder whose logits should be `expected`."""
    from tests.support.models import TOKENS, distance

    def judge(folder, expected, **flags):
        try:
            found = vllm.serve(folder, tokens=TOKENS, dtype="float32", **flags)
        except RejectedError:
            return "rejects"
        error = distance(found, expected)
        return "serves" if error < 1e-4 else f"is off by {error}" if error < WRONG else "is wrong"

    return judge
