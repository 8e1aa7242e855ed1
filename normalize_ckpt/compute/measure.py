"""Measures what rounding does: how much it leaves of an adapter's change, and what it adds."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from normalize_ckpt.compute.bands import BandReader, naming_tensor, numbers
from normalize_ckpt.diagnostics import Diagnostics, Tally
from normalize_ckpt.dtypes import DType
from normalize_ckpt.kernels.device import Floats
from normalize_ckpt.model import Model
from normalize_ckpt.report import Merge, Rounding
from normalize_ckpt.tensors import Stored, Tensor, cast, reshaped

SAMPLED_WEIGHTS = 29  # a prime, so as not to land on the same projection of each layer
SAMPLED_VALUES = 1 << 14
ENOUGH = 0.5  # below this, rounding has put more noise than signal into the change
MOSTLY = (
    0.75  # of a change that quantized weights must keep; they keep all unless something is amiss
)


def measure_merge(model: Model) -> Merge | None:
    if not (names := list(model.unmerged)):
        return None
    with closing(BandReader()) as band_reader, np.errstate(all="ignore"):
        samples = []
        for name in _picks(names):
            with naming_tensor(model, name):
                merged = model.unpadded.get(name, model.weights[name])
                samples.append([_sample(band_reader, w) for w in (model.unmerged[name], merged)])
        both = np.concatenate(samples, axis=1)
        both = both.compress(np.isfinite(both).all(0), axis=1)
        if not both.size:  # the scan of the values will say why
            return None
        change = both[1] - both[0]
        if not change.any():
            return _idle(model)

        def survived(dtype: DType) -> float:
            before, after = _rounded(both, dtype)
            return max(0.0, 1 - _norm(after - before - change) / _norm(change))

        dtype = model.weights[names[0]].dtype
        if (kept := survived(dtype)) < ENOUGH:
            better = DType.F16 if survived(DType.F16) >= ENOUGH else DType.F32
            model.log.warn(
                "delta-rounded-away",
                f"only {kept:.0%} of the adapter's change survives rounding to {dtype.label}; "
                f"--dtype {better.label} would keep {survived(better):.0%}",
            )
    relative = _norm(change) / (_norm(both[0]) or 1)
    return Merge(len(names), _figure(relative), round(kept, 3))


def measure_quantized_merge(
    model: Model, names: Sequence[str], rounded: Callable[[Tensor], Tensor], height: int
) -> Merge | None:
    """These weights will be `rounded` to nearest, in blocks of so many rows.

    That keeps a small change on average, unless the base lies on the levels already.
    """
    samples = []
    with closing(BandReader()) as band_reader, np.errstate(all="ignore"):
        for name in _picks(names):
            rows, columns = model.weights[name].shape
            shape = min(rows, height * -(-SAMPLED_VALUES // (height * columns))), columns
            pair = [reshaped(w[name], shape) for w in (model.unmerged, model.weights)]
            if not np.isfinite(own := [_sample(band_reader, w, w.size) for w in pair]).all():
                return None  # quantizing will say why
            with naming_tensor(model, name):
                for weight in map(rounded, pair):
                    with closing(BandReader()) as fresh:
                        own.append(_sample(fresh, weight, weight.size))
            samples.append(own)
    before, after, old, new = np.concatenate(samples, axis=1)
    if not (size := _norm(change := after - before)):
        return _idle(model)
    kept = float(np.dot(new - old, change.astype(np.float64))) / size**2
    doubt = 3 * _norm((new - old - kept * change) * change) / size**2
    if kept + doubt < MOSTLY:
        model.log.refuse_unless_allowed(
            "delta-quantized-away",
            f"{model.path} was quantized before, so rounding it to nearest again would keep only "
            f"{max(kept, 0):.0%} of the adapter's change",
            "use --quantize keep with the quantized base, or merge into the unquantized original",
        )
    relative = _figure(size / (_norm(before) or 1))
    return Merge(len(model.unmerged), relative, round(min(max(kept, 0), 1), 2))


def measure_rounding(tallies: Iterable[Tally], log: Diagnostics) -> Rounding | None:
    """From what the encoders summed as they ran."""
    sums: dict[str, Any] = {}
    for name, *own in tallies:
        name = name.partition(" ")[0]  # an expert's number may follow
        sums[name] = sums.get(name, 0) + np.array(own)
    if not sums:
        return None
    errors = {name: np.sqrt(own[2] / (own[1] or 1)) for name, own in sorted(sums.items())}
    worst = max(errors, key=errors.__getitem__)
    total = Tally("", *np.sum([sums[name] for name in errors], axis=0))
    if not total.change:
        return Rounding(worst, _figure(errors[worst]))
    kept = 1 + total.along / total.change
    noise = np.sqrt(max(0, total.error / total.change - (kept - 1) ** 2))
    if kept + 3 * noise / np.sqrt(total.values) < MOSTLY:
        message = f"only {kept:.0%} of the adapter's change is within reach of the base's scales"
        log.warn("delta-rounded-away", f"{message}; --dequantize would keep all of it")
    figures = errors[worst], kept, noise, total.clipped / total.values
    return Rounding(worst, *map(_figure, figures))


def _figure(number: float) -> float:
    return float(f"{number:.3g}")


def _picks(names: Sequence[str]) -> Iterable[str]:
    return dict.fromkeys(names[i * len(names) // SAMPLED_WEIGHTS] for i in range(SAMPLED_WEIGHTS))


def _idle(model: Model) -> Merge:
    model.log.warn("merge-idle", "the adapter changes none of the values that were sampled")
    return Merge(len(model.unmerged), 0.0, 1.0)


def _sample(band_reader: BandReader, weight: Tensor, most: int = SAMPLED_VALUES) -> Floats:
    """Values from the middle, in float32 and not yet rounded."""
    exact = weight if isinstance(weight, Stored) else cast(weight, DType.F32)
    size = min(weight.size, most)
    out = np.empty(size * exact.dtype.size, np.uint8)
    data = band_reader.fill(exact, (weight.size - size) // 2, out)
    return numbers(data, exact.dtype).astype(np.float32)


def _rounded(values: Floats, dtype: DType) -> Floats:
    """In numpy, since compiling a kernel would delay the job."""
    if dtype is not DType.BF16:
        return values.astype(dtype.label).astype(np.float32)
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)


def _norm(values: Floats) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).sum()))
