"""Each trainer's format at 1.1B parameters: time over the floor, and peak memory.

Usage: python -m benchmarks.trainers [FORMAT...] [--ranks N] [--rounds N]

torch.save and DCP write the inputs, one rank after another in one process. DeepSpeed's are laid
out as it lays them out, without Adam's moments, which are never read. So are Megatron's.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import WORK, make_inputs, measure, ours, scratch, script

MOST_MEGABYTES = 400
VENDOR_NAMES = {
    "model.embed_tokens": "tok_embeddings", "lm_head": "output", "^model.": "",
    "self_attn.(.)_proj": r"attention.w\1", "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward",
    "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3",
}  # fmt: skip
MEGATRON_ENDS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "output_layer.weight": "lm_head.weight",
}
# The modules that each tensor joins, and the axis that TP splits.
MEGATRON_LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": (["input_layernorm"], None),
    "self_attention.linear_qkv.weight": ([f"self_attn.{name}_proj" for name in "qkv"], 0),
    "self_attention.linear_proj.weight": (["self_attn.o_proj"], 1),
    "mlp.linear_fc1.layer_norm_weight": (["post_attention_layernorm"], None),
    "mlp.linear_fc1.weight": (["mlp.gate_proj", "mlp.up_proj"], 0),
    "mlp.linear_fc2.weight": (["mlp.down_proj"], 1),
}


def share(tensor, rank, world, axis=0):
    """As torch.chunk gives it, in a storage of its own."""
    size = tensor.shape[axis]
    step = -(-size // world)
    start = min(size, rank * step)
    return tensor.narrow(axis, start, min(step, size - start)).contiguous().clone()


def plain(folder, weights, world, **options):
    torch.save(weights, folder / "pytorch_model.bin", **options)


def dtensors(weights, rank, world):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    torch.distributed.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
    mesh = init_device_mesh("cpu", (world,), mesh_dim_names=("fsdp",))
    return {
        name: DTensor.from_local(
            share(t, rank, world).float(), mesh, [Shard(0)], shape=t.shape, stride=t.stride()
        )
        for name, t in weights.items()
    }


def verl(folder, weights, world):
    for rank in range(world):
        file = folder / f"model_world_size_{world}_rank_{rank}.pt"
        torch.save(dtensors(weights, rank, world), file)


def dcp(folder, weights, world):
    """The steps of `dcp.save`, which would need all the ranks at once."""
    from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter

    def planner_of(rank):
        planner = DefaultSavePlanner()
        planner.set_up_planner({"model": dtensors(weights, rank, world)}, is_coordinator=not rank)
        return planner

    writer, results = FileSystemWriter(folder, sync_files=False), []
    writer.set_up_storage_writer(True)
    plans = [planner_of(rank).create_local_plan() for rank in range(world)]
    plans, metadata = planner_of(0).create_global_plan(plans)
    for rank, plan in enumerate(writer.prepare_global_plan(plans)):
        results.append(writer.write_data(plan, planner_of(rank)).wait())
    writer.finish(metadata, results)


def zero(folder, weights, world, stage):
    (step := folder / "global_step1").mkdir()
    (folder / "latest").write_text(step.name)
    flats = [tensor.flatten() for tensor in weights.values()]
    flats = flats if stage == 3 else [torch.cat(flats)]
    for rank in range(world):
        shares = [share(flat, rank, world) for flat in flats]
        if stage == 3:
            lacking = (-(-len(f) // world) - len(s) for f, s in zip(flats, shares, strict=True))
            shares = [
                torch.nn.functional.pad(s, (0, n)) for s, n in zip(shares, lacking, strict=True)
            ]
        key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
        state = {"zero_stage": stage, "partition_count": world, key: [torch.cat(shares).float()]}
        file = step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": state}, file)
    state = {
        "module": dict.fromkeys(weights, torch.empty(0)) if stage == 3 else weights,
        "param_shapes": [{name: tensor.shape for name, tensor in weights.items()}],
        "buffer_names": [],
    }
    prefix = "zero_pp_rank_0_" if stage == 3 else ""
    torch.save(state, step / f"{prefix}mp_rank_00_model_states.pt")


def consolidated(folder, weights, world, parts):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").unlink()
    keys = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "norm_eps": "rms_norm_eps"}
    keys |= {"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads"}
    (folder / "params.json").write_text(json.dumps({k: config[name] for k, name in keys.items()}))
    for rank in range(parts):
        part = {}
        for name, tensor in weights.items():
            axis = int("o_proj" in name or "down_proj" in name)
            for pattern, spelling in VENDOR_NAMES.items():
                name = re.sub(pattern, spelling, name)
            part[name] = share(tensor, rank, parts, axis) if tensor.dim() > 1 else tensor.clone()
        if parts > 1:
            torch.save(part, folder / f"consolidated.{rank:02}.pth")
        else:
            save_file(part, folder / "consolidated.safetensors")


def megatron_chunks(weights, config, rank, tp):
    """A rank's chunks: the name, the whole tensor's shape, the chunk's start, and its values."""
    depth, groups = config["num_hidden_layers"], config["num_key_value_heads"]

    def chunks(name, parts, axis, *layer):
        shape, start = list(torch.cat(parts).shape), [0] * parts[0].dim()
        for part in () if axis is None and rank else parts:
            own = part if axis is None else share(part, rank, tp, axis)
            at = [a + rank * own.shape[i] * (i == axis) for i, a in enumerate(start)]
            yield name, [depth] * len(layer) + shape, [*layer, *at], own[(None,) * len(layer)]
            start[0] += len(part)

    for name, own in MEGATRON_ENDS.items():
        padding = (0, 0, 0, -config["vocab_size"] % (128 * tp))
        yield from chunks(name, [torch.nn.functional.pad(weights[own], padding)], 0)
    yield from chunks("decoder.final_layernorm.weight", [weights["model.norm.weight"]], None)
    for layer in range(depth):
        for name, (modules, axis) in MEGATRON_LAYER.items():
            parts = [weights[f"model.layers.{layer}.{module}.weight"] for module in modules]
            if len(parts) == 3:
                parts = [torch.cat([p.unflatten(0, (groups, -1)) for p in parts], 1).flatten(0, 1)]
            yield from chunks(f"decoder.layers.{name}", parts, axis, layer)


def megatron(folder, weights, world, tp):
    from torch.distributed.checkpoint import FileSystemWriter, metadata, planner
    from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

    config, plans, values = json.loads((folder / "config.json").read_text()), [], {}
    for rank in range(tp):
        plans.append(plan := planner.SavePlan([]))
        for name, shape, start, own in megatron_chunks(weights, config, rank, tp):
            chunk = metadata.ChunkStorageMetadata(torch.Size(start), own.shape)
            whole = metadata.TensorProperties(own.dtype), torch.Size(shape)
            values[index := metadata.MetadataIndex(name, start)] = own
            data = planner.TensorWriteData(chunk, *whole)
            plan.items.append(
                planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)
            )
    writer = FileSystemWriter(step := folder / "iter_0000001", sync_files=False)
    writer.set_up_storage_writer(True)
    step.mkdir()
    plans, index = create_default_global_save_plan(plans)
    source = argparse.Namespace(resolve_data=lambda item: values[item.index])
    plans = writer.prepare_global_plan(plans)
    writer.finish(index, [writer.write_data(plan, source).wait() for plan in plans])
    args = argparse.Namespace(num_attention_heads=config["num_attention_heads"])
    torch.save({"args": args}, step / "common.pt")


FORMATS = {
    "bin": (plain, {}),
    "bin-before-1.6": (plain, {"_use_new_zipfile_serialization": False}),
    "dcp": (dcp, {}),
    "verl": (verl, {}),
    "zero2": (zero, {"stage": 2}),
    "zero3": (zero, {"stage": 3}),
    "mistral": (consolidated, {"parts": 1}),
    "megatron": (megatron, {"tp": 2}),
    "megatron-tp4": (megatron, {"tp": 4}),
    "meta": (consolidated, {"parts": 8}),
}


def run(options):
    print("| Format | Input GB | Seconds | Floor | Over the floor | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    peak = 0
    with scratch(WORK) as inputs, scratch(Path("/dev/shm")) as outputs:
        make_inputs(inputs, "1.1B", "base")
        for name in options.formats or FORMATS:
            writer = [sys.executable, "-m", "benchmarks.trainers", name, "--write", inputs]
            subprocess.run([*writer, "--ranks", str(options.ranks)], check=True)
            folder, out = inputs / name, outputs / "out"
            commands = {
                "floor": script("floor.py", inputs / "base" / "model.safetensors", out),
                name: ours(folder, out, "--tp", "2", "--device", "cpu"),
            }
            floor, (seconds, megabytes, _) = measure(commands, out, options.rounds).values()
            size = sum(file.stat().st_size for file in folder.rglob("*")) / 1e9
            times = f"{seconds:.2f} | {floor.seconds:.2f} | {seconds / floor.seconds:.2f}x"
            print(f"| {name} | {size:.1f} | {times} | {megabytes:.0f} |", flush=True)
            peak = max(peak, megabytes)
            shutil.rmtree(folder)
    if peak >= MOST_MEGABYTES:
        raise SystemExit(f"a conversion took {peak:.0f} MB, and the target is {MOST_MEGABYTES}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=", ".join(FORMATS))
    parser.add_argument("--ranks", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.formats) - set(FORMATS):
        parser.error(f"unknown formats: {', '.join(sorted(unknown))}")
    if options.write:  # a child's peak memory starts at its parent's, so only this one has torch
        import torch
        from safetensors.torch import load_file, save_file

        base, folder = options.write / "base", options.write / options.formats[0]
        folder.mkdir()
        shutil.copy(base / "config.json", folder)
        write, settings = FORMATS[folder.name]
        write(folder, load_file(base / "model.safetensors"), options.ranks, **settings)
    else:
        run(options)
