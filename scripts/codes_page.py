"""Writes docs/codes.md from normalize_ckpt/codes.toml."""

from itertools import groupby
from pathlib import Path

from normalize_ckpt.codes import KINDS, Code, codes

PAGE = Path(__file__).parents[1] / "docs" / "codes.md"
HEAD = """\
# Codes

Every change, warning, problem and refusal in a report has a code. Codes are stable, so a script can
match on them; the wording of messages is not. `normalize-ckpt explain CODE` prints one entry.
`python -m scripts.codes_page` writes this page from `normalize_ckpt/codes.toml`.

A code has one or more kinds. Those also marked routine come up for nearly every checkpoint and need
no attention.

| Kind | Meaning |
|---|---|
"""
COLUMNS = "| Code | Kind | Cause | What the engine would do | Remedy |\n|---|---|---|---|---|\n"


def row(name: str, code: Code) -> str:
    kinds = ", ".join(code.kinds) + " (routine)" * code.routine
    return f"| `{name}` | {kinds} | {code.cause} | {code.engine} | {code.remedy} |\n"


def page() -> str:
    text = HEAD + "".join(f"| {kind} | {meaning} |\n" for kind, meaning in KINDS.items())
    for topic, entries in groupby(codes().items(), lambda entry: entry[1].topic):
        text += f"\n## {topic}\n\n{COLUMNS}" + "".join(row(*entry) for entry in entries)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
