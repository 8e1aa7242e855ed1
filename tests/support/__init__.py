import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIXTURES = Path(os.environ.get("NORMALIZE_CKPT_FIXTURES", ROOT.parent / "shared" / "fixtures"))


def unavailable(why):
    """A skip, except in CI, where every test must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"NOT RUN: {why}")
