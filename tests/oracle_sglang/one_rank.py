"""What one rank does: start as SGLang's scheduler would, load the model, and describe the result.

The whole of `load_model` runs, post-processing included: sharded_state is loaded after that.
"""

import hashlib
import inspect
from unittest.mock import patch

import torch
from safetensors import safe_open
from sglang.srt import runtime_context as context
from sglang.srt.configs import model_execution as roles
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.model_executor.model_runner_components.load_model_utils import (
    build_model_selection_load_config,
)
from sglang.srt.model_loader import get_model_loader, loader


def join(arguments, rank, store):
    ranks = context.SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=rank)
    context.publish(arguments, role="scheduler", ranks=ranks)
    config = ModelConfig.from_server_args(arguments)
    bootstrap._init_parallel_groups(
        backend="gloo", dist_init_method=store.as_uri(), server_args=arguments, gpu_id=rank
    )
    bootstrap.init_layer_runtime(model_config=config)
    initialize_moe_config()
    context.install_model_execution_configs(
        roles.resolve_model_execution_configs({roles.ModelRole.TARGET: config})
    )
    return config


def refuse_what_sglang_would_let_through():
    """It copies a smaller tensor into a corner, and casts another dtype."""
    load = loader.ShardedStateLoader._load_sharded_state_files

    def checked(self, model, *arguments):
        wanted = self._filter_subtensors(model.state_dict())

        class Checked:
            def __init__(self, path, framework):
                self.file = safe_open(path, framework)
                self.keys = self.file.keys

            def __enter__(self):
                return self

            def __exit__(self, *_):
                pass

            def get_tensor(self, key):
                got = self.file.get_tensor(key)
                if (want := wanted.pop(key, None)) is None:
                    raise ValueError(f"{key}: unexpected or repeated key")
                if (got.shape, got.dtype) != (want.shape, want.dtype):
                    found, needed = (f"{t.dtype}{list(t.shape)}" for t in (got, want))
                    raise ValueError(f"{key}: file has {found}, SGLang needs {needed}")
                return got

        with patch("safetensors.torch.safe_open", Checked):
            load(self, model, *arguments)

    loader.ShardedStateLoader._load_sharded_state_files = checked


def tensors_of(model):
    """Aliases, unsaved buffers and plain attributes too, which is where derived state hides."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}", value


def describe(tensor):
    data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
    content = hashlib.sha256(data).hexdigest() if data.any() else "zeros"
    return f"{tensor.dtype}{list(tensor.shape)} {content}"


@torch.no_grad()
def load(config):
    refuse_what_sglang_would_let_through()
    empty = torch.empty  # zeroed, so that padding compares equal
    zeroed = patch("torch.empty", lambda *a, **k: empty(*a, **k).zero_())
    with zeroed, roles.model_role_scope(roles.ModelRole.TARGET):
        chosen = get_model_loader(build_model_selection_load_config(None), config)
        model = chosen.load_model(model_config=config, device_config=DeviceConfig("cuda", 0))
    # The model runner asks this before its first forward pass.
    staged = "pp_proxy_tensors" in inspect.signature(model.forward).parameters
    if context.get_parallel().pp_size > 1 and not staged:
        raise ValueError(f"{type(model).__name__} has no pipeline stages")
    return {name: describe(tensor) for name, tensor in tensors_of(model)}
