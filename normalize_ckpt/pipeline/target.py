"""What the engine will take: the layout, the TP size, and the command that serves the result."""

import shlex
from importlib.util import find_spec
from pathlib import Path

from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings import vllm
from normalize_ckpt.mappings.architectures import FAMILIES, Axis, architecture_of
from normalize_ckpt.model import Model
from normalize_ckpt.pipeline.options import Options, parse_version

SERVE_FILE = "vllm.yaml"
LARGEST_LISTED_TP = 64
# Engine flags by name, as vllm.yaml has them.
Flags = dict[str, str | int]


def engine_version(options: Options) -> vllm.Version:
    if not options.engine_version and find_spec("vllm"):
        from importlib import metadata

        installed = (found.version for found in metadata.distributions(name="vllm"))
        return parse_version(next(installed, "")) or vllm.NEWEST
    return options.engine_version or vllm.NEWEST


def show_version(version: vllm.Version) -> str:
    return ".".join(map(str, version))


def choose_layout(model: Model, options: Options, version: vllm.Version) -> str:
    if options.layout == "hf" or (not options.layout and options.tp == 1):
        return "hf"
    if why := _obstacle(model, version):
        if options.layout:
            raise InputError(f"{model.path} cannot become rank files: {why}", "use --layout hf")
        model.warn("layout-fallback", f"wrote the hf layout, which vLLM splits itself: {why}")
        return "hf"
    if version > vllm.NEWEST:
        message = f"vLLM {show_version(version)} is newer than any known"
        model.warn("engine-newer", f"{message}; the rank files are for {show_version(vllm.NEWEST)}")
    return "ranks"


def _obstacle(model: Model, version: vllm.Version) -> str | None:
    if version < vllm.OLDEST:
        return f"the rank layout of vLLM before {show_version(vllm.OLDEST)} is not known"
    if model.packed:
        return "it is quantized, and --dequantize was not given"
    if not (family := FAMILIES.get(model.architecture or "")):
        return (
            f"no rank layout is known for {model.architecture or 'a config without architectures'}"
        )
    absent = vllm.ABSENT.get(family.model_type, ())
    if names := [name for name in model.weights if name.endswith(absent)]:
        return f"vLLM's {model.architecture} has no place for {some(names)}"
    return None


def require_divisible(model: Model, tp: int) -> None:
    axes = _axes(model) if tp > 1 else {}
    if bad := vllm.indivisible(axes, tp):
        sizes = [str(n) for n in range(1, LARGEST_LISTED_TP + 1) if not vllm.indivisible(axes, n)]
        raise InputError(
            f"{model.path}: TP {tp} does not divide its {bad[0].units} {bad[0].noun}",
            f"use --tp {' or '.join(filter(None, (', '.join(sizes[:-1]), sizes[-1])))}",
        )


def _axes(model: Model) -> dict[str, Axis]:
    """Without a table, only the rules that vLLM applies to every model can be checked."""
    if architecture := architecture_of(model):
        return architecture.axes
    keys = {"q": ("num_attention_heads", "n_head"), "kv": ("num_key_value_heads",)}
    nouns = {"q": "attention heads", "kv": "key/value heads"}
    found = ((axis, model.text_config.get(key)) for axis in keys for key in keys[axis])
    return {axis: Axis(n, 1, nouns[axis]) for axis, n in found if isinstance(n, int) and n > 0}


def serve_flags(model: Model, layout: str, options: Options) -> Flags:
    flags: Flags = {"tensor-parallel-size": options.tp}
    if layout == "ranks":
        flags["load-format"] = "sharded_state"
    if (layout == "ranks" or options.dtype) and model.declared_dtype:
        flags["dtype"] = model.declared_dtype.label
    return flags


def serve_file(flags: Flags) -> bytes:
    return "".join(f"{name}: {value}\n" for name, value in flags.items()).encode()


def serve_command(folder: Path, flags: Flags, remote_code: bool) -> str:
    """Trusting remote code is left to whoever types this, so vllm.yaml never does."""
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    trust = ["--trust-remote-code"] * remote_code
    return shlex.join(["vllm", "serve", str(folder), *words, *trust])
