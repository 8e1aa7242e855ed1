"""Loads a source and applies an engine's rules, for `check` and `convert` alike, so they agree."""

from normalize_ckpt.converters.load import load_model
from normalize_ckpt.converters.repairs.overrides import require_settings_held
from normalize_ckpt.engines.base import Engine
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.pipeline.fit_tp import fit_to_parallel
from normalize_ckpt.pipeline.quantize import offering_other_schemes, quantize_model


def examine(source: str, options: Options, engine: Engine) -> Model:
    model = load_model(source, options.request).model
    plain = None
    if options.scheme and not model.log.refusals:
        with model.log.refusals.kept():
            plain = model.draft()
            quantize_model(model, options.scheme, options, engine)
    if model.config or model.weights:
        for rule in engine.rules():
            with model.log.refusals.kept():
                rule(model, options)
    require_settings_held(model)
    if engine.launch and (model.config or model.weights):
        with model.log.refusals.kept(), offering_other_schemes(plain, options, engine):
            model = fit_to_parallel(model, options, engine)
    return model
