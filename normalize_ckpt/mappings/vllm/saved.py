"""What sets the files that vLLM saves apart from those that it loads.

It saves its state after `process_weights_after_loading`. That leaves plain linear layers and MLA
as they are, and rearranges experts for their kernel under the same names and shapes.
"""

from collections.abc import Mapping
from typing import NamedTuple

from normalize_ckpt.layout import Piece, Shape, View
from normalize_ckpt.mappings.release import Release, parse_version

GATE_AND_UP = "w13_weight"
AS_LOADED = "triton"
# By --moe-backend: rows of up and of gate take turns in runs of this length. 0 is all of them.
RUNS: Mapping[str, int] = {"flashinfer_cutlass": 0, "flashinfer_cutedsl": 32}
BACKENDS = (AS_LOADED, *RUNS)


class SourceEngine(NamedTuple):
    """The vLLM that saved rank files, and the backend that ran its experts, if that was said."""

    release: Release
    backend: str = ""

    def __str__(self) -> str:
        return self.release.label + f":{self.backend}" * bool(self.backend)


def parse_source_engine(text: str) -> SourceEngine | None:
    label, _, backend = text.partition(":")
    version = parse_version(label)
    return SourceEngine(Release(version), backend.lower()) if version else None


def gate_then_up(shape: Shape, backend: str) -> tuple[Piece, Piece] | None:
    """From a stack as this backend keeps it to the stack as it was loaded, if it can be one."""
    experts, rows, columns = shape
    half, run = rows // 2 * columns, (RUNS[backend] or rows // 2) * columns
    if half % run:
        return None
    box, saved, loaded = (experts, half // run, run), (2 * half, 2 * run, 1), (2 * half, run, 1)
    gate = Piece(box, View(run, saved), View(0, loaded))
    return gate, Piece(box, View(0, saved), View(half, loaded))
