"""How much of the machine a job takes: threads, memory, and perhaps a GPU."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.buckets.ahead import AHEAD_BYTES
from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.compute.bands.computed import PANEL_BYTES
from normalize_ckpt.compute.bands.gathered import MATRIX_BYTES
from normalize_ckpt.compute.encoding import SCALE_BYTES
from normalize_ckpt.compute.limits import usable_cores, usable_descriptors
from normalize_ckpt.errors import EnvironmentFailure, UsageError
from normalize_ckpt.extras import require_extra
from normalize_ckpt.formats.stored import MOST_OPEN, Tap
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.kernels.device import Device
from normalize_ckpt.kernels.formulas import FORMULAS, TRANSPOSED
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.sizes import show_size
from normalize_ckpt.tensors import (
    Computed,
    Encoding,
    Gathered,
    Packed,
    Tensor,
    encodings,
    recipe,
    recipes,
)

PROCESS_BYTES, SMALL_PLAN_BYTES = 150_000_000, 10_000_000  # Python, numpy, LLVM and a small plan
OBJECT_BYTES = 128  # what each of a plan's takes, with its share of the tables that writing builds
BYTES_FOR_A_CORE = 48_000_000  # of buffers; a core gets a second thread only within this
TRANSIT_BYTES = 270_000_000  # on their way from and to buckets, unless a flag allows more
HELD_AHEAD_BYTES = AHEAD_BYTES * 3 // 2
BANDS_IN_FLIGHT = 8  # a thread's buffers, as multiples of a band: input, float32 steps, output
# Seconds that one core takes for a value, from `make bench`. A merge adds RANK_COST for each rank.
FLAT_COST, TRANSPOSED_COST, RANK_COST = 0.3e-9, 1.3e-9, 0.023e-9
GPU_START_SECONDS = 8.0  # importing torch, creating a context and loading the kernels


class Resources(NamedTuple):
    device: str
    make_device: Callable[[], Device[Any]]
    threads: int
    cores: int = 1
    tap: Tap | None = None  # for all that the threads read


def cpu_seconds(recipe: Computed) -> float:
    packed = recipe.source if isinstance(recipe.source, Packed) else None
    formula = FORMULAS.get(packed.codec.name) if packed else None
    cost = TRANSPOSED_COST if formula and formula.run == TRANSPOSED else FLAT_COST
    return recipe.size * (cost + RANK_COST * sum(delta.down.shape[0] for delta in recipe.deltas))


def choose_resources(
    model: Model, options: Options, tasks: Sequence[PartTask], upload_bytes: int, objects: int
) -> Resources:
    """`upload_bytes` are what each thread holds for the destination. The plan has `objects`."""
    coded = [each for weight in model.weights.values() for each in encodings(weight)]
    operands = [operand for each in coded for operand in each.operands]
    work = [each for weight in model.weights.values() for each in recipes(weight)]
    work += map(recipe, operands)
    cores = usable_cores()
    # Two for each core: while some wait for the disk, others hash.
    threads = min(len(tasks), options.threads or 2 * cores)
    threads = max(1, min(threads, usable_descriptors() // (options.tp + MOST_OPEN + 1)))
    gpu_pays_off = sum(map(cpu_seconds, work)) / min(cores, threads) > GPU_START_SECONDS
    make_device: Callable[[], Device[Any]]
    device, make_device = "cpu", Cpu
    if options.device.startswith("cuda"):
        device, make_device = _gpu(int(options.device.partition(":")[2] or 0))
    elif options.device == "auto" and gpu_pays_off and not options.ray and _has_driver():
        with suppress(EnvironmentFailure):
            device, make_device = _gpu(0)
    band_bytes = make_device().band_bytes if options.max_memory else Cpu.band_bytes
    each = _buffer_bytes(work, band_bytes) + _matrix_bytes(model, tasks, operands)
    each += max((_encoding_bytes(own, band_bytes) for own in coded), default=0)
    fetches = any(isinstance(source.path, BucketPath) for source in model.sources)
    if (in_transit := upload_bytes + HELD_AHEAD_BYTES * fetches) and not options.threads:
        threads = min(threads, max(1, (options.max_memory or TRANSIT_BYTES) // in_transit))
    if options.max_memory:
        fixed = PROCESS_BYTES + max(0, objects * OBJECT_BYTES - SMALL_PLAN_BYTES)
        threads = min(threads, _affordable(fixed, each + in_transit, options.max_memory))
    elif not options.threads and not in_transit:
        threads = min(threads, max(cores, cores * BYTES_FOR_A_CORE // each))
    return Resources(device, make_device, threads, min(cores, options.threads or cores))


def _buffer_bytes(work: list[Computed], band_bytes: int) -> int:
    def needs(recipe: Computed) -> int:
        parts = recipe.source.components if isinstance(recipe.source, Packed) else ()
        panels = sum(min(PANEL_BYTES, part.tensor.nbytes) for part in parts if part.by_column)
        factors = 3 * sum(delta.down.nbytes for delta in recipe.deltas)
        return BANDS_IN_FLIGHT * max(band_bytes, 2 * recipe.granule) + panels + factors

    return max(map(needs, work), default=BANDS_IN_FLIGHT * band_bytes)


def _encoding_bytes(encoding: Encoding, band_bytes: int) -> int:
    """A band of each operand, room for the codes, and the scales that wait for their turn."""
    band = max(band_bytes, 4 * encoding.granule)
    return (len(encoding.operands) + 3) * band + SCALE_BYTES * bool(encoding.scaling)


def _matrix_bytes(model: Model, tasks: Sequence[PartTask], operands: list[Tensor]) -> int:
    """The largest that a layout transposes, or a weight itself."""
    slots = (slot for task in tasks for slot in next(iter(task.files.values())).values())
    firsts = (first for slot in slots for first in islice(slot.pieces, 1))
    turned = [model.weights[name] for name, piece in firsts if piece.transposes()]
    gathered = (w for w in (*model.weights.values(), *operands) if isinstance(w, Gathered))
    turned += (source for w in gathered for source, piece in w.pieces[:1] if piece.transposes())
    return min(MATRIX_BYTES, max((matrix.nbytes for matrix in turned), default=0))


def _affordable(fixed: int, each: int, budget: int) -> int:
    if budget < fixed + each:
        enough = show_size(round(fixed + each + 10_000_000, -7))
        raise UsageError(
            f"--max-memory is too small: this job needs {enough}", "raise it, or leave it out"
        )
    return (budget - fixed) // each


def _has_driver() -> bool:
    """Asking torch would cost seconds on every machine without a GPU."""
    return any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg"))


def _gpu(index: int) -> tuple[str, Callable[[], Device[Any]]]:
    require_extra("cuda", "--device cuda")
    try:
        from normalize_ckpt.kernels import cuda

        why = cuda.unusable(index)
    except (ImportError, OSError) as error:
        why = str(error)
    if why:
        raise EnvironmentFailure(f"cuda:{index} cannot be used: {why}", "run with --device cpu")
    return f"cuda:{index}", partial(cuda.CheckedCuda, index, set())
