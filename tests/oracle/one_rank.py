"""What one rank does: build vLLM's model, load it with vLLM's loader, compare it or run it.

Loading stops after `load_weights`, which is the state that sharded_state files have to fill.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

TYING = "vllm.model_executor.model_loader.weight_tying"  # drops a redundant lm_head


def state_of(model: nn.Module) -> dict[str, Tensor]:
    from vllm.model_executor.model_loader import ShardedStateLoader

    return dict(ShardedStateLoader._filter_subtensors(model.state_dict()))


def build(config: Any) -> nn.Module:
    """Construct this rank's model and load it, refusing what vLLM would let through."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        empty = torch.empty  # zeroed, so that padding compares equal
        with patch("torch.empty", lambda *a, **k: empty(*a, **k).zero_()):
            model: nn.Module = initialize_model(config)
        if read := getattr(loader, "iterate_over_files", None):
            wanted = state_of(model)

            def checked(paths: list[str]) -> Any:
                for key, got in read(paths):
                    if (want := wanted.pop(key, None)) is None:
                        raise ValueError(f"{key}: unexpected or repeated key")
                    if (got.shape, got.dtype) != (want.shape, want.dtype):
                        found, needed = (f"{t.dtype}{list(t.shape)}" for t in (got, want))
                        raise ValueError(f"{key}: file has {found}, vLLM needs {needed}")
                    yield key, got

            loader.iterate_over_files = checked
        loader.load_weights(model, config.model_config)
    if find_spec(TYING):  # older releases lack it
        import_module(TYING).maybe_retie_word_embeddings(model, config.model_config)
    return model.eval()


def draft_state(config: Any) -> dict[str, Tensor]:
    """The parameters of the MTP draft model, as its own loader fills them."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import get_draft_load_config, initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    own, empty = config.speculative_config.draft_model_config, torch.empty
    with set_current_vllm_config(config), set_default_torch_dtype(own.dtype):
        with patch("torch.empty", lambda *a, **k: empty(*a, **k).zero_()):
            model = initialize_model(config, model_config=own)
        get_model_loader(get_draft_load_config(config)).load_weights(model, own)
    return {name: value.clone().contiguous() for name, value in model.named_parameters()}


def save(model: nn.Module, config: Any, folder: str) -> None:
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import ShardedStateLoader
    from vllm.model_executor.model_loader.utils import process_weights_after_loading
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    ShardedStateLoader.save_model(model, folder, max_size=300_000)


def same_bits(a: Tensor, b: Tensor) -> bool:
    x, y = (t.contiguous().view(-1).view(torch.uint8) for t in (a, b))
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(x, y)


def within_last_bit(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype == torch.float32 and bool(a.nextafter(b).eq(b).all())


def compare(ours: nn.Module, reference: nn.Module, exact: bool) -> None:
    """Compare under every name, aliases included, so that tying is checked too.

    The last bit of torch's exponential depends on the processor, so it counts only if `exact`.
    """
    a, b = ours.state_dict(), reference.state_dict()
    if bad := sorted(k for k in a | b if k not in a or k not in b or not same_bits(a[k], b[k])):
        if not all(k.endswith(".A") and within_last_bit(a[k], b[k]) for k in bad):
            raise ValueError(f"{len(bad)} tensors differ from the default loader's: {bad[:8]}")
        if exact:
            raise ValueError(f"the last bit of an exponential differs in {bad[:8]}")


def logits_of(model: Any, config: Any, tokens: Tensor) -> Tensor:
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    for module in model.modules():
        if hasattr(module, "get_state_shape"):  # with no cache, it would skip its work
            raise NotImplementedError(f"there is no stand-in for {type(module).__name__}")
        module.use_fused_embedding = False
    with set_current_vllm_config(config), set_forward_context(None, config):
        multimodal = config.model_config.is_multimodal_model  # the server gives the others ids
        ids, embedded = (None, model.embed_input_ids(tokens)) if multimodal else (tokens, None)
        positions = torch.arange(len(tokens))
        hidden = model(ids, positions, intermediate_tensors=None, inputs_embeds=embedded)
        return model.compute_logits(hidden)
