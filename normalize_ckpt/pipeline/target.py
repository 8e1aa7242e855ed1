"""What the engine will take: the layout, the TP size, and the command that serves the result."""

import shlex
from pathlib import Path

from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings import vllm
from normalize_ckpt.mappings.architectures import FAMILIES, Axis, architecture_of
from normalize_ckpt.mappings.engine import Engine
from normalize_ckpt.mappings.names import is_pooled
from normalize_ckpt.model import Model
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.pipeline.options import Options

SERVE_FILE = "vllm.yaml"
LARGEST_LISTED_TP = 64
# Engine flags by name, as vllm.yaml has them.
Flags = dict[str, str | int]


class NoRanksError(Exception):
    """Why rank files cannot be written safely."""

    def __init__(self, why: str, fix: str = "use --layout hf") -> None:
        self.why, self.fix = why, fix


def wants_ranks(options: Options) -> bool:
    return options.layout == "ranks" or (not options.layout and options.parallel.size > 1)


def fall_back(model: Model, options: Options, error: NoRanksError) -> None:
    if options.layout:
        raise InputError(f"{model.path} cannot become rank files: {error.why}", error.fix) from None
    model.warn("layout-fallback", f"chose the hf layout, which vLLM splits itself: {error.why}")


def require_splittable(model: Model, engine: Engine) -> None:
    """By a table or by a trace."""
    if engine.version[:2] < vllm.OLDEST:
        raise NoRanksError(f"the rank layout of vLLM before {_series(vllm.OLDEST)} is not known")
    if model.packed:
        raise NoRanksError("it is quantized, and --dequantize was not given")
    if is_pooled(model):
        raise NoRanksError("it is an embedding model, for which vLLM builds another class")


def has_table(model: Model, engine: Engine) -> bool:
    return model.architecture in FAMILIES and engine.version[:2] <= vllm.NEWEST


def require_table(model: Model, engine: Engine) -> None:
    if not (family := FAMILIES.get(model.architecture or "")):
        what = model.architecture or "a config without architectures"
        fix = "pass --engine-python with the python that has your vLLM, or use --layout hf"
        raise NoRanksError(f"no rank layout is known for {what} without --engine-python", fix)
    absent = vllm.ABSENT.get(family.model_type, ())
    if names := [name for name in model.weights if name.endswith(absent)]:
        raise NoRanksError(f"vLLM's {model.architecture} has no place for {some(names)}")
    if engine.version[:2] > vllm.NEWEST:
        message = f"{engine} is newer than any known; the rank files are for {_series(vllm.NEWEST)}"
        model.warn("engine-newer", message)


def _series(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


def require_divisible(model: Model, tp: int) -> None:
    axes = _axes(model) if tp > 1 else {}
    if bad := vllm.indivisible(axes, tp):
        sizes = list(map(str, valid_sizes(model)))
        raise InputError(
            f"{model.path}: TP {tp} does not divide its {bad[0].units} {bad[0].noun}",
            f"use --tp {' or '.join(filter(None, (', '.join(sizes[:-1]), sizes[-1])))}",
            "tp-indivisible",
            [bad[0].noun],
        )


def valid_sizes(model: Model) -> tuple[int, ...]:
    """None, if the config does not tell."""
    axes, sizes = _axes(model), range(1, LARGEST_LISTED_TP + 1)
    return tuple(tp for tp in sizes if axes and not vllm.indivisible(axes, tp))


def bytes_per_gpu(model: Model, tp: int) -> int:
    """Of weights. Without a table it is an even share of what is stored."""
    if not model.packed and (architecture := architecture_of(model)):
        dtype = model.declared_dtype or model.stored_dtype or DType.BF16
        dtype = DType.BF16 if dtype is DType.F32 else dtype  # vLLM halves it unless told not to
        layout = vllm.rank_layout(architecture, 0, tp, dtype, bool(model.tie))
        return sum(slot.nbytes for slot in layout.values())
    return sum(weight.nbytes for weight in model.distinct_weights.values()) // tp


def _axes(model: Model) -> dict[str, Axis]:
    """Without a table, only the rules that vLLM applies to every model can be checked."""
    if architecture := architecture_of(model):
        return architecture.axes
    heads = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
    keys = {"q": heads[::-1], "kv": ("multi_query_group_num", "num_key_value_heads")}
    nouns = {"q": "attention heads", "kv": "key/value heads"}
    found = ((axis, model.text_config.get(key)) for axis in keys for key in keys[axis])
    return {axis: Axis(n, 1, nouns[axis]) for axis, n in found if isinstance(n, int) and n > 0}


def parallel_flags(parallel: Parallel) -> Flags:
    flags: Flags = {"tensor-parallel-size": parallel.tp}
    if parallel.pp > 1:
        flags["pipeline-parallel-size"] = parallel.pp
    if parallel.ep:
        flags["enable-expert-parallel"] = True
    return flags


def serve_flags(model: Model, layout: str, options: Options) -> Flags:
    flags = parallel_flags(options.parallel)
    if layout == "ranks":
        flags["load-format"] = "sharded_state"
    if (layout == "ranks" or options.dtype) and model.declared_dtype:
        flags["dtype"] = model.declared_dtype.label
    return flags


def serve_file(flags: Flags) -> bytes:
    return "".join(f"{name}: {str(value).lower()}\n" for name, value in flags.items()).encode()


def serve_command(folder: Path, flags: Flags, remote_code: bool) -> str:
    """Trusting remote code is left to whoever types this, so vllm.yaml never does."""
    pairs = ([f"--{name}"] + [str(value)] * (value is not True) for name, value in flags.items())
    words = [word for pair in pairs for word in pair]
    trust = ["--trust-remote-code"] * remote_code
    return shlex.join(["vllm", "serve", str(folder), *words, *trust])
