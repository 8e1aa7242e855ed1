"""Decodes what vLLM has loaded from a quantized model, and compares it with the plain model.

vLLM does not notice a quantized parameter that stays unfilled, or scales that miss their codes.
"""

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32


def decode(state, name, shape):
    """As the kernels would, one matrix of a stack at a time."""
    codes, scales = state.get(f"{name}_packed", state.get(name)), state[f"{name}_scale"]
    factors = state.get(f"{name}_global_scale", torch.ones(codes.shape[:-2]))
    matrices = []
    stacks = (own.reshape(-1, *own.shape[-2:]) for own in (codes, scales))
    for own, steps, factor in zip(*stacks, factors.view(shape[:-2].numel(), -1), strict=True):
        if own.dtype == torch.int32:
            if len(own) != shape[-2] or len(steps) != shape[-2]:  # some experts are held transposed
                own, steps = own.T, steps.T
            own = unpack_from_int32(own, 32 * own.shape[1] // shape[-1], shape[-2:])
        elif own.dtype == torch.uint8:
            own = unpack_fp4_from_uint8(own, *shape[-2:])
        assert factor.min() == factor.max(), f"{name}: fused parts differ in their global scale"
        steps = (steps - 127.0).exp2() if steps.dtype == torch.uint8 else steps.float()
        steps = steps.repeat_interleave(1 if len(steps) == len(own) else 128, 0)[: len(own)]
        matrices.append(own.float() * steps.repeat_interleave(shape[-1] // steps.shape[1], 1))
        matrices[-1] /= factor[0]
    return torch.stack(matrices).view(shape)


def compare_decoded(ours, plain, within):
    """Each row of a quantized weight must be `within` so much of its length. The rest is equal."""
    state, decoded = ours.state_dict(), 0
    for name, expected in plain.state_dict().items():
        if f"{name}_scale" in state and expected.dim() > 1:
            errors = (decode(state, name, expected.shape) - expected).norm(dim=-1)
            assert (errors <= within * expected.float().norm(dim=-1)).all(), f"{name} is wrong"
            decoded += 1
        elif not name.endswith("_scale") or name in state:
            assert torch.equal(state[name], expected.to(state[name].dtype)), f"{name} differs"
    assert decoded, "nothing is quantized"
