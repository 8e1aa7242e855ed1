"""How vLLM's MoE layer names and rounds its experts, which changes from series to series."""

from collections.abc import Mapping

from normalize_ckpt.dtypes import DType
from normalize_ckpt.mappings.architectures import Settings
from normalize_ckpt.mappings.vllm.model_class import (
    OLDEST_LAYOUT,
    ModelClass,
    Renames,
    Series,
    latest,
    unrounded,
)


def _for_sm100(settings: Settings, gpu: str, dtype: DType) -> int:
    """FlashInfer's TensorRT kernel is chosen only on 10.x, and for some kinds of routing."""
    sigmoid = settings.get("scoring_func") == "sigmoid"
    biased = settings.get("topk_method") == "noaux_tc"
    known = (sigmoid or not biased) if settings.get("norm_topk_prob") else sigmoid and not biased
    return 128 if gpu in ("sm100", "sm103") and known else 1


def for_sm90_too(settings: Settings, gpu: str, dtype: DType) -> int:
    return 32 if gpu == "sm90" and dtype is not DType.F32 else _for_sm100(settings, gpu, dtype)


ROUNDINGS = {OLDEST_LAYOUT: unrounded, (0, 31): _for_sm100, (0, 35): for_sm90_too}
ROUTED = (r"\.experts\.(w13|w2)_", r".experts.routed_experts.\1_")
ROUTER = (r"mlp\.gate\.", "mlp.experts.gate.")
RUNNERS_ROUTER = (r"mlp\.gate\.weight", "mlp.experts.runner.gate.weight")
SHARED = "mlp.experts._shared_experts._layer."
SHARED_EXPERT = (r"\.shared_experts?\.", ".experts._shared_experts._layer.")
ROUTERS_BIAS = (r"gate\.e_score", "experts.e_score")
ROUTED_BIAS = (r"gate\.e_score", "experts.routed_experts.e_score")
STACKS: Renames = (
    (r"\.experts\.gate_up_proj(?!\.)", ".experts.w13_weight"),
    (r"\.experts\.down_proj(?!\.)", ".experts.w2_weight"),
)
# A tensor with two names is stored under the first. These are the ways in which classes share a
# router, its bias and a shared expert with the MoE layer.
Names = Mapping[Series, Renames]
ONLY_EXPERTS: Names = {(0, 24): (ROUTED,)}
WITH_ROUTER: Names = {(0, 21): (RUNNERS_ROUTER,), (0, 24): (ROUTED, ROUTER, SHARED_EXPERT)}
WITH_BIAS: Names = {OLDEST_LAYOUT: (ROUTERS_BIAS,), (0, 24): (ROUTED, ROUTED_BIAS, SHARED_EXPERT)}
WITH_BOTH: Names = {
    **WITH_ROUTER,
    OLDEST_LAYOUT: (ROUTERS_BIAS,),
    (0, 21): (ROUTERS_BIAS, RUNNERS_ROUTER),
}


def moe(
    model_class: ModelClass | Mapping[Series, ModelClass | None], names: Names
) -> dict[Series, ModelClass | None]:
    """With each series' rounding, and the `names` that it adds."""
    classes = {OLDEST_LAYOUT: model_class} if isinstance(model_class, ModelClass) else model_class
    names = {OLDEST_LAYOUT: (), **names}

    def of(series: Series) -> ModelClass | None:
        own, rounding = latest(classes, series), latest(ROUNDINGS, series)
        return own and own.renaming(*latest(names, series))._replace(rounding=rounding)

    return {series: of(series) for series in sorted({*classes, *names, *ROUNDINGS})}
