"""Stand-ins for the GPU kernels of attention and of experts."""

import os
from functools import partial

import torch
from torch.nn import functional

from tests.oracle.host_cuda import patch_if_present

LAYERS = "vllm.model_executor.layers"
ROUTERS = "fused_moe.router"
BIAS = "e_score_correction_bias"
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_keys_and_values = {}  # by layer, for those that share another's


def attend(layer, q, k, v, **_):
    """Causal attention over one prompt, with no KV cache."""
    length, heads, kernel = len(q), layer.num_heads, layer.impl
    if source := getattr(layer, "kv_sharing_target_layer_name", None):
        k, v = _keys_and_values[source]
    _keys_and_values[layer.layer_name] = k, v
    if getattr(kernel, "alibi_slopes", None) is not None:
        raise NotImplementedError("there is no stand-in for ALiBi")
    if not hasattr(layer, "kv_b_proj") and q[0].numel() != heads * layer.head_size:
        raise ValueError(f"attention is built for {heads} heads, and gets another number")
    if hasattr(layer, "kv_b_proj"):  # k is the latent, and v the rotary part of every key
        expanded = layer.kv_b_proj(k)[0].view(length, heads, -1)
        keys, values = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
        k, v = torch.cat([keys, v.expand(-1, heads, -1)], -1), values
    else:
        shared = layer.num_kv_heads
        k, v = (x.reshape(length, shared, -1).repeat_interleave(heads // shared, 1) for x in (k, v))
    queries, k, v = (x.reshape(length, heads, -1).transpose(0, 1).float() for x in (q, k, v))
    scores = queries @ k.mT * kernel.scale
    if cap := getattr(kernel, "logits_soft_cap", None):
        scores = (scores / cap).tanh() * cap
    seen = torch.ones(length, length).tril().triu(1 - (layer.sliding_window or length)).bool()
    scores = scores.where(seen, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if (sinks := getattr(kernel, "sinks", None)) is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return ((scores - total).exp() @ v).transpose(0, 1).flatten(1).to(q.dtype)


def mix_experts(layer, x, topk_weights, topk_ids, **_):
    both = torch.einsum("th,eih->eti", x, layer.w13_weight)
    shares = torch.zeros(len(x), len(both)).scatter(1, topk_ids.long(), topk_weights.float())
    if layer.apply_router_weight_on_input:
        both, shares = both * shares.T[..., None].to(x.dtype), shares != 0
    biased = layer.moe_config.has_bias
    both = both + layer.w13_bias[:, None] if biased else both
    if layer.activation.value == "swigluoai":
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (up + 1)
    else:
        gate, up = both.chunk(2, -1)
        inner = ACTIVATIONS[layer.activation.value](gate) * up
    each = inner @ layer.w2_weight.mT + (layer.w2_bias[:, None] if biased else 0)
    return torch.einsum("te,eth->th", shares.to(x.dtype), each)


def score_experts(gate, x):
    scores = functional.linear(x.float(), gate.weight.float())
    scores = scores if gate.bias is None else scores + gate.bias
    return (scores, None) if gate.return_bias else scores


def pick_experts(router, _, scores, *__, **___):
    squash = {"softmax": partial(torch.softmax, dim=-1), "sigmoid": torch.sigmoid}
    scores, bias = squash[router.scoring_func](scores.float()), getattr(router, BIAS, None)
    ids = (scores if bias is None else scores + bias).topk(router.top_k).indices
    weights = scores.gather(1, ids)
    return functional.normalize(weights, 1) if router.renormalize else weights, ids


def pick_gemmas_experts(*arguments, **_):
    from vllm.model_executor.models.gemma4 import gemma4_routing_function_torch

    return gemma4_routing_function_torch(*arguments[:3])


def pretend_more_layers():
    """After `pretend_cuda`."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend

    def backend(selected_backend, attn_selector_config, **_):
        latent = Backend.FLASHMLA_SPARSE if attn_selector_config.use_sparse else Backend.TRITON_MLA
        return (latent if attn_selector_config.use_mla else Backend.TRITON_ATTN).get_path()

    os.environ.update(VLLM_DISABLE_SHARED_EXPERTS_STREAM="1", VLLM_USE_FUSED_MOE_GROUPED_TOPK="0")
    type(current_platform).get_attn_backend_cls = staticmethod(backend)
    patch_if_present(f"{LAYERS}.attention.mla_attention.get_mla_prefill_backend")
    for name in ("fused_routing_kernel_triton", "routing_function_topk_softmax"):
        patch_if_present(f"vllm.model_executor.models.gemma4.gemma4_{name}", pick_gemmas_experts)
    for name, stand_in in {
        "attention.Attention.forward": attend,
        "attention.MLAAttention.forward": attend,
        "minimax_rms_norm.rms_norm_tp._MINIMAX_FUSED_AR_RMS_QK": None,
        "fused_moe.UnquantizedFusedMoEMethod.is_monolithic": False,
        "fused_moe.experts.trtllm_bf16_moe.has_flashinfer_swiglustep_activation": lambda: True,
        "fused_moe.routed_experts.RoutedExperts.forward_modular": mix_experts,
        f"{ROUTERS}.fused_topk_router.FusedTopKRouter._compute_routing": pick_experts,
        f"{ROUTERS}.fused_topk_bias_router.FusedTopKBiasRouter._compute_routing": pick_experts,
        f"{ROUTERS}.gate_linear.GateLinear.forward": score_experts,
        f"{ROUTERS}.gate_linear.GateLinear._register_sm90_bf16x3_warmup": lambda _: None,
    }.items():
        patch_if_present(f"{LAYERS}.{name}", stand_in)
