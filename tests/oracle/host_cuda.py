"""Makes the unmodified vLLM wheel believe in a CUDA device, while its tensors stay in host memory.

It then builds the parameters that a GPU user gets.
"""

import logging
import re
import sys
import warnings
from contextlib import suppress
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch

# Imported by vLLM, but only to launch kernels, serve requests or decode images.
UNUSED_MODULES = (
    "xgrammar|llguidance|torchvision|mistral_common|vllm.tokenizers.mistral"
    "|vllm._C|vllm._moe_C|vllm._C_stable_libtorch|vllm.vllm_flash_attn._vllm_fa2_C"
    "|fastapi|starlette|partial_json_parser|ijson|jsonschema"
    "|gguf|blake3|outlines_core|lmformatenforcer|diskcache|setproctitle"
    "|vllm.model_executor.layers.minimax_rms_norm.lamport_workspace"
)
UNUSED_CALLS = (
    "vllm.triton_utils.triton.Config",
    "torch.cuda.Stream",
    "torch.cuda.Event",
    "vllm.model_executor.layers.attention.mla_attention.allocate_shardq_buffers",
    "vllm.v1.attention.backends.mla.flashmla_sparse.current_workspace_manager",
    "vllm.distributed.device_communicators.shm_broadcast.MessageQueue",
)


class EmptyModules(Loader):
    """An import hook that supplies the unused modules, so they need no installing."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        unused = re.match(rf"({UNUSED_MODULES})\b", name)
        return ModuleSpec(name, self, is_package=True) if unused else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return MagicMock()

    def exec_module(self, module: Any) -> None:
        pass


class Kernels:
    """Stands in for vLLM's compiled operators: they can be looked up, but not run."""

    def __getattr__(self, name: str) -> Any:
        if "supports_fp8" in name or "supports_block_fp8" in name or "gemm_supported" in name:
            return lambda sm: sm >= (89 if "supports_fp8" in name else 90)
        if name == "mxfp4_experts_quant_supported":
            return lambda sm: sm >= 100
        return MagicMock(side_effect=NotImplementedError(f"{name} needs a GPU"))


def pretend_capability(sm: int) -> None:
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    answer = DeviceCapability(*divmod(sm, 10))
    type(current_platform).get_device_capability = staticmethod(lambda *_, **__: answer)


def patch_if_present(name: str, *stand_in: Any) -> None:
    """Older releases lack some."""
    with suppress(AttributeError, ImportError):
        patch(name, *stand_in).start()


def image_part(folder: str, **_: Any) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return SimpleNamespace(image_processor=AutoImageProcessor.from_pretrained(folder))


def pretend_cuda(sm: int) -> None:
    """Install a platform that answers like a GPU of compute capability `sm`."""
    import transformers.utils

    logging.disable(logging.WARNING)  # complaints about missing GPU libraries
    warnings.simplefilter("ignore", FutureWarning)
    transformers.utils.is_torchvision_available()  # caches "no" before the hook says "yes"
    transformers.utils.is_mistral_common_available()
    transformers.utils.import_utils.is_gguf_available()
    sys.meta_path.insert(0, EmptyModules())
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend

    gloo = "vllm.distributed.device_communicators.base_device_communicator"
    answers = {
        "get_device_capability": DeviceCapability(*divmod(sm, 10)),
        "get_device_name": "oracle",
        "get_device_total_memory": 80 << 30,
        "get_device_communicator_cls": f"{gloo}.DeviceCommunicatorBase",
        "get_attn_backend_cls": Backend.TRITON_ATTN.get_path(),
        "get_vit_attn_backend": Backend.TORCH_SDPA,
        "num_compute_units": 132,
        "device_count": 64,
        "is_integrated_gpu": False,
        "is_pin_memory_available": False,
        "use_custom_allreduce": False,
    }
    body: dict[str, Any] = {k: staticmethod(lambda *_, v=v, **__: v) for k, v in answers.items()}
    body.update(device_type="cpu", dispatch_key="CPU", dist_backend="gloo")
    vllm.platforms.current_platform = type("HostCuda", (NonNvmlCudaPlatform,), body)()

    torch.ops._C = Kernels()
    patch("torch.library.register_fake", lambda *_, **__: lambda f: f).start()
    # GPU installs always have FlashInfer, and its MoE kernels pad the experts.
    for kernel in ("cutedsl_moe_bf16", "trtllm_fused_moe", "cutlass_fused_moe"):
        patch_if_present(f"vllm.utils.flashinfer.has_flashinfer_{kernel}", lambda: True)
    patch_if_present("vllm.model_executor.layers.sparse_attn_indexer.has_deep_gemm", lambda: True)
    patch_if_present("torch.accelerator.current_device_index", lambda: 0)
    patch_if_present("vllm.config.model.processor_has_attr", lambda *_, **__: False)
    patch_if_present("vllm.utils.torch_utils.PIN_MEMORY", False)
    # Asking would start one more interpreter for each rank.
    neighbours = "vllm.distributed.parallel_state.in_the_same_node_as"
    patch(neighbours, lambda group, *_, **__: [True] * group.size()).start()
    # vLLM inspects model classes in a subprocess, which would not have this platform.
    patch("vllm.model_executor.models.registry._run_in_subprocess", lambda f: f()).start()
    for name in UNUSED_CALLS:
        patch_if_present(name)
    # A whole processor needs torchvision, for videos. These two only look at its image part.
    for name in ("models.vision.get_processor", "layers.fusion.mm_input_norm.cached_get_processor"):
        patch_if_present(f"vllm.model_executor.{name}", image_part)
