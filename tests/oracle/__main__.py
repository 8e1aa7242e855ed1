"""The official vLLM wheel as a judge, on a CPU. It runs in an environment of its own.

Each line of stdin is a job, and gets one line on stdout: null, or what went wrong.
    folder   what to serve
    flags    engine arguments, as vllm.yaml has them, and `sm`, the GPU's compute capability
    against  a folder that vLLM's default loader must turn into the very same parameters
    within   or into parameters that the quantized ones are so close to, once decoded
    exact    if true, not even the last bit of an exponential may differ from that folder's
    adapter  a LoRA to apply, as --enable-lora would
    save     a folder for save_sharded_state's files, which it writes after processing the weights
    config_only      if true, only the config and the generation config are read
    tokens, logits   a prompt, and the file to save its logits to. With a speculative config in
             the flags, that file gets the draft model's parameters, and with an adapter but no
             prompt, its change to each layer
"""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_LOGGING_STREAM="ext://sys.stderr")
os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")  # keeps fork() safe

import torch
from safetensors.torch import save_file

from tests.oracle.decoded import compare_decoded
from tests.oracle.host_cuda import pretend_capability, pretend_cuda
from tests.oracle.lora import apply_adapter
from tests.oracle.more_layers import pretend_more_layers
from tests.oracle.one_rank import build, compare, draft_state, logits_of, save

TIMEOUT_SECONDS = 300


def configure(folder, flags):
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import get_model_architecture

    config = EngineArgs(
        model=folder,
        **{name.replace("-", "_"): value for name, value in flags.items()},
        skip_tokenizer_init=True,
        use_tqdm_on_load=False,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
    ).create_engine_config()
    get_model_architecture(config.model_config)  # imported once here; the ranks inherit it
    get_checkpoint_conversion_mapping("")
    return config


@torch.no_grad()
def run_rank(job, configs, rank, scratch):
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    doing = "joining"
    try:
        config, store = configs[0], (scratch / "store").as_uri()
        sizes = config.parallel_config
        tp, pp = sizes.tensor_parallel_size, sizes.pipeline_parallel_size
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(tp * pp, rank, store, rank, "gloo")
            distributed.initialize_model_parallel(tp, pp)
        doing = "building the reference"
        references = list(map(build, configs[1:]))
        doing = "loading"
        model = build(config)
        for reference in references:
            if within := job.get("within"):
                compare_decoded(model, reference, within)
            else:
                compare(model, reference, job.get("exact"))
        torch.distributed.barrier()  # a failure after this says that every rank has loaded
        if job.get("save"):
            doing = "saving"
            save(model, config, job["save"])
        if config.speculative_config:
            doing = "loading the draft"
            draft = draft_state(config)
            if rank == 0:
                save_file(draft, job["logits"])
        doing = "the forward pass"
        if job.get("adapter"):
            save_file(apply_adapter(model, config, job["adapter"]), job["logits"])
        if job.get("tokens"):
            logits = logits_of(model, config, torch.tensor(job["tokens"]))
            if rank == 0:
                save_file({"logits": logits.float().contiguous()}, job["logits"])
        torch.distributed.barrier()
    except Exception as error:
        with (scratch / "errors").open("a") as errors:
            print(f"rank {rank}, {doing}: {error!r}", file=errors)
        raise


def read_configs(folder):
    """As the server does at its start, and for a request that leaves sampling to the model."""
    from vllm.config import ModelConfig
    from vllm.sampling_params import SamplingParams

    config = ModelConfig(folder, skip_tokenizer_init=True)
    sampling = SamplingParams(**config.get_diff_sampling_param())
    sampling.update_from_generation_config(config.try_get_generation_config())


def run_job(job):
    pretend_capability(job["flags"].pop("sm", 90))
    configs = [configure(job["folder"], job["flags"])]
    if job.get("against"):
        configs.append(configure(job["against"], job["flags"] | {"load-format": "auto"}))
    with tempfile.TemporaryDirectory() as name:
        fork, scratch = multiprocessing.get_context("fork"), Path(name)
        gpus = range(configs[0].parallel_config.world_size)
        ranks = [fork.Process(target=run_rank, args=(job, configs, r, scratch)) for r in gpus]
        gc.freeze()  # or each rank would copy every page that the collector visits
        for process in ranks:
            process.start()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (
            alive := [p.sentinel for p in ranks if p.is_alive()]
        ) and time.monotonic() < deadline:
            if any(process.exitcode for process in ranks):
                break
            wait(alive, timeout=1)
        for process in ranks:
            process.kill()
            process.join()
        if (scratch / "errors").exists():
            raise RuntimeError((scratch / "errors").read_text().splitlines()[0])
        if any(codes := [process.exitcode for process in ranks]):
            raise RuntimeError(f"a rank crashed or timed out; exit codes {codes}")


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    pretend_cuda(90)
    pretend_more_layers()
    for line in sys.stdin:
        try:
            job = json.loads(line)
            problem = read_configs(job["folder"]) if job.get("config_only") else run_job(job)
        except Exception as error:
            traceback.print_exc()
            problem = f"{type(error).__name__}: {error}"
        print(json.dumps(problem), file=answers, flush=True)
