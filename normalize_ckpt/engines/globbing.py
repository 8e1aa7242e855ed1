"""vLLM and SGLang find the weights by a glob, in which they do not escape the folder's path."""

import glob
import re
from pathlib import Path

from normalize_ckpt.buckets.path import UrlPath
from normalize_ckpt.diagnostics import Diagnostics

WILDCARD = re.compile(r"[*?]|\[[^/]+\]")


def judge_path(folder: Path, log: Diagnostics, layout: str) -> None:
    """`folder` is as the serve command has it.

    An index can stand in for the glob, so the hf layout is refused only if another folder matches.
    """
    if isinstance(folder, UrlPath) or not (found := WILDCARD.search(str(folder))):
        return
    wrong = f"the engine takes the {found[0]} in {folder} for a wildcard"
    wrong += ", so it may load another folder's weights or find none"
    fix = "use a path without *, ? and [ ], or serve it through a link that has none"
    if layout == "ranks" or set(glob.glob(str(folder))) - {str(folder)}:  # noqa: PTH207
        log.refuse_unless_allowed("path-globbed", wrong, fix, [folder.name])
    else:
        log.warn("path-globbed", f"{wrong}; {fix}", [folder.name])
