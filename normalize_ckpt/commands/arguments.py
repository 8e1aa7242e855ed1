"""A job's options, checked and brought to one form."""

import json
import math
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from normalize_ckpt.codes import codes
from normalize_ckpt.converters.load import Request
from normalize_ckpt.converters.locate import path_text
from normalize_ckpt.dtypes import DTYPE_NAMES, DType
from normalize_ckpt.engines import ENGINES
from normalize_ckpt.errors import UsageError, did_you_mean
from normalize_ckpt.findings import one_of
from normalize_ckpt.mappings.gpus import ARCHS, NAMES, parse_gpu
from normalize_ckpt.mappings.release import Version, parse_version
from normalize_ckpt.mappings.schemes import KEEP, SCHEMES
from normalize_ckpt.mappings.vllm.saved import SourceEngine, parse_source_engine
from normalize_ckpt.options import DEFAULT_SHARD_BYTES, Criteria, Options
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.paths import expanded
from normalize_ckpt.sizes import parse_size

# Far beyond any real use. Planning for more would take all the time and memory there is.
LARGEST = {"tp": 1024, "pp": 1024, "threads": 4096, "pad-vocab": 1 << 20}


def check_options(given: dict[str, Any]) -> Options:
    """From the keywords of `convert`, whose types have been checked."""
    target = _choice("target", given["target"], ENGINES)
    engine = ENGINES[target]
    if given["no_merge"] and not engine.lora:
        message = f"--no-merge writes an adapter for vLLM, not for --target {target}"
        raise UsageError(message, "leave out --no-merge, or use --target vllm")
    if given["no_merge"] and (given["layout"] or given["pad_vocab"]):
        message = "--no-merge writes an adapter, which has no layout or vocabulary"
        raise UsageError(message, "leave out --layout and --pad-vocab")
    if given["engine_python"] and not engine.probed:
        message = f"--engine-python is for vLLM, and does not apply to --target {target}"
        raise UsageError(message, "leave it out, or use --target vllm")
    if given["no_merge"] and (given["text_only"] or given["pad_for_tp"]):
        message = "--no-merge writes an adapter for the unchanged base"
        raise UsageError(message, "leave out --text-only and --pad-for-tp, or --no-merge")
    if given["no_merge"] and given["set"]:
        message = "--no-merge writes an adapter, so --set has no config to change"
        raise UsageError(message, "leave out --set, or --no-merge")
    tp, pp = _positive("tp", given["tp"]), _positive("pp", given["pp"])
    parallel = Parallel(tp, pp, bool(given["ep"]))
    layout = given["layout"] and _choice("layout", given["layout"], ("hf", "ranks"))
    if not engine.launch and (
        parallel != Parallel() or layout == "ranks" or given["engine_version"]
    ):
        flags = "--tp, --pp, --ep, --layout ranks and --engine-version"
        raise UsageError(f"{flags} do not apply to --target {target}", "use --target vllm")
    check_device(given["device"])
    if given["ray"] and str(given["device"]).startswith("cuda"):
        raise UsageError("--ray runs its tasks on CPUs", "leave out --device cuda, or --ray")
    if given["verify_source"] and given["no_verify_source"]:
        raise UsageError("--verify-source contradicts --no-verify-source", "leave out one of them")
    quantize, shard_size = _quantize(given), check_size("max-shard-size", given["max_shard_size"])
    request = Request(
        base=given["base"] and path_text("base", given["base"]),
        lora=split_loras(given["lora"], Path()),
        dequantize=bool(given["dequantize"]) or quantize in SCHEMES,
        text_only=bool(given["text_only"]),
        drop=[str(pattern) for pattern in _several(given["drop"])],
        rename=[_rename(item) for item in _several(_pairs(given["rename"]))],
        already_merged=bool(given["already_merged"]),
        residual_base=bool(given["residual_base"]),
        source_engine=check_source_engine(given["source_engine"]),
        strict=bool(engine.launch),
        settings=[_setting(item) for item in _several(_pairs(given["set"]))],
        chat_template=given["chat_template"] and path_text("chat-template", given["chat_template"]),
        copy=[str(pattern) for pattern in _several(given["copy"])],
        keep_format=quantize == KEEP,
        qlora=bool(given["qlora"]),
    )
    return Options(
        request=request,
        target=target,
        engine_version=_version(given["engine_version"]),
        engine_python=given["engine_python"] and path_text("engine-python", given["engine_python"]),
        gpu_arch=given["gpu_arch"] and _gpu(given["gpu_arch"]),
        parallel=parallel,
        layout=layout,
        dtype=DTYPE_NAMES.get(_choice("dtype", given["dtype"], ("auto", *DTYPE_NAMES))),
        quantize=quantize,
        keep_precision=tuple(map(str, _several(given["keep_precision"]))),
        pad_vocab=None
        if given["pad_vocab"] is None
        else _positive("pad-vocab", given["pad_vocab"]),
        pad_for_tp=bool(given["pad_for_tp"]),
        no_merge=bool(given["no_merge"]),
        device=str(given["device"]),
        threads=None if given["threads"] is None else _positive("threads", given["threads"]),
        max_memory=check_size("max-memory", given["max_memory"]),
        max_shard_size=shard_size or DEFAULT_SHARD_BYTES,
        link=bool(given["link"]),
        largest_link=shard_size or math.inf,
        ray=check_address(given["ray"]),
        verify_source=bool(given["verify_source"]),
        no_verify_source=bool(given["no_verify_source"]),
        allow=tuple(sorted({_allowable(code) for code in _several(given["allow"])})),
        criteria=_criteria(given),
        dry_run=bool(given["dry_run"]),
        force=bool(given["force"]),
    )


def _quantize(given: dict[str, Any]) -> str | None:
    name = given["quantize"]
    name = None if name is None else _choice("quantize", name, (*SCHEMES, KEEP))
    if given["keep_precision"] and name not in SCHEMES:
        message = "--keep-precision applies only where --quantize names a scheme"
        raise UsageError(message, "add one, such as --quantize fp8, or leave it out")
    if given["no_merge"] and (name or given["qlora"]):
        message = "--no-merge writes an adapter for the unchanged base"
        raise UsageError(message, "leave out --quantize and --qlora, or --no-merge")
    if name == KEEP and (given["dequantize"] or given["qlora"]):
        message = "--quantize keep contradicts --dequantize and --qlora"
        raise UsageError(message, "leave out one of them")
    if name in SCHEMES and DTYPE_NAMES.get(str(given["dtype"]).lower()) is DType.F32:
        raise UsageError("no quantized kernel computes in float32", "use --dtype bf16 or fp16")
    return name


def _invalid(flag: str, value: object, wanted: str, choices: Iterable[str] = ()) -> UsageError:
    fix = f"{did_you_mean(value, choices)}give {wanted}"
    return UsageError(f"--{flag} cannot be {value!r}", fix)


def _choice(flag: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise _invalid(flag, value, one_of(choices), choices)
    return value.lower()


def _positive(flag: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= LARGEST[flag]:
        raise _invalid(flag, value, f"a whole number from 1 to {LARGEST[flag]:,}")
    return value


def check_size(flag: str, value: object) -> int | None:
    size = None if value is None else parse_size(str(value))
    if value is not None and not size:
        raise _invalid(flag, value, "a size such as 500MB or 2GiB")
    return size


def check_address(value: object) -> str | None:
    if value is not None and not re.fullmatch(r"local|auto|[^\s/]+:\d{1,5}", str(value)):
        raise _invalid("ray", value, "local, auto or HOST:PORT", ("local", "auto"))
    return None if value is None else str(value)


def check_device(value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", str(value)):
        raise _invalid("device", value, "auto, cpu, cuda or cuda:N", ("cpu", "cuda"))
    return str(value)


def check_tolerance(value: object, flag: str = "atol") -> float:
    if not isinstance(value, int | float) or not 0 <= value <= sys.float_info.max:
        raise _invalid(flag, value, "a number of at least 0")
    return float(value)


def check_limit(flag: str, value: object, needs: str, given: object) -> float | None:
    """A limit that means nothing unless the flag that it `needs` is `given`."""
    if value is not None and not given:
        raise UsageError(f"--{flag} applies only with {needs}", f"add {needs}")
    return None if value is None else check_tolerance(value, flag)


def _criteria(given: dict[str, Any]) -> Criteria | None:
    """Only `evaluate` has a server."""
    wanted, server = given["eval"], given.get("server")
    if given["text"] is not None and not wanted:
        raise UsageError(
            "--text applies only with --eval", "add --eval, or did you mean --text-only?"
        )
    criteria = Criteria(
        None if given["text"] is None else _text(given["text"]),
        check_limit("max-bits-per-byte", given["max_bits_per_byte"], "--eval", wanted),
        check_limit("max-kl", given["max_kl"], "--eval", wanted),
        None if server is None else _server(server),
        check_limit("atol", given.get("atol"), "--server", server),
    )
    return criteria if wanted else None


def _text(value: object) -> str:
    with suppress(OSError, UnicodeDecodeError):
        if text := expanded(path_text("text", value)).read_text(encoding="utf-8-sig"):
            return text
    raise _invalid("text", str(value), "the path of a UTF-8 file with some text in it")


def _server(value: object) -> str:
    with suppress(ValueError):
        url = urlsplit(str(value))
        plain = not (url.query or url.fragment or "@" in url.netloc)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and plain:
            return str(value)
    raise _invalid("server", value, "a URL such as http://localhost:8000, with no user or query")


def _gpu(value: object) -> str:
    if not (arch := parse_gpu(value) if isinstance(value, str) else None):
        wanted = f"a GPU such as h100 or l4, or one of {', '.join(ARCHS)}; no other can be judged"
        raise _invalid("gpu-arch", value, wanted, (*NAMES, *ARCHS))
    return arch


def _version(value: object) -> Version | None:
    version = parse_version(value) if isinstance(value, str) else None
    if value is not None and not version:
        raise _invalid("engine-version", value, "a version, as a string such as '0.35.0'")
    return version


def check_source_engine(value: object) -> SourceEngine | None:
    source_engine = parse_source_engine(value) if isinstance(value, str) else None
    if value is not None and not source_engine:
        raise _invalid("source-engine", value, "a release, such as '0.34.0' or '0.34.0:triton'")
    return source_engine


def _several(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def _pairs(value: object) -> object:
    return value.items() if isinstance(value, Mapping) else value


def _rename(item: object) -> tuple[str, str]:
    match item.split("=") if isinstance(item, str) else item:
        case [str(old), str(new)] if old != new:
            return old, new
    raise _invalid("rename", item, "OLD=NEW, two different prefixes")


def _setting(item: object) -> tuple[str, Any]:
    """A typed value is JSON, or else text."""
    match item.split("=", 1) if isinstance(item, str) else item:
        case [str(key), value] if all(key.split(".")):
            with suppress(TypeError, ValueError, RecursionError):
                return key, json.loads(str(value) if isinstance(item, str) else json.dumps(value))
            if isinstance(item, str):
                return key, value
    raise _invalid("set", item, "KEY=VALUE, such as rope_theta=500000")


def _allowable(code: object) -> str:
    names = [name for name, row in codes().items() if {"allowable", "unrepairable"} & {*row.kinds}]
    if code in codes().keys() - names:
        fix = f"`normalize-ckpt explain {code}` gives the remedy"
        raise UsageError(f"--allow cannot get past {code}", fix)
    if code not in names:
        raise _invalid("allow", code, "the code that the refusal names", names)
    return str(code)


def split_loras(value: object, folder: Path) -> list[tuple[str, float]]:
    return [split_lora(item, folder) for item in _several(_pairs(value))]


def split_lora(item: object, folder: Path) -> tuple[str, float]:
    path, weight = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
    text = path_text("adapter", path)
    colon = ":" in text.rpartition("://")[2]
    if weight is None and colon and not (folder / expanded(text)).exists():
        text, _, weight = text.rpartition(":")
        text = path_text("adapter", text) if text else text  # it may be the URL of a Hub page
    try:
        number = 1.0 if weight is None else float(weight)
    except (OverflowError, ValueError):
        number = 0
    if not number or not math.isfinite(number):
        raise _invalid("lora", item, "PATH or PATH:WEIGHT, with a weight other than 0")
    return text, number
