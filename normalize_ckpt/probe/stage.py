"""Has vLLM take its CUDA branches for a GPU family and a rank, with no GPU and no other rank."""

import functools
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist

# These need a driver, and never get to see one.
BINARIES = """
    vllm._C vllm._C_stable_libtorch vllm._moe_C vllm._moe_C_stable_libtorch vllm.third_party.pynvml
    vllm.vllm_flash_attn._vllm_fa2_C vllm.vllm_flash_attn._vllm_fa3_C
    vllm.model_executor.layers.minimax_rms_norm.lamport_workspace"""
# vLLM imports these to serve requests and decode images. An install may do without them.
OPTIONAL = """
    xgrammar llguidance torchvision mistral_common fastapi starlette partial_json_parser ijson
    jsonschema gguf blake3 outlines_core lmformatenforcer diskcache setproctitle"""
IMPORT_HUMMING = ("0.22.", "0.23.")  # for any quantized model; others look whether it is there
LAYERS = "vllm.model_executor.layers"
# Calls that prepare for a forward pass. A release need not have them all.
IDLE = (
    "torch.cuda.Stream",
    "torch.cuda.Event",
    "vllm.triton_utils.triton.Config",
    "vllm.distributed.device_communicators.shm_broadcast.MessageQueue",
    f"{LAYERS}.attention.mla_attention.get_mla_prefill_backend",
    f"{LAYERS}.attention.mla_attention.allocate_shardq_buffers",
    f"{LAYERS}.fused_moe.router.gate_linear.GateLinear._register_sm90_bf16x3_warmup",
)
# vLLM requires FlashInfer, whose kernels decide how experts are padded.
FLASHINFER = ("cutedsl_moe_bf16", "trtllm_fused_moe", "cutlass_fused_moe", "swiglustep_activation")
# Some releases load a whole processor, tokenizer and all, only for how pixels are scaled.
PIXEL_READERS = (
    "vllm.model_executor.models.vision.get_processor",
    f"{LAYERS}.fusion.mm_input_norm.cached_get_processor",
)
FACTS = {
    "get_device_name": "no GPU",
    "get_device_total_memory": 80 << 30,
    "get_device_communicator_cls": "vllm.distributed.device_communicators"
    ".base_device_communicator.DeviceCommunicatorBase",
    "num_compute_units": 132,
    "device_count": 1 << 16,
    "is_integrated_gpu": False,
    "is_pin_memory_available": False,
    "use_custom_allreduce": False,
}
BLOCK_FP8 = "CUTLASS_BLOCK_FP8_SUPPORTED"  # vLLM asks the GPU for this once, at import
_capability = [9, 0]


class StubFinder(Loader):
    """An import hook that gives these modules, and all within them, no content."""

    def __init__(self, names: list[str]) -> None:
        self._prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        wanted = f"{name}.".startswith(self._prefixes)
        return ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return MagicMock(nvmlDeviceGetCount=lambda: 0)  # older releases count GPUs at import

    def exec_module(self, module: ModuleType) -> None:
        pass


class Operators:
    """vLLM's compiled operators. Only the questions about the hardware can be asked."""

    def __getattr__(self, name: str) -> Any:
        if "supports_fp8" in name:
            return lambda capability: capability >= 89
        if "supports_block_fp8" in name or "gemm_supported" in name:
            return lambda capability: capability >= 90
        return MagicMock(side_effect=NotImplementedError(f"{name} needs a GPU"))


def set_up() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    absent = [name for name in OPTIONAL.split() if not find_spec(name)]
    known = import_module("transformers.utils")  # it must learn the truth before the hook lies
    for name in absent:
        getattr(known, f"is_{name}_available", bool)()
    absent += ["vllm.tokenizers.mistral"] * ("mistral_common" in absent)
    if metadata.version("vllm").startswith(IMPORT_HUMMING) and not find_spec("humming"):
        absent.append("humming")
    sys.meta_path.insert(0, StubFinder([*BINARIES.split(), *absent]))
    import_module("vllm.platforms").current_platform = _platform()  # type: ignore[attr-defined]
    torch.ops._C = Operators()  # type: ignore[attr-defined]
    stand_ins: dict[str, Any] = {
        "torch.library.register_fake": lambda *_, **__: lambda function: function,
        # A subprocess would not be on this stage.
        "vllm.model_executor.models.registry._run_in_subprocess": lambda function: function(),
        f"{LAYERS}.sparse_attn_indexer.has_deep_gemm": lambda: True,
        "torch.accelerator.current_device_index": lambda: 0,
        "vllm.config.model.processor_has_attr": lambda *_, **__: False,  # whether it transcribes
        "vllm.v1.attention.backends.mla.flashmla_sparse.current_workspace_manager": lambda: (
            MagicMock(get_simultaneous=lambda *buffers: [MagicMock() for _ in buffers])
        ),
        **{name: MagicMock() for name in IDLE},
        **dict.fromkeys(PIXEL_READERS, _images_only),
    }
    for name, stand_in in stand_ins.items():
        with suppress(AttributeError, ImportError):
            patch(name, stand_in).start()
    # Releases define these in several places, and modules hold their own references to them.
    import_module(f"{LAYERS}.fused_moe")
    for module in _modules():
        for name in vars(module).keys() & {f"has_flashinfer_{kernel}" for kernel in FLASHINFER}:
            setattr(module, name, lambda: True)


def _modules() -> list[ModuleType]:
    return [module for name, module in sys.modules.items() if name.startswith("vllm.")]


def _images_only(folder: str, **_: Any) -> SimpleNamespace:
    auto = resolve_name("transformers.models.auto.image_processing_auto:AutoImageProcessor")
    return SimpleNamespace(image_processor=auto.from_pretrained(folder, trust_remote_code=False))


def _platform() -> Any:
    backends = resolve_name("vllm.v1.attention.backends.registry:AttentionBackendEnum")
    capability = resolve_name("vllm.platforms.interface:DeviceCapability")

    def attention(selected_backend: Any, attn_selector_config: Any, **_: Any) -> Any:
        latent = "FLASHMLA_SPARSE" if attn_selector_config.use_sparse else "TRITON_MLA"
        return backends[latent if attn_selector_config.use_mla else "TRITON_ATTN"].get_path()

    facts = FACTS | {"get_vit_attn_backend": backends.TORCH_SDPA}
    methods: dict[str, Any] = {k: lambda *_, fact=v, **__: fact for k, v in facts.items()}
    methods["get_attn_backend_cls"] = attention
    methods["get_device_capability"] = lambda *_, **__: capability(*_capability)
    body = {name: staticmethod(method) for name, method in methods.items()}
    host = {"device_type": "cpu", "dispatch_key": "CPU", "dist_backend": "fake"}
    return type("Staged", (resolve_name("vllm.platforms.cuda:NonNvmlCudaPlatform"),), body | host)()


def become(gpu: str) -> None:
    """`gpu` is such as sm90. What vLLM remembers of the last one is forgotten."""
    if (capability := list(divmod(int(gpu.removeprefix("sm")), 10))) == _capability:
        return
    _capability[:] = capability
    members = [member for module in _modules() for member in vars(module).values()]
    members += [
        inner for kind in members if issubclass(type(kind), type) for inner in vars(kind).values()
    ]
    for member in members:
        found = member.__func__ if type(member) in (classmethod, staticmethod) else member
        if type(found) is functools._lru_cache_wrapper and found.__module__.startswith("vllm."):
            found.cache_clear()
    for module in _modules():
        if BLOCK_FP8 in vars(module):
            supported = Operators().cutlass_scaled_mm_supports_block_fp8(int(gpu[2:]))
            setattr(module, BLOCK_FP8, supported)


def stop_padding_experts() -> None:
    """For the rest of this process, and for the quantization methods that it has imported."""
    kinds = [resolve_name(f"{LAYERS}.fused_moe.fused_moe_method_base:FusedMoEMethodBase")]
    for kind in kinds:
        kinds += kind.__subclasses__()
        kind.maybe_roundup_sizes = lambda _, hidden, width, *__, **___: (hidden, width)


@contextmanager
def as_rank(rank: int, tp: int, pp: int) -> Iterator[None]:
    """torch's fake process group has a rank and a size, and opens no socket."""
    state = import_module("vllm.distributed.parallel_state")
    store = resolve_name("torch.testing._internal.distributed.fake_pg:FakeStore")
    new_group = dist.new_group
    dist.init_process_group("fake", store=store(), rank=rank, world_size=tp * pp)
    try:
        with (
            patch.object(dist, "new_group", lambda ranks, **_: new_group(ranks, backend="fake")),
            patch.object(
                state, "in_the_same_node_as", lambda group, *_, **__: [True] * group.size()
            ),
        ):
            state.init_distributed_environment(tp * pp, rank, "env://", rank, "fake")
            state.initialize_model_parallel(tp, pp)
        yield
    finally:
        state.destroy_model_parallel()
        state.destroy_distributed_environment()
