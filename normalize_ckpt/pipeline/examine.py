"""A source held against a target. `check` and `convert` share this, so they cannot disagree."""

from importlib.util import find_spec

from normalize_ckpt.converters.load import Loaded, load_model
from normalize_ckpt.mappings.engine import Engine, parse_version
from normalize_ckpt.pipeline import compatibility, target
from normalize_ckpt.pipeline.compare import same_values
from normalize_ckpt.pipeline.options import Options


def engine_of(options: Options) -> Engine:
    """The one asked for, else the one installed beside us, else the newest known."""
    version = options.engine_version
    if not version and find_spec("vllm"):
        from importlib import metadata

        installed = (found.version for found in metadata.distributions(name="vllm"))
        version = parse_version(next(installed, ""))
    return Engine(version) if version else Engine()


def examine(source: str, options: Options, engine: Engine) -> Loaded:
    loaded = load_model(source, options.request, same_values)
    model = loaded.model
    if options.target == "vllm" and (model.config or model.weights):
        for rule in compatibility.RULES:
            with model.refusals.kept():
                rule(model, options, engine)
        with model.refusals.kept():
            target.require_divisible(model, options.tp)
    return loaded
