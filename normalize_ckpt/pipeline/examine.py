"""A source held against a target. `check` and `convert` share this, so they cannot disagree."""

import sys
from importlib.util import find_spec

from normalize_ckpt.converters.load import Loaded, load_model
from normalize_ckpt.engines import sglang
from normalize_ckpt.engines.vllm import rules
from normalize_ckpt.errors import UsageError
from normalize_ckpt.mappings.release import KNOWN_RELEASES, Release, Version, parse_version
from normalize_ckpt.options import Options
from normalize_ckpt.pipeline.fit_tp import fit_to_parallel

RULES = {"vllm": rules.RULES, "sglang": sglang.RULES}


def release_of(options: Options) -> Release:
    """The one asked for, else the one installed beside us, else the newest known."""
    version = options.engine_version
    if options.engine_python:
        version = _version_for(options.engine_python, options)
    server = options.server
    version = version or _version_beside(server.name)
    return Release(version or server.release or KNOWN_RELEASES[-1], not version, server.name)


def python_with(release: Release, options: Options) -> str | None:
    """An interpreter that has this engine."""
    return options.engine_python or (
        sys.executable if _version_beside(release.name) == release.version else None
    )


def _version_beside(name: str) -> Version | None:
    if not find_spec(name):
        return None
    from importlib import metadata

    return parse_version(next((found.version for found in metadata.distributions(name=name)), ""))


def _version_for(python: str, options: Options) -> Version | None:
    from normalize_ckpt.engines.vllm.probe_client import find_install

    label = find_install(python).versions["vllm"]
    if options.engine_version not in (None, version := parse_version(label)):
        message = f"{python} has vLLM {label}, which is not what --engine-version says"
        raise UsageError(message, "leave out --engine-version")
    return version


def examine(source: str, options: Options, release: Release) -> Loaded:
    loaded = load_model(source, options.request)
    model = loaded.model
    if options.target in RULES and (model.config or model.weights):
        for rule in RULES[options.target]:
            with model.log.refusals.kept():
                rule(model, options, release)
        with model.log.refusals.kept():
            loaded = loaded._replace(model=fit_to_parallel(model, options, release))
    return loaded
