"""Drafts the table of a family from one unquantized checkpoint, and from a trace of vLLM's loader.

    python -m scripts.draft_family MODEL PYTHON_WITH_VLLM

Sizes get their names from the config, and the trace tells which axes TP splits. Equal sizes cannot
be told apart, so read the draft, and replace what you can with the shared blocks.
"""

import re
import sys
from collections import defaultdict
from contextlib import suppress
from itertools import permutations

import numpy as np

from normalize_ckpt import InputError
from normalize_ckpt.engines.vllm.engine import Vllm
from normalize_ckpt.engines.vllm.from_trace import layout_from_trace
from normalize_ckpt.mappings.architectures import COMMON_AXES, Family, Settings
from normalize_ckpt.mappings.vllm.model_class import ModelClass
from normalize_ckpt.mappings.vllm.splits import SPLITS
from normalize_ckpt.options import Options
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.pipeline.examine import examine

NAME = re.compile(r"(?:(.*?\.)(\d+)\.)?(.*?)(\.weight|\.bias)?")
EXPERT = re.compile(r"(?<=experts\.)\d+")
SECTIONS = ("vision", "audio")


def numbers(model):
    """The config's settings that could be sizes, by the keys that `Settings` takes."""
    parts = {"": model.text_config} | {f"{s}.": model.config.get(f"{s}_config") for s in SECTIONS}
    found = ((at + key, n) for at, part in parts.items() for key, n in (part or {}).items())
    return {key: n for key, n in found if type(n) is int and n > 1 and not key.endswith("_id")}


class Axes:
    """Names sizes. `own` gathers the axes that are not common, and `split` those that TP splits."""

    def __init__(self, model):
        settings, self._known = Settings(Family(""), model), {}
        for name, (units, width, _) in COMMON_AXES.items():
            with suppress(InputError):
                self._known[name] = settings.total(units) * settings.total(width)
        self._numbers, self.own, self.split = numbers(model), {}, set()

    def name(self, size, split):
        sums = {"q+kv+kv": ("q", "kv", "kv")} | {f"{a}+{a}": (a, a) for a in self._known}
        for spelled, parts in ({a: (a,) for a in self._known} | sums).items():
            fits = sum(self._known.get(part, np.nan) for part in parts) == size
            if fits and (parts[0] in SPLITS) == split:
                return spelled
        formulas = [(key, "1") for key, n in self._numbers.items() if n == size]
        pairs = permutations(self._numbers.items(), 2)
        formulas += [(a, b) for (a, m), (b, n) in pairs if "heads" in a and m * n == size]
        if not formulas:
            return str(size)
        name = formulas[0][0].replace(".", "_") + "_wide" * (formulas[0][1] != "1")
        self.own[name] = (*formulas[0], "units")
        self.split |= {name} if split else set()
        return name


def first_rank(trace):
    """For each weight: the parameter that it fills, and the last of its values that goes there."""
    found = {}
    for parameter, slot in trace.ranks[0].items():
        for weight, piece in slot.pieces:
            last = max(piece.span("source")[1] - 1, found.get(weight, ("", 0))[1])
            found[weight] = parameter, last
    return found


def blocks_of(trace, axes):
    """The modules of each layer by the prefix of its stack, and the names that vLLM changes."""
    taken, stacks, renames = first_rank(trace), defaultdict(lambda: defaultdict(dict)), {}
    for name, (_, shape) in trace.weights.items():
        prefix, layer, module, end = NAME.fullmatch(name).groups()
        parameter, last = taken.get(name, ("", np.prod(shape, dtype=int) - 1))
        stem = EXPERT.sub("{expert}", name)
        if parameter and ModelClass().renamed(stem) != parameter:
            renames[re.sub(r"\d+(?=\.)", "N", stem)] = re.sub(r"\d+(?=\.)", "N", parameter)
        if end == ".bias" and name.removesuffix("bias") + "weight" in trace.weights:
            continue
        reached = np.unravel_index(last, shape) if shape else ()
        spelled = " ".join(axes.name(n, i < n - 1) for n, i in zip(shape, reached, strict=True))
        biased = end == ".weight" and name.removesuffix("weight") + "bias" in trace.weights
        traits = ", bias=True" * biased + ", bare=True" * (end != ".weight")
        module = EXPERT.sub("{expert}", module) + ".bias" * (end == ".bias")
        stacks[prefix][int(layer or 0)][module] = f"Module({spelled!r}{traits})"
    return stacks, renames


def block(modules):
    return "{\n" + "".join(f"    {n!r}: {m},\n" for n, m in sorted(modules.items())) + "}"


def draft(folder, python):
    options = Options(parallel=Parallel(2), gpu_arch="sm90", engine_python=python)
    model = examine(str(folder), options, Vllm.chosen_by(options))
    axes = Axes(model)
    stacks, renames = blocks_of(layout_from_trace(model, options, python).trace, axes)
    top, depth = stacks.pop(None)[0], model.text_config["num_hidden_layers"]
    text = (p for p in stacks if len(stacks[p]) == depth and not re.search("vis|audio", p))
    layers = stacks.pop(prefix := next(text))
    for at in [at for at in stacks if not _depth(model, len(stacks[at]))]:  # no setting counts them
        top |= {f"{at}{i}.{n}": m for i, own in stacks.pop(at).items() for n, m in own.items()}
    common = {n: m for n, m in layers[0].items() if all(o.get(n) == m for o in layers.values())}
    kinds = defaultdict(list)
    for i, own in sorted(layers.items()):
        kinds[block({name: module for name, module in own.items() if name not in common})].append(i)
    fields = [repr(model.model_type), block(common), f"axes={axes.own!r}"]
    ends = sorted(top.items(), key=lambda pair: "head" in pair[0])  # the embedding comes first
    fields += ["top={" + ", ".join(f"{n!r}: {m}" for n, m in ends) + "}"]
    fields += [f"prefix={prefix + '{layer}.'!r}"]
    if len(kinds) > 1:
        choices = " else ".join(f"{own} if i in {indices}" for own, indices in kinds.items())
        fields.append(f"# Derive this from the config.\nvarying=lambda s, i: {choices} else {{}}")
    towers = [
        f"Tower({{}}, {block(own[0])}, {at + '{layer}.'!r}, {_depth(model, len(own))!r}),"
        for at, own in stacks.items()
    ]
    fields += [f"towers=({''.join(towers)})"] * bool(towers)
    notes = [f"# TP splits {name}: add it to SPLITS." for name in sorted(axes.split)]
    notes += [f"# vLLM's class renames {old} to {new}." for old, new in sorted(renames.items())]
    return "\n".join(["FAMILY = Family(", *(f"{field}," for field in fields), ")", *notes])


def _depth(model, layers):
    keys = (key for key, n in numbers(model).items() if n == layers and "." in key)
    return next((key for key in keys if re.search("layers|depth", key)), "")


if __name__ == "__main__":
    sys.stdout.write(draft(*sys.argv[1:]) + "\n" if len(sys.argv) == 3 else __doc__)
