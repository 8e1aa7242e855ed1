"""Tries every architecture that transformers and vLLM share, and writes docs/support.md.

A run that was interrupted goes on from the results in the work folder. One that ends clears them.
"""

import argparse
import json
import shutil
import sys
from contextlib import closing
from pathlib import Path

import transformers

from normalize_ckpt.engines.vllm import probe_client
from normalize_ckpt.mappings.release import Release, parse_version
from normalize_ckpt.mappings.vllm.releases import ARCHITECTURES
from scripts.coverage import tiny
from scripts.coverage.page import page
from scripts.coverage.trial import try_architecture
from tests.support import ROOT, judge


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="try only these, and write no page")
    parser.add_argument("--engine-python", default=str(judge.PYTHON))
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "coverage")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "support.md")
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    python, versions = probe_client.find_install(given.engine_python)
    engine, work = Release(parse_version(versions["vllm"])), given.work / versions["vllm"]
    shared = [name for name in tiny.architectures() if engine.has(ARCHITECTURES, name)]
    shared.sort(key=lambda name: ("ConditionalGeneration" in name, name))
    files = {name: work / f"{name}.json" for name in given.names or shared}
    if todo := [name for name, file in files.items() if given.names or not file.exists()]:
        work.mkdir(parents=True, exist_ok=True)
        run(todo, work, python)
    results = {name: json.loads(file.read_text()) for name, file in files.items()}
    if not given.names:
        given.page.write_text(page(results, versions))
        shutil.rmtree(work)
    return any(result["result"] == "WRONG" for result in results.values())


def run(names, work, python):
    oracle = judge.Judge(work, python)
    with closing(oracle), probe_client.kept_running(python):
        for name in names:
            shutil.rmtree(work / name, ignore_errors=True)
            result = try_architecture(name, work / name, python, oracle)
            (work / f"{name}.json").write_text(json.dumps(result))
            sys.stdout.write(f"{name} {json.dumps(result)}\n")
            sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
