"""The rules that hold for any engine."""

from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.release import Release
from normalize_ckpt.mappings.vllm.releases import WITHOUT_FLOAT16
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options


def _named(model: Model, options: Options, release: Release) -> None:
    if not model.architecture:
        fix = "add the name of the model's class in transformers"
        model.log.unrepairable(
            "architecture-missing", "the config has no architectures", fix, ["architectures"]
        )


def _float16(model: Model, options: Options, release: Release) -> None:
    """It is their activations that overflow, so no weight shows it."""
    if model.model_type not in WITHOUT_FLOAT16:
        return
    message = f"{model.model_type} overflows in float16, and then answers with nothing or noise"
    if options.dtype is DType.F16:
        raise InputError(f"{model.path}: {message}", "use --dtype bfloat16", "float16-unstable")
    if (options.dtype or model.declared_dtype) is DType.F16:
        fix = "serve or convert it with --dtype bfloat16"
        if release.has(WITHOUT_FLOAT16, model.model_type):  # it chooses another dtype by itself
            model.log.warn("float16-unstable", f"{message}; {fix}", ["dtype"])
        else:
            model.log.unrepairable("float16-unstable", message, fix, ["dtype"])


FOR_ANY_ENGINE = (_named, _float16)
