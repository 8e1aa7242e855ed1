"""Chat templates: the one that the user gives, and whether each compiles."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from normalize_ckpt.converters.hf.side_files import object_in
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.jsonfile import json_bytes, read_object
from normalize_ckpt.mappings.files import NAMED_TEMPLATES, PROCESSOR_TEMPLATE, SETTINGS, TEMPLATE
from normalize_ckpt.model import Config, Model, Source
from normalize_ckpt.paths import expanded

KEY = "chat_template"
HOLDERS = (SETTINGS, PROCESSOR_TEMPLATE, "processor_config.json")  # JSON files that may have KEY
LARGEST = 1 << 20  # fifty times the longest published templates
GIVE_ONE = "give --chat-template a Jinja file in UTF-8, or a JSON file with a chat_template"


def replace_templates(model: Model, typed: str) -> None:
    """Loaders differ in where they look first, so no other template may stay."""
    path = expanded(typed)
    if not path.is_file():
        message = f"the chat template {path} {'is not a file' if path.exists() else 'is missing'}"
        raise InputError(message, GIVE_ONE, "file-missing", [path.name])
    model.sources.append(Source.of("chat-template", path, [path]))
    template = _read_given(path)
    model.files = {n: file for n, file in model.files.items() if not n.startswith(NAMED_TEMPLATES)}
    model.files[TEMPLATE] = template.encode(errors="replace")
    for name in HOLDERS:
        if KEY in (holder := object_in(model.files, name)):
            model.files[name] = json_bytes(holder | {KEY: template})
    model.log.withdraw("template-needs-parts")
    model.log.note("template-replaced", f"used {path.name} as the chat template", [TEMPLATE])


def _read_given(path: Path) -> str:
    try:
        if path.suffix == ".json":
            template = read_object(path).get(KEY)
        else:
            with path.open("rb") as file:
                data = file.read(LARGEST + 1)
            template = data.decode(json.detect_encoding(data)) if len(data) <= LARGEST else None
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else f"byte {error.start} is not UTF-8"
        message = f"the chat template {path} cannot be read: {why}"
        raise InputError(message, GIVE_ONE, "template-unreadable", [path.name]) from error
    if not isinstance(template, str) or not template.strip():
        message = f"{path} does not hold a chat template"
        raise InputError(message, GIVE_ONE, "template-unreadable", [path.name])
    return template


def copy_template(model: Model, settings: Config, template: str) -> None:
    if TEMPLATE not in model.files or SETTINGS not in model.files:
        return
    if (old := settings.get(KEY)) == template or isinstance(old, list):
        return
    if not any(name.startswith(NAMED_TEMPLATES) for name in model.files):
        settings[KEY] = template
        wrong = f"the chat template is only in {TEMPLATE}, which older transformers do not read"
        model.log.repair("template-copied", wrong, f"copied {TEMPLATE} into {SETTINGS}", [TEMPLATE])


def require_valid_templates(model: Model) -> None:
    judged: list[Any] = []
    for place, template in _templates(model):
        if template not in judged and (why := _why_invalid(template)):
            wrong = f"the chat template in {place} does not parse, so chat requests fail: {why}"
            fix = "pass a corrected one to convert as --chat-template FILE"
            model.log.refuse_unless_allowed("template-invalid", wrong, fix, [place])
        judged.append(template)


def template_text(model: Model) -> str:
    """Of all its templates, since one for tools may be kept apart."""
    texts = (template for _, template in _templates(model) if isinstance(template, str))
    return "".join(texts)


def _templates(model: Model) -> Iterator[tuple[str, Any]]:
    """Each that a loader would use, with its place. Jinja files outrank the settings' templates."""
    named = (n for n in model.files if n.startswith(NAMED_TEMPLATES) and n.endswith(".jinja"))
    files = [*model.files.keys() & {TEMPLATE}, *named]
    for name in files:
        data = file if isinstance(file := model.files[name], bytes) else file.read_bytes()
        yield name, data.decode(errors="surrogateescape")
    for name in (name for name in HOLDERS if name != SETTINGS or not files):
        held = object_in(model.files, name).get(KEY)
        if isinstance(held, list) and all(isinstance(entry, dict) for entry in held):
            held = {str(entry.get("name")): entry.get("template") for entry in held}
        if isinstance(held, dict):
            yield from ((f"{name} ({label})", template) for label, template in held.items())
        elif held is not None:
            yield name, held


def _why_invalid(template: Any) -> str | None:
    from normalize_ckpt.formats.jinja import why_invalid

    if not isinstance(template, str):
        return "it is not text"
    if template.encode(errors="replace").decode() != template:
        return "it is not UTF-8"
    return why_invalid(template) if len(template) <= LARGEST else "it is longer than 1 MiB"
