"""Compares a tree with a release, by running the same cases with both at the same paths.

The release's export, the inputs and the release's results are cached. Exits 1 on any difference.
"""

# ruff: noqa: T201
import argparse
import ast
import fcntl
import hashlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import threading
from functools import cached_property
from pathlib import Path

from scripts.golden import cases, compare

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FIXTURES = Path(os.environ.get("NORMALIZE_CKPT_FIXTURES", ROOT.parent / "shared" / "fixtures"))
RELEASE = "89f82c2"
# The calls that take a code, and its place among their arguments.
CODED = {"InputError": 2} | dict.fromkeys(
    ("Finding", "Problem", "coded", "note", "warn", "repair", "mend", "flaw", "doubt"), 0
)
CODED |= dict.fromkeys(("repairable", "unrepairable", "skipped"), 0)  # as later trees name those


class Tree:
    """A checkout, and the process that runs its command line in the folder `work`."""

    def __init__(self, path: Path, work: Path) -> None:
        self.path, self.work = path, work

    def start(self, script: str, **pipes) -> subprocess.Popen:
        command = [sys.executable, HERE / script]
        environment = os.environ | {"PYTHONPATH": str(self.path)}
        return subprocess.Popen(command, cwd=self.work, env=environment, text=True, **pipes)

    @cached_property
    def _runner(self) -> subprocess.Popen:
        return self.start("runner.py", stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run(self, line: str, folder: str = ".", killed: bool = False) -> dict:
        words = shlex.split(line.replace("$OUT", str(self.work / "out" / "a")))
        request = {"words": words, "folder": folder, "killed": killed}
        print(json.dumps(request), file=self._runner.stdin, flush=True)
        if not (reply := self._runner.stdout.readline()):
            sys.exit(f"{self.path} cannot convert the samples")
        return compare.steady(json.loads(reply))

    def version(self) -> str:
        return self.run("--version")["stdout"]


def play(case: str, tree: Tree, release: Tree) -> dict:
    """See `cases` for the kinds of step."""
    for name in ("out", "home"):
        shutil.rmtree(tree.work / name, ignore_errors=True)
        (tree.work / name).mkdir()
    steps, folder = [], "."
    for step in case.split(cases.THEN):
        kind, _, rest = step.partition(" ")
        if kind == "cd":
            folder = rest
        elif kind == "sh":
            subprocess.run(rest, shell=True, cwd=tree.work, check=True)
        elif kind in ("old", "killed"):
            reply = release.run(rest, folder, killed=kind == "killed")
            assert reply["exit code"] == (-9 if kind == "killed" else 0), (case, reply)
        else:
            steps.append(tree.run(step, folder))
    return {"steps": steps, "files": compare.files_in(tree.work / "out")}


def digest(*parts: object) -> str:
    texts = (part.read_text() if isinstance(part, Path) else str(part) for part in parts)
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:12]


def export(commit: str, folder: Path) -> None:
    if not folder.exists():
        (draft := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", draft], input=archive, check=True)
        draft.rename(folder)


def build_inputs(release: Tree) -> str:
    """Returns what they were built from."""
    key = digest(HERE / "inputs.py", FIXTURES.is_dir())
    if not (ready := release.work / f"ready-{key}").exists():
        print("building the inputs", flush=True)
        shutil.rmtree(release.work, ignore_errors=True)
        release.work.mkdir()
        if release.start("inputs.py").wait():
            sys.exit("the inputs could not be built")
        ready.touch()
    return key


def serve_hub(release: Tree) -> None:
    hub = runpy.run_path(str(release.path / "tests" / "support" / "hub.py"))["Hub"]()
    for name, folder in cases.ON_THE_HUB.items():
        repository, _, revision = name.partition("@")
        hub.publish(repository, release.work / folder, revision or "main")
    hub.gated.add("org/gated")
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    os.environ.update(HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0")


def isolate(work: Path) -> None:
    """Nothing of the user's reaches the cases, and the cases reach no network."""
    kept = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    os.environ.clear()
    os.environ.update(kept, HOME=str(work / "home"), XDG_CACHE_HOME=str(work / "home" / "cache"))
    os.environ.update(HF_HUB_OFFLINE="1", NORMALIZE_CKPT_FIXTURES=str(FIXTURES), LANG="C.UTF-8")
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS", "OMP_NUM_THREADS"):
        os.environ[name] = "1"
    os.environ["PYTHONHASHSEED"] = "0"  # vLLM prints sets in its errors
    os.umask(0o022)


def codes_in(tree: Path) -> set[str]:
    found = set()
    for file in (tree / "normalize_ckpt").rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            name = isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2]
            if name in CODED:
                given = [
                    *call.args[CODED[name] :][:1],
                    *(k for k in call.keywords if k.arg == "code"),
                ]
                found.update(re.findall(r"'([a-z][a-z\d-]+)'", " ".join(map(ast.unparse, given))))
    return found


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.golden", description=__doc__)
    add = parser.add_argument
    add("--against", default=RELEASE, metavar="REF", help=f"the release's commit [{RELEASE}]")
    add("--tree", default=ROOT, type=Path, metavar="DIR", help="[this checkout]")
    add(
        "--cache", default=ROOT / "build" / "golden", type=Path, metavar="DIR", help="may be shared"
    )
    add("-k", default="", metavar="PATTERN", help="run the cases that this regex is found in")
    add("--ignore-wording", action="store_true", help="allow other messages and new JSON keys")
    add("--unreached", action="store_true", help="list the release's codes that no case reaches")
    return parser.parse_args()


def main() -> int:
    given = parse_arguments()
    revision = ["git", "rev-parse", "--verify", f"{given.against}^{{commit}}"]
    commit = subprocess.check_output(revision, cwd=ROOT, text=True)[:12]
    (cache := given.cache.resolve() / commit).mkdir(parents=True, exist_ok=True)
    lock = (cache / "lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)  # all runs write to the same paths, so they take turns
    export(commit, cache / "release")
    export(RELEASE, cache / "builder")  # `inputs` imports that release's tests, whatever REF is
    paths = cache / "builder", cache / "release", given.tree.resolve()
    builder, release, tree = (Tree(path, cache / "work") for path in paths)
    isolate(tree.work)
    key = digest(build_inputs(builder), Path(__file__), HERE / "runner.py", HERE / "compare.py")
    serve_hub(builder)
    (stored := cache / f"results-{key}").mkdir(exist_ok=True)

    same_version = release.version() == tree.version()
    listed = cases.listed(tree.work, FIXTURES, ROOT / ".venv-vllm", same_version)
    if not (chosen := [case for case in listed if re.search(given.k, case)]):
        sys.exit(f"no case matches {given.k}")
    reached, differing = set(), 0
    for case in chosen:
        if not (file := stored / f"{digest(case)}.json").exists():
            file.write_text(json.dumps(play(case, release, release)))
        old = json.loads(file.read_text())
        reached.update(re.findall(r'"code": "(.*?)"', "".join(s["stdout"] for s in old["steps"])))
        if found := compare.differences(old, play(case, tree, release), given.ignore_wording):
            differing += 1
            print(f"DIFFERS: {case}", *found, sep="\n  ", flush=True)
    unreached = sorted(codes_in(release.path) - reached)
    print(f"{len(reached)} codes reached, {len(unreached)} not", *unreached * given.unreached)
    print(f"{differing} of {len(chosen)} cases differ from {given.against}")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
