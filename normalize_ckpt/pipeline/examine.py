"""A source held against a target. `check` and `convert` share this, so they cannot disagree."""

import sys
from importlib.util import find_spec

from normalize_ckpt.converters.load import Loaded, load_model
from normalize_ckpt.errors import UsageError
from normalize_ckpt.mappings.engine import Engine, Version, parse_version
from normalize_ckpt.pipeline import compatibility, target
from normalize_ckpt.pipeline.compare import same_values
from normalize_ckpt.pipeline.options import Options


def engine_of(options: Options) -> Engine:
    """The one asked for, else the one installed beside us, else the newest known."""
    version = options.engine_version
    if options.engine_python:
        version = _version_for(options.engine_python, options)
    version = version or _version_beside()
    return Engine(version) if version else Engine(guessed=True)


def python_with(engine: Engine, options: Options) -> str | None:
    """An interpreter that has this engine."""
    return options.engine_python or (
        sys.executable if _version_beside() == engine.version else None
    )


def _version_beside() -> Version | None:
    if not find_spec("vllm"):
        return None
    from importlib import metadata

    return parse_version(next((found.version for found in metadata.distributions(name="vllm")), ""))


def _version_for(python: str, options: Options) -> Version | None:
    from normalize_ckpt.pipeline.probing import find_install

    if options.target != "vllm":
        raise UsageError("--engine-python means nothing to --target hf", "use --target vllm")
    label = find_install(python).versions["vllm"]
    if options.engine_version not in (None, version := parse_version(label)):
        message = f"{python} has vLLM {label}, which is not what --engine-version says"
        raise UsageError(message, "leave out --engine-version")
    return version


def examine(source: str, options: Options, engine: Engine) -> Loaded:
    loaded = load_model(source, options.request, same_values)
    model = loaded.model
    if options.target == "vllm" and (model.config or model.weights):
        for rule in compatibility.RULES:
            with model.refusals.kept():
                rule(model, options, engine)
        with model.refusals.kept():
            target.require_divisible(model, options.parallel, engine)
    return loaded
