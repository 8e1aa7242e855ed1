"""Names as the user asks for them, and without what training wrapped around them."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.mappings.names import WRAPPERS, unwrapped
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Tensor

Value = TypeVar("Value")


def renamed(
    path: Path, tensors: Mapping[str, Value], rule: Callable[[str], str], when: str
) -> dict[str, Value]:
    before: dict[str, str] = {}
    for name in tensors:
        if (other := before.setdefault(rule(name), name)) != name:
            message = f"{path}: {other} and {name} would have the same name {when}"
            fix = "leave one of them out with --drop"
            raise InputError(message, fix, "names-collide", [other, name])
    return {new: tensors[old] for new, old in before.items()}


def rename_all(model: Model, rule: Callable[[str], str], when: str) -> list[str]:
    """Returns the old names of those that changed."""
    old, model.weights = model.weights, renamed(model.path, model.weights, rule, when)
    return [name for name, new in zip(old, model.weights, strict=True) if name != new]


def drop_matching(model: Model, patterns: Sequence[str]) -> None:
    """A pattern may give a name as it is stored, or without its wrappers."""
    for pattern in patterns:
        names = [name for name in model.weights if fnmatchcase(name, pattern)]
        names = names or [name for name in model.weights if fnmatchcase(unwrapped(name), pattern)]
        for name in names:
            del model.weights[name]
        if names:
            model.log.note("dropped", f"dropped {some(names)}, as --drop asks", names)
        else:
            model.log.warn("drop-unmatched", f"--drop {pattern} matches no tensor", [pattern])


def replace_prefixes(model: Model, pairs: Sequence[tuple[str, str]]) -> None:
    """The first pair that fits a name applies, and no other after it."""
    used: set[str] = set()

    def rule(name: str) -> str:
        for old, new in pairs:
            if name.startswith(old):
                used.add(old)
                return new + name.removeprefix(old)
        return name

    if pairs and (names := rename_all(model, rule, "after --rename")):
        model.log.note("renamed", f"renamed {count(len(names), 'tensor')}, as --rename asks", names)
    for old in (old for old, _ in pairs if old not in used):
        model.log.warn("rename-unmatched", f"--rename {old} matches no tensor", [old])


def strip_wrappers(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if flat := [name for name in tensors if name.endswith(("_flat_param", "flat_param_0"))]:
        message = f"{path}: {flat[0]} is an FSDP flat parameter, which records no shapes"
        fix = "save the model again with a full state dict"
        raise InputError(message, fix, "flat-parameters", flat)
    if not any(map("".join(tensors).__contains__, WRAPPERS)):  # quicker than name by name
        return dict(tensors)
    return renamed(path, tensors, unwrapped, "once wrappers are stripped")


def unwrap(model: Model) -> None:
    old, model.weights = model.weights, strip_wrappers(model.path, model.weights)
    if wrapped := [name for name in old if name not in model.weights]:
        found = ", ".join(sorted(WRAPPERS & {word for name in wrapped for word in name.split(".")}))
        wrong = f"training left {found} in {count(len(wrapped), 'name')}, such as {wrapped[0]}"
        done = f"removed {found} from {count(len(wrapped), 'tensor name')}"
        model.log.repair("wrappers-stripped", wrong, done, wrapped)


def unwrap_architecture(model: Model) -> None:
    if (name := model.architecture or "").startswith("FSDP"):
        model.config["architectures"] = [plain := name.removeprefix("FSDP")]
        wrong, done = f"no engine has a class called {name}", f"renamed {name} to {plain}"
        model.log.repair("architecture-renamed", wrong, done, ["architectures"])
