"""What the kernels do, written as eager torch: the peer in `gpu_kernels`. Each takes the parts."""

import torch


def bits(packed, width, count):
    shifts = torch.arange(count, device=packed.device, dtype=packed.dtype) * width
    return packed[..., None] >> shifts & (1 << width) - 1


def halves(blocks, start):
    return blocks[:, start : start + 2].contiguous().view(torch.float16).float()


def cast(parts, rows, cols):
    return parts[0].view(torch.float32).bfloat16()


def q8_0(parts, rows, cols):
    blocks = parts[0].view(-1, 34)
    return (halves(blocks, 0) * blocks[:, 2:].view(torch.int8)).bfloat16()


def q4_0(parts, rows, cols):
    blocks = parts[0].view(-1, 18)
    codes = torch.cat([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], 1).view(torch.int8) - 8
    return (halves(blocks, 0) * codes).bfloat16()


def q4_k(parts, rows, cols):
    blocks = parts[0].view(-1, 144)
    a, b, c = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scale = halves(blocks, 0) * torch.cat([a & 63, c & 15 | a >> 6 << 4], 1)
    floor = halves(blocks, 2) * torch.cat([b & 63, c >> 4 | b >> 6 << 4], 1)
    packed = blocks[:, 16:].view(-1, 4, 1, 32)
    codes = torch.cat([packed & 15, packed >> 4], 2).view(-1, 8, 32)
    return (scale[..., None] * codes - floor[..., None]).bfloat16()


def gptq(parts, rows, cols):
    codes = bits(parts[0].view(torch.int32).view(-1, rows), 4, 8).transpose(1, 2)
    zeros = bits(parts[1].view(torch.int32), 4, 8).view(-1, 1, rows) + 1
    scales = parts[2].view(torch.float16).view(-1, 1, rows).float()
    values = scales * (codes.reshape(-1, 128, rows) - zeros)
    return values.view(cols, rows).bfloat16().T.contiguous()


def nf4(parts, rows, cols):
    codes = torch.stack([parts[0] >> 4, parts[0] & 15], 1).view(-1, 64).int()
    return (parts[1].view(torch.float32)[codes] * parts[2].view(torch.float32)[:, None]).bfloat16()


def fp8(parts, rows, cols):
    values = parts[0].view(torch.float8_e4m3fn).float().view(rows // 128, 128, -1, 128)
    return (values * parts[1].view(torch.float32).view(rows // 128, 1, -1, 1)).bfloat16()


def merge(parts, rows, cols, down, up, scale, magnitude):
    merged = parts[0].view(torch.bfloat16).view(rows, cols) + up @ down * scale
    if magnitude is not None:
        merged *= (magnitude / merged.norm(dim=1))[:, None]
    return merged.bfloat16()


DECODERS = {
    "F32": cast,
    "Q8_0": q8_0,
    "Q4_0": q4_0,
    "Q4_K": q4_k,
    "GPTQ-4": gptq,
    "NF4": nf4,
    "FP8": fp8,
}
