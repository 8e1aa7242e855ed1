"""Makes the unmodified SGLang wheel believe in a CUDA device, while tensors stay in host memory."""

import json
import logging
import re
import sys
import warnings
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from torch.overrides import TorchFunctionMode

# Imported by SGLang, but only to launch kernels, serve requests or decode images.
UNUSED_MODULES = (
    "triton|sgl_kernel|flashinfer|tvm_ffi|cutlass|cuda|torchvision|fastapi|starlette|uvicorn"
    "|IPython|gguf|xgrammar|partial_json_parser|jsonschema|referencing|meteorjson|setproctitle"
    "|sentencepiece|tiktoken|dill|blake3"
)
COMMUNICATORS = "sglang.srt.distributed.device_communicators"
UNUSED_CALLS = (
    f"{COMMUNICATORS}.shm_broadcast.MessageQueue",
    f"{COMMUNICATORS}.pynccl.PyNcclCommunicator",
    f"{COMMUNICATORS}.custom_all_reduce.dispatch_custom_allreduce",
)
MEMORY = 80 << 30


class EmptyModules(Loader):
    def find_spec(self, name, *_):
        unused = re.match(rf"({UNUSED_MODULES})\b", name)
        return ModuleSpec(name, self, is_package=True) if unused else None

    def create_module(self, spec):
        module = MagicMock(__version__="99.0.0")
        module.Object = type("Object", (), {})  # tvm_ffi's, which SGLang's classes inherit from
        module.StructuralTag = dict  # xgrammar's, which pydantic needs a schema for
        module.loads = json.loads  # meteorjson's
        return module

    def exec_module(self, module):
        pass


def on_host(value):
    is_device = isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value))
    return torch.device("cpu") if is_device else value


class HostMemory(TorchFunctionMode):
    """Whatever is meant for the GPU is made on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0]
        kwargs = {name: on_host(value) for name, value in (kwargs or {}).items()}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        return function(*map(on_host, args), **kwargs)


def stay_offline(event, arguments):
    """The ranks meet through a file and gloo, so Python has no use for a socket."""
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        raise RuntimeError(f"the judge opens no connection: {event}{arguments}")


def pretend_cuda(sm):
    sys.addaudithook(stay_offline)
    # These look for a GPU and its libraries once, and must find none.
    import torch._dynamo
    import transformers.modeling_utils
    import transformers.utils

    transformers.utils.is_torchvision_available()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    sys.meta_path.insert(0, EmptyModules())
    major, minor = divmod(sm, 10)
    card = SimpleNamespace(name="oracle", major=major, minor=minor, total_memory=MEMORY)
    card.multi_processor_count, card.is_integrated = 132, False
    answers = {
        "is_available": True,
        "device_count": 64,
        "current_device": 0,
        "get_device_capability": (major, minor),
        "get_device_name": card.name,
        "get_device_properties": card,
        "mem_get_info": (MEMORY, MEMORY),
        "max_memory_allocated": 0,
        "is_current_stream_capturing": False,
        **dict.fromkeys(("set_device", "synchronize", "empty_cache")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = type("Stream", (MagicMock,), {})
    torch.cuda.Event = type("Event", (MagicMock,), {})
    torch.version.cuda = "13.0"
    patch("torch.library.register_fake", lambda *_, **__: lambda f: f).start()
    import sglang.srt.distributed  # noqa: F401  (`patch` would hide what stops the import)

    for name in UNUSED_CALLS:
        patch(name).start()
    patch("sglang.srt.utils.device.get_nvgpu_memory_capacity", lambda: MEMORY >> 20).start()
