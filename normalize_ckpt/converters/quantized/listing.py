"""Makes a config say which modules are quantized, as the tensors do.

vLLM would guess that from the names in the folder, and rank files have other names.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import filterfalse

from normalize_ckpt.converters.quantized.compressed_tensors import weight_groups
from normalize_ckpt.converters.quantized.settings import read_settings
from normalize_ckpt.mappings.packings import method_of, only_scheme, settings_of
from normalize_ckpt.model import Config, Model
from normalize_ckpt.patterns import Matcher

IN_BLOCK = "modules_in_block_to_quantize"
# Where each method lists the plain modules. vLLM reads the first that has any.
EXEMPTIONS = {
    "awq": ("modules_to_not_convert",),
    "fp8": ("ignored_layers", "modules_to_not_convert"),
    "compressed-tensors": ("ignore",),
    "mxfp4": ("modules_to_not_convert",),
    "fbgemm_fp8": ("modules_to_not_convert",),
    "modelopt": ("ignore",),
    "bitsandbytes": ("llm_int8_skip_modules",),
    "quark": ("exclude",),
}
ALIASES = {"gate_proj": ("gate_up_proj",), "gate_up_proj": ("gate_proj", "up_proj")}
CODES = ("qweight", "weight_packed", "weight")
LAYER = re.compile(r".*?\.\d+\.")
BEFORE_LAYERS = re.compile(r"^(?!mtp\.).*(?=\.layers\.)")  # which vLLM may rename
IN_MEMORY = re.compile(r"^model\.(?=vision_tower|multi_modal_projector)")  # which vLLM drops
EMBEDDING = re.compile(r"embed(?!\w*proj)\w*$")
ONE_EXPERT = re.compile(r"(?<=\.experts)\.\d+\..*")


def list_modules(model: Model) -> None:
    settings, (quantized, plain) = settings_of(model), _modules(model)
    listed: list[object]
    if (method := method_of(model)) == "gptq":
        key, listed = IN_BLOCK, [_shortened([*quantized, *_aliases(quantized)], plain)]
    else:
        key, before = _exemptions(method, settings)
        exempt = _rule(method, settings)
        listed = [*before, *(module for module in plain if not exempt(module))]
    if listed != (settings.get(key) or []):
        settings[key] = listed
        model.log.note("modules-listed", f"set {key} to match the quantized modules", [key])


def exempted(model: Model) -> list[str]:
    """The quantized modules that vLLM would build as plain ones."""
    return list(filter(_rule(method_of(model), settings_of(model)), _modules(model)[0]))


def unexempted(model: Model, plain: Iterable[str]) -> list[str]:
    """Those of these modules that vLLM would build as quantized ones. Without a list it guesses."""
    method, settings = method_of(model), settings_of(model)
    scheme = only_scheme(settings)
    guesses = method == "gptq" or (method == "awq" and not _exemptions(method, settings)[1])
    if guesses or (scheme and scheme[0].get("targets") != ["Linear"]):
        return []
    return list(filterfalse(_rule(method, settings), plain))


def is_exempt(model: Model) -> Callable[[str], bool]:
    """Whether the config exempts a module. None is, where the method's rule is not known."""
    method = method_of(model)
    known = method == "gptq" or method in EXEMPTIONS
    return _rule(method, settings_of(model)) if known else lambda module: False


def is_passed_over(model: Model, guesses: bool) -> Callable[[str], bool]:
    """Whether a plain module needs no exemption. A vLLM that `guesses` looks at the tensors."""
    method, settings = method_of(model), settings_of(model)
    if method == "gptq":
        listed = re.findall(r"[\w.]+", str(settings.get(IN_BLOCK) or ""))  # the list may be nested
        return lambda module: guesses and not any(entry in module for entry in listed)
    if method == "awq":
        needless = guesses and not _exemptions(method, settings)[1]
    elif method == "compressed-tensors":
        groups = (group for group in weight_groups(settings) if isinstance(group, dict))
        needless = all(group.get("targets") != ["Linear"] for group in groups)
    else:
        needless = method not in EXEMPTIONS or bool(settings.get("quantized_layers"))
    return lambda module: needless


def exempt(model: Model, modules: list[str]) -> None:
    """Adds these to the config's exemptions, where the method has such a list."""
    method, settings = method_of(model), settings_of(model)
    modules = list(filterfalse(is_exempt(model), modules))
    if modules and method == "gptq":  # the first rule that matches holds
        rules = rules if isinstance(rules := settings.get("dynamic"), dict) else {}
        ends = (re.escape(BEFORE_LAYERS.sub("", module)) for module in modules)
        settings["dynamic"] = {f"-:.*{end}$": {} for end in ends} | rules
    elif modules and method in EXEMPTIONS:
        key, before = _exemptions(method, settings)
        settings[key] = [*before, *modules]


def exempt_plain(model: Model, weights: Collection[str]) -> bool:
    """Exempts those of these that are plain matrices. Returns whether the method has a way to."""
    if (method := method_of(model)) == "awq" and not _exemptions(method, settings_of(model))[1]:
        weights = model.weights  # a list stops vLLM from guessing, so it must be complete
    plain = [module for module in _modules(model)[1] if f"{module}.weight" in weights]
    if method in ("gptq", "awq"):  # these take all experts for one
        plain = list(dict.fromkeys(ONE_EXPERT.sub("", module) for module in plain))
    exempt(model, plain)
    return all(map(is_exempt(model), plain))


def can_hold(model: Model, other: Model) -> bool:
    """Whether the model's settings describe the other's quantized weights, as they are stored."""
    lists = EXEMPTIONS.get(method_of(model), ())
    own, others = (read_settings(each) | dict.fromkeys(lists) for each in (model, other))
    here, there = is_exempt(model), is_exempt(other)
    modules = {name.rpartition(".")[0] for name in other.weights}
    return own == others and all(map(there, filter(here, modules)))


def _modules(model: Model) -> tuple[list[str], list[str]]:
    """The quantized ones, and the matrices that are not."""
    quantized, plain = [], []
    for name, weight in sorted(model.weights.items()):
        module, _, part = name.rpartition(".")
        if name in model.packed and part in CODES:
            quantized.append(module)
        elif part == "weight" and len(weight.shape) == 2 and not EMBEDDING.search(module):
            plain.append(module)
    return quantized, plain


def _aliases(modules: list[str]) -> Iterator[str]:
    """Some classes look for an MLP's first two projections fused, and some apart."""
    for module in filterfalse(ONE_EXPERT.search, modules):
        parent, _, name = module.rpartition(".")
        yield from (f"{parent}.{alias}" for alias in ALIASES.get(name, ()))


def _shortened(quantized: list[str], plain: list[str]) -> list[str]:
    """vLLM looks for each entry within a name, so one entry serves all the layers that agree."""
    others = "\n".join(plain)
    ends = {module: LAYER.sub("", module, count=1) for module in quantized}
    shared = {end for end in set(ends.values()) if end not in others}
    return sorted({end if end in shared else module for module, end in ends.items()})


def _exemptions(method: str, settings: Config) -> tuple[str, list[object]]:
    keys = EXEMPTIONS[method]
    key = next((key for key in keys if settings.get(key)), keys[0])
    return key, settings[key] if isinstance(settings.get(key), list) else []


def _rule(method: str, settings: Config) -> Callable[[str], bool]:
    """Whether the config exempts a module, as vLLM reads it. Some take all experts for one."""
    if method == "gptq":
        rules = settings.get("dynamic")
        skipped = _matcher(rules if isinstance(rules, dict) else (), "-:")
        return lambda module: skipped(ONE_EXPERT.sub("", module))
    entries = set(map(str, _exemptions(method, settings)[1]))
    entries |= {IN_MEMORY.sub("", entry) for entry in entries}
    if method in ("awq", "bitsandbytes"):
        return lambda module: any(map(ONE_EXPERT.sub("", module).__contains__, entries))
    if method == "modelopt":
        return lambda module: any(fnmatchcase(module, f"*{entry}") for entry in entries)
    matches = _matcher(entries if method in ("compressed-tensors", "quark") else (), "re:")
    return lambda module: module in entries or matches(module)


def _matcher(entries: Iterable[str], mark: str) -> Callable[[str], bool]:
    patterns = [entry.removeprefix(mark) for entry in entries if entry.startswith(mark)]
    matcher = Matcher("quantization_config")
    return lambda module: any(matcher.matches(pattern, module) for pattern in patterns)
