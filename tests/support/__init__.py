import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED, VARIABLE = ROOT.parent / "shared", "NORMALIZE_CKPT_FIXTURES"


def unavailable(why):
    """For what can be installed or downloaded: a skip, but a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"NOT RUN: {why}")


def fixtures(name):
    """A folder of files that are too large for the repository. Whoever has them must run them."""
    if not (given := os.environ.get(VARIABLE)) and not SHARED.exists():
        pytest.skip(f"NOT RUN: they need the large fixtures, in ../shared/fixtures or ${VARIABLE}")
    if not (folder := Path(given or SHARED / "fixtures") / name).is_dir():
        pytest.fail(f"{folder} is missing; set {VARIABLE} to the folder that holds {name}/")
    return folder
