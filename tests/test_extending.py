"""docs/extending.md quotes the source, so it must not drift from it."""

import re

from tests.support import ROOT


def test_every_example_is_in_the_file_that_it_names():
    page = (ROOT / "docs" / "extending.md").read_text()
    blocks = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    _, *parts = re.split(r"^# (\S+\.py)\n", blocks, flags=re.MULTILINE)
    assert len(parts) > 20
    for name, quoted in zip(parts[::2], parts[1::2], strict=True):
        file = ROOT / name if name.startswith("tests/") else ROOT / "normalize_ckpt" / name
        assert quoted in file.read_text(), name
