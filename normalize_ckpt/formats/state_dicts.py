"""Finds the model's state dict among everything that a training script saved with it."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.formats.budget import LONGEST_NAME, Budget, Limit
from normalize_ckpt.formats.pickles import Record
from normalize_ckpt.formats.refusals import RESAVE, expecting, past_limit, unsupported

DEEPEST = 32
# A pickle can refer to one container any number of times.
VISITS = Limit(32_000, "values once its references are followed")
LONGEST_TRAINING_KEY = 48  # the pattern is slow on long ones
RIVALS_SHOWN = 6
TRAINING_STATE = re.compile(
    r"(\w+_)?(optim|optimizers?|opt|schedulers?|rng|random|dataloader)"
    r"(_states?)?(_dict)?"
    r"|(\w+_)?(args|config|loss|losses|metrics)|(grad_|amp_)?scaler|(global_)?step|epoch"
    r"|amp|callbacks|cfg|hparams|hyper_parameters|loops|extra_state|frozen_param_fragments"
)
EXTRA_STATE = "_extra_state"  # a module's own notes, such as Transformer Engine's scaling history


def find_state_dict(
    budget: Budget, root: Any, is_weight: Callable[[Any], bool]
) -> dict[str, Record]:
    """Goes down as long as exactly one entry holds weights. Numbers and text are left out."""
    path, search, trail = budget.path, _Search(budget, is_weight), ""
    for _ in range(DEEPEST):
        if (entries := search.entries(root)) is None:
            what = root.name if type(root) is Record else type(root).__name__
            why = f"{trail[:-1] or 'the saved object'} is a {what}, not a state dict"
            raise unsupported(path, why)
        if "param_groups" in entries:
            why = "it holds an optimizer's state"
            raise unsupported(path, why, "give the model's file instead")
        kept = {key: value for key, value in entries.items() if not _is_training(key, value)}
        weights = dict.fromkeys(key for key, value in kept.items() if is_weight(value))
        nested = [key for key, v in kept.items() if key not in weights and search.holds_weights(v)]
        if not nested:
            records = {key: value for key, value in kept.items() if type(value) is Record}
            if any(type(key) is not str for key in records):
                raise unsupported(path, "its tensor names are not all strings")
            return records
        rivals = [_shown(key) for key in (*nested, *weights)]
        rivals[:RIVALS_SHOWN] = [trail + rival for rival in rivals[:RIVALS_SHOWN]]
        if len(rivals) > 1:
            message = f"{path} holds weights in more than one place: {some(rivals, RIVALS_SHOWN)}"
            fix = f"keep only one: {RESAVE}"
            raise InputError(message, fix, "several-weight-sets", rivals[:RIVALS_SHOWN])
        root, trail = kept[nested[0]], f"{rivals[0]}/"
    raise past_limit(path, DEEPEST, "levels of nesting")


def _shown(key: Any) -> str:
    return key.name if type(key) is Record else str(key)


def _is_training(key: Any, value: Any) -> bool:
    if type(value) is dict and "param_groups" in value:
        return True
    if type(key) is not str:
        return False
    plain = len(key) <= LONGEST_TRAINING_KEY and "." not in key
    return key.endswith(EXTRA_STATE) or bool(plain and TRAINING_STATE.fullmatch(key))


class _Search:
    def __init__(self, budget: Budget, is_weight: Callable[[Any], bool]) -> None:
        self._budget, self._path, self._is_weight = budget, budget.path, is_weight

    def _visit(self, depth: int, count: int = 1) -> None:
        if depth > DEEPEST:
            raise past_limit(self._path, DEEPEST, "levels of nesting")
        self._budget.spend(VISITS, count)

    def entries(self, value: Any) -> dict[Any, Any] | None:
        """Those of a mapping, or the state dict of a module that was pickled whole."""
        match value:
            case dict(entries) | Record(entries=dict(entries)):
                self._visit(0, len(entries))
                return entries
            case Record(state={"_parameters": _, "_modules": _}):
                with expecting(self._path, "a pickled module"):
                    return dict(self._module(value, "", 0))
        return None

    def holds_weights(self, value: Any, depth: int = 0) -> bool:
        self._visit(depth)
        if self._is_weight(value):
            return True
        if type(value) in (list, tuple):
            self._visit(depth, len(value) // 32)  # a long list of numbers is quick to pass over
            inner = (item for item in value if type(item) in (dict, list, tuple, Record))
        else:
            entries = self.entries(value) or {}
            inner = (item for key, item in entries.items() if not _is_training(key, item))
        return any(self.holds_weights(item, depth + 1) for item in inner)

    def _module(self, module: Record, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        state = module.state
        unsaved = state.get("_non_persistent_buffers_set", ())
        own, children = state["_parameters"] | state["_buffers"], state["_modules"]
        self._visit(depth, (1 + len(own)) * (1 + len(unsaved)) + len(children))
        if len(prefix) > LONGEST_NAME:
            raise past_limit(self._path, LONGEST_NAME, "characters in a name")
        self._visit(depth, sum(len(prefix) + len(name) for name in own) // 250)
        yield from ((prefix + name, value) for name, value in own.items() if name not in unsaved)
        for name, child in children.items():
            if child is not None:
                yield from self._module(child, prefix + name + ".", depth + 1)
