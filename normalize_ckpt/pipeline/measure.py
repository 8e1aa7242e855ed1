"""Shows that a merge took: how large the change is, and how much of it rounding leaves."""

from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.dtypes import DType
from normalize_ckpt.kernels.device import Floats
from normalize_ckpt.model import Model
from normalize_ckpt.pipeline.evaluate import Evaluator
from normalize_ckpt.pipeline.execute import blaming
from normalize_ckpt.report import Merge
from normalize_ckpt.tensors import Computed, cast, constant, recipes

SAMPLED_WEIGHTS, SAMPLED_ROWS = 29, 8  # a prime, so as not to land on one projection of each layer
ENOUGH = 0.5  # below this, rounding has put more noise than signal into the change


def measure_merge(model: Model) -> Merge | None:
    changed = [(n, r) for n, weight in model.weights.items() for r in recipes(weight) if r.deltas]
    if not changed:
        return None
    picks = sorted({i * len(changed) // SAMPLED_WEIGHTS for i in range(SAMPLED_WEIGHTS)})
    samples = []
    with closing(Evaluator()) as evaluator, np.errstate(all="ignore"):
        for name, recipe in (changed[i] for i in picks):
            with blaming(model, name):
                samples.append(
                    [_sample(evaluator, replace(recipe, deltas=d)) for d in ((), recipe.deltas)]
                )
        both = np.concatenate(samples, axis=1)
        both = both[:, np.isfinite(both).all(0)]
        change = both[1] - both[0]

        def survived(dtype: DType) -> float:
            before, after = _rounded(evaluator, both, dtype)
            lost = _length(after - before - change)
            return max(0.0, 1 - lost / _length(change)) if change.any() else 1.0

        dtype = changed[0][1].dtype
        if (kept := survived(dtype)) < ENOUGH:
            better = DType.F16 if survived(DType.F16) >= ENOUGH else DType.F32
            model.warn(
                "delta-rounded-away",
                f"only {kept:.0%} of the adapter's change survives rounding to {dtype.label}; "
                f"--dtype {better.label} would keep {survived(better):.0%}",
            )
    relative = _length(change) / (_length(both[0]) or 1)
    return Merge(len({name for name, _ in changed}), float(f"{relative:.3g}"), round(kept, 3))


def _sample(evaluator: Evaluator, recipe: Computed) -> Floats:
    """A few rows from the middle, in float32."""
    exact, row = replace(recipe, dtype=DType.F32), recipe.size // recipe.shape[0]
    start = recipe.shape[0] // 2 * row
    stop = min(recipe.size, start + SAMPLED_ROWS * row)
    return evaluator.read(exact, start, stop).view(np.float32).copy()


def _rounded(evaluator: Evaluator, values: Floats, dtype: DType) -> Floats:
    if dtype is not DType.BF16:
        return values.astype(dtype.label).astype(np.float32)
    short = cast(
        constant(DType.F32, values.shape, values.tobytes()), dtype
    )  # numpy has no bfloat16
    bits = evaluator.read(short, 0, short.size).view(np.uint16)
    return (bits.astype(np.uint32) << 16).view(np.float32).reshape(values.shape)


def _length(values: NDArray[np.floating]) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).sum()))
