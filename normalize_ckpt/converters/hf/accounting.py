"""Every file of every source is used, taken along by --copy, or named in a finding."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from normalize_ckpt.converters.hf.copies import copy_matching
from normalize_ckpt.converters.hf.survey import Rule, Survey
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.mappings.files import ADAPTER_CONFIG, CONFIG, SETTINGS
from normalize_ckpt.model import Model, Source
from normalize_ckpt.paths import folder_of

MOST_NAMED, MOST_IN_FOLDER = 12, 4
DESCRIPTIONS = (CONFIG, ADAPTER_CONFIG, SETTINGS)
PLAIN_FORMATS = ("safetensors", "pytorch")
ADAPTERS = ("adapter_model", "lora_adapter")  # unused, these are a copy or merged already
# A file with no rule lies beside an adapter, a GGUF file or a trainer's shards.
CODES = {
    Rule.DATA: "data-left-out",
    Rule.LINK: "links-left-out",
    None: "extras-left-out",
    Rule.TRAINING: "training-state-left-out",
    Rule.SPARE: "spares-left-out",
}
REASONS = {
    Rule.DATA: "data or logs; --copy takes them along",
    Rule.LINK: "linked folders; --copy takes them along",
    None: "not part of the model; --copy takes them along",
    Rule.TRAINING: "the trainer's own state",
    Rule.SPARE: "hidden, or the model in another form",
}


def account_for_files(model: Model, given: Path, globs: Sequence[str]) -> None:
    """`given` is the path that the model was looked for in."""
    roots = [(source, _root(source, given)) for source in model.sources]
    copy_matching(model, [(s, root or folder_of(s.path)) for s, root in roots], globs)
    files = [file.absolute() for source in model.sources for file in source.files]
    used = {*files, *(folder for file in files for folder in file.parents)}
    left: dict[Path, tuple[str, Rule | None]] = {}  # sources may share a folder
    for source, root in ((source, root) for source, root in roots if root):
        for entry, rule in _unused(Survey(root), root, used):
            name = entry.relative_to(root).as_posix()
            left.setdefault(entry.absolute(), (name, _in_context(rule, name, source, model)))
    if names := [name for name, rule in left.values() if rule is Rule.WEIGHTS]:
        message = f"left out {some(names, MOST_NAMED)}, which may hold trained weights"
        warning = Finding("files-left-out", message, tuple(names), warning=True)
        model.log.findings.insert(0, warning)  # the rest is moot if the wrong weights were read
    for kind, code in CODES.items():
        if names := _abridged([name for name, rule in left.values() if rule is kind]):
            model.log.note(code, f"left out {some(names, MOST_NAMED)}: {REASONS[kind]}", names)


def _root(source: Source, given: Path) -> Path | None:
    """The checkpoint's own folder. A lone file may lie among anything, and has none."""
    path = source.path.absolute()
    homes = (file.parent for file in source.files if file.name in DESCRIPTIONS)
    around = (f for f in (*homes, source.path, given) if path.is_relative_to(f.absolute()))
    return next((folder for folder in around if folder.is_dir()), None)


def _unused(survey: Survey, folder: Path, used: set[Path]) -> Iterator[tuple[Path, Rule | None]]:
    for entry, rule in survey.entries(folder):
        if entry.absolute() not in used:
            yield entry, rule
        elif entry.is_dir():  # such as DeepSpeed's, of which a part is read
            inherited = None if rule is Rule.WEIGHTS else rule
            yield from ((e, own or inherited) for e, own in _unused(survey, entry, used))


def _in_context(rule: Rule | None, name: str, source: Source, model: Model) -> Rule | None:
    """Other weights need a warning only where they could be a part of what was trained."""
    adapter = source.role == "adapter"
    if not adapter and source is not model.sources[0] and rule in (Rule.WEIGHTS, Rule.SPARE):
        return Rule.REPLACED  # --base gives only a config, side files and draft layers
    if adapter and name == CONFIG:  # it may have settings that the base's lacks
        return None
    if rule is not Rule.WEIGHTS:
        return rule
    if name.startswith(ADAPTERS):
        return Rule.SPARE
    whole = not (source.path / CONFIG).exists() if adapter else model.format in PLAIN_FORMATS
    return rule if whole and source.path.is_dir() else None


def _abridged(names: list[str]) -> list[str]:
    """A folder stands for its files where they are many."""
    tops = {name: name.partition("/")[0] for name in names}
    sizes = Counter(tops.values())
    brief = (f"{top}/" if sizes[top] > MOST_IN_FOLDER else name for name, top in tops.items())
    return list(dict.fromkeys(brief))
