"""One rank: vLLM builds its model, and its default loader loads weights that have no values."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normalize_ckpt.dtypes import DType
from normalize_ckpt.findings import some
from normalize_ckpt.layout import Layout
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.probe import stage
from normalize_ckpt.probe.memory import Memory, UntraceableError, Weight, identity, weight_in
from normalize_ckpt.probe.recorder import Recorder
from normalize_ckpt.probe.slots import slot_of, stored_state
from normalize_ckpt.trace import Header, Step

LOADERS = "vllm.model_executor.model_loader"
LOADERS_OWN = ("._is_mixtral_format",)  # settings that nothing but loading reads
BACK_END = "vllm.model_executor.models.transformers"
NUMBERS = re.compile(r"\.\d+(?=\.)")
COMMON = (
    "vllm.engine.arg_utils",
    LOADERS,
    BACK_END,
    "vllm.model_executor.layers.fused_moe",
    "torch.testing._internal.distributed.fake_pg",
)


class TracedRank(NamedTuple):
    layout: Layout
    steps: dict[str, tuple[Step, ...]]
    defaults: list[str]  # parameters that keep, in part or whole, what the constructor gave them
    transformers_backend: bool = False  # the model's class is transformers'


def preload() -> None:
    for name in COMMON:
        import_module(name)
    with suppress(ImportError, AttributeError):  # a table that takes long to build
        resolve_name("transformers.conversion_mapping:get_checkpoint_conversion_mapping")("")


def read_headers(folder: Path) -> dict[str, Header]:
    """The file has a header and nothing else. vLLM reads it too, to see what is tied."""
    entries = json.loads((folder / "model.safetensors").read_bytes()[8:])
    entries.pop("__metadata__")
    return {name: Header(DType[e["dtype"]], tuple(e["shape"])) for name, e in entries.items()}


def configure(folder: str, dtype: str, parallel: Parallel) -> Any:
    config = resolve_name("vllm.engine.arg_utils:EngineArgs")(
        model=folder,
        tensor_parallel_size=parallel.tp,
        pipeline_parallel_size=parallel.pp,
        enable_expert_parallel=parallel.ep,
        dtype=dtype,
        trust_remote_code=False,
        skip_tokenizer_init=True,
        use_tqdm_on_load=False,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
    ).create_engine_config()
    resolve_name(f"{LOADERS}.utils:get_model_architecture")(config.model_config)
    return config


@torch.no_grad()
def trace_rank(
    config: Any, parallel: Parallel, rank: int, weights: Mapping[str, Header]
) -> TracedRank:
    recorder = Recorder()
    loader = resolve_name(f"{LOADERS}.default_loader:DefaultModelLoader")(config.load_config)
    loader.get_all_weights = lambda *_: _meta_weights(weights, recorder.memory)
    with (
        resolve_name("vllm.config:set_current_vllm_config")(config),
        resolve_name("vllm.utils.torch_utils:set_default_torch_dtype")(config.model_config.dtype),
        stage.as_rank(rank, parallel.tp, parallel.pp),
        recorder,
    ):
        model = resolve_name(f"{LOADERS}.utils:initialize_model")(config)
        built, settings = _outline(model), _settings(model)
        reported = _load(model, loader, config)
    state = stored_state(model)
    # With rank files, vLLM fills the state as it was built, and calls no `load_weights`.
    if changed := sorted({name for name, *_ in built ^ _outline(model)}):
        message = f"loading adds or replaces {some(changed)}, which rank files cannot do"
        raise UntraceableError(message)
    if changed := sorted({name for name, _ in settings ^ _settings(model)}):
        raise UntraceableError(f"loading sets {some(changed)}, which rank files cannot do")
    _require_all_in(state, model, recorder.memory)
    transformers_backend = any(kind.__module__.startswith(BACK_END) for kind in type(model).__mro__)
    result = TracedRank({}, {}, [], transformers_backend)
    incomplete = []
    for name, tensor in state.items():
        result.layout[name], steps, complete = slot_of(name, tensor, recorder.memory, weights)
        result.steps.update({name: steps} if steps else {})
        # A loader reports a parameter that it gave no weight if checkpoints need not have one.
        if not complete and (result.layout[name].pieces or name not in reported):
            incomplete.append(name)
    # Most buffers are constants. One is not if the checkpoint fills its like in another layer.
    filled = {NUMBERS.sub("", name) for name, slot in result.layout.items() if slot.pieces}
    for name in incomplete:
        if isinstance(state[name], nn.Parameter) or NUMBERS.sub("", name) in filled:
            result.defaults.append(name)
    return result


def _load(model: Any, loader: Any, config: Any) -> set[str]:
    """Returns what the model says it loaded, before the loader adds all that it never checks."""
    reported, load_weights = set[str](), model.load_weights

    def noting(weights: Any) -> Any:
        reported.update((names := load_weights(weights)) or ())
        return names

    model.load_weights = noting
    loader.load_weights(model, config.model_config)
    return reported


def _meta_weights(weights: Mapping[str, Header], memory: Memory) -> Iterator[tuple[str, Tensor]]:
    for name, (dtype, shape) in sorted(weights.items()):
        tensor = torch.empty(shape, dtype=getattr(torch, dtype.label), device="meta")
        memory.fill(tensor, Weight(name))
        yield name, tensor


def _outline(model: nn.Module) -> set[tuple[str, torch.dtype, torch.Size]]:
    return {(name, t.dtype, t.shape) for name, t in stored_state(model).items()}


def _attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            yield f"{prefix}.{name}".lstrip("."), value


def _settings(model: nn.Module) -> set[tuple[str, str]]:
    plain = (bool, int, float, str)
    found = ((name, value) for name, value in _attributes(model) if type(value) in plain)
    return {(name, repr(value)) for name, value in found if not name.endswith(LOADERS_OWN)}


def _require_all_in(state: Mapping[str, Tensor], model: nn.Module, memory: Memory) -> None:
    stored = set(map(identity, state.values()))
    for name, value in _attributes(model):
        inner = value.values() if isinstance(value, dict) else value
        for tensor in inner if isinstance(value, dict | list | tuple) else [value]:
            outside = isinstance(tensor, Tensor) and identity(tensor) not in stored
            if outside and (weight := weight_in(memory.writes(tensor))):
                raise UntraceableError(f"it keeps {weight} in {name}, which rank files cannot fill")
