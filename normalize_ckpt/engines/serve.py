"""The flags and the command that serve a model."""

import shlex
from pathlib import Path

from normalize_ckpt.mappings.targets import Flags, Target
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options


def parallel_flags(options: Options) -> Flags:
    parallel, (tp, pp) = options.parallel, options.server.sizes
    flags: Flags = {tp: parallel.tp}
    if parallel.pp > 1:
        flags[pp] = parallel.pp
    if parallel.ep:
        flags |= options.server.spread_experts(parallel)
    return flags


def serve_flags(model: Model, layout: str, options: Options) -> Flags:
    flags = parallel_flags(options)
    if layout == "ranks":
        flags["load-format"] = "sharded_state"
        flags.update(options.server.rank_flags.get(model.architecture or "", {}))
    if (layout == "ranks" or options.dtype) and model.declared_dtype:
        flags["dtype"] = model.declared_dtype.label
    return flags


def serve_file(flags: Flags) -> bytes:
    return "".join(f"{name}: {str(value).lower()}\n" for name, value in flags.items()).encode()


def serve_command(server: Target, folder: Path, flags: Flags, remote_code: bool) -> str:
    """Trusting remote code is left to whoever types this, so the YAML file never does."""
    pairs = ([f"--{name}"] + [str(value)] * (value is not True) for name, value in flags.items())
    words = [word for pair in pairs for word in pair]
    trust = ["--trust-remote-code"] * remote_code
    return shlex.join([*server.launch, str(folder), *words, *trust])
