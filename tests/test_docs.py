"""The manual shows what the command prints, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = [sys.executable, "-m", "normalize_ckpt"]


def runs_in(page):
    """The arguments and the output of each `console` block."""
    return re.findall(r"```console\n\$ normalize-ckpt ([^\n]*)\n(.*?)```", page.read_text(), re.S)


def without_times(text):
    return re.sub(r"\d+\.\d+ s\b", "0 s", text)


@pytest.fixture
def printed(tmp_path):
    """What a terminal shows for a command that is run beside a copy of the samples."""
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return lambda *words: subprocess.run(words, cwd=tmp_path, check=False, **pipes).stdout


@pytest.mark.parametrize("page", [*filter(runs_in, PAGES)], ids=lambda page: page.name)
def test_sample_output_is_what_the_command_prints(page, printed):
    for arguments, shown in runs_in(page):
        assert without_times(printed(*COMMAND, *shlex.split(arguments))) == without_times(shown)


def test_the_demo_starts_with_the_run_that_the_readme_shows(printed):
    [(_, shown)] = runs_in(README)
    make = ["make", "--silent", "-f", ROOT / "Makefile", "-I", ROOT, "--assume-old=.venv/ready"]
    demo = printed(*make, "demo", f"TOOL={shlex.join(COMMAND)}", "OUT=served")
    assert without_times(demo).startswith(without_times(shown))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / name).resolve() if name else page, anchor


def test_every_link_resolves():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} - {file for file, _ in links(README)} == set()
