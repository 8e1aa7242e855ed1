"""One release of vLLM: what it has, and which faults of a checkpoint it overlooks."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from normalize_ckpt.mappings.vllm.releases import RELEASES, TRAITS

Version = tuple[int, int, int]
Table = Mapping[str, str]
# Problems that do not stop an engine with this trait.
OVERLOOKED = {
    "config-respelled": "transformers 5",
    "config-keys-restored": "reads transformers' own keys",
    "tokenizer-respelled": "transformers 5",
    "template-copied": "reads chat_template.jinja",
    "vlm-names-nested": "reads nested VLM names",
    "experts-split": "reads fused experts",
    "untied": "unties a differing head",
    "consolidated-differs": "!prefers consolidated",
    "gptq-zeros-mislabelled": "!GPTQ of any kind",
    "desc-act-cleared": "!refuses activation order",
}


def label(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def parse_version(text: str) -> Version | None:
    match = re.match(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", text)
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


KNOWN_RELEASES = [version for version in map(parse_version, RELEASES) if version]


def _runs(table: Table, name: str) -> Iterator[list[str]]:
    return (run.split("-") for run in table.get(name, "").split())


def releases_with(table: Table, name: str) -> str:
    runs = _runs(table, name)
    return ", ".join(f"{first} to {last}" if last else f"{first} and later" for first, last in runs)


class Release(NamedTuple):
    """It is `guessed` if nobody said which release will serve, and none is installed."""

    version: Version = KNOWN_RELEASES[-1]
    guessed: bool = False

    def __str__(self) -> str:
        return f"vLLM {self.label}"

    @property
    def label(self) -> str:
        return label(self.version)

    @property
    def series(self) -> tuple[int, int]:
        return self.version[:2]

    @property
    def is_known(self) -> bool:
        """A later patch of a known series counts as known."""
        return KNOWN_RELEASES[0] <= self.version and self.series <= KNOWN_RELEASES[-1][:2]

    def has(self, table: Table, name: str) -> bool:
        """An unknown release is taken for the nearest one before it."""
        place = max(0, sum(version <= self.version for version in KNOWN_RELEASES) - 1)
        spans = ((first, last or RELEASES[-1]) for first, last in _runs(table, name))
        return any(RELEASES.index(first) <= place <= RELEASES.index(last) for first, last in spans)

    def does(self, trait: str) -> bool:
        assert trait in TRAITS, trait
        return self.has(TRAITS, trait)

    def overlooks(self, code: str) -> bool:
        trait = OVERLOOKED.get(code)
        return trait is not None and self.does(trait.lstrip("!")) != trait.startswith("!")
