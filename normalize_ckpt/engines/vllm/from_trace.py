"""Rank files whose layout comes from the engine itself."""

from collections.abc import Iterator

from normalize_ckpt.engines.rank_layout import RankLayout, headers_of
from normalize_ckpt.engines.vllm import probe_client
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.mappings.vllm.kv_scales import needed_defaults
from normalize_ckpt.mappings.vllm.model_class import GPUS
from normalize_ckpt.mappings.vllm.tables import NoRanksError, gpu_unstated, is_gpu_specific
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options

LARGEST_EXP = 1 << 22  # elements: it is computed whole


def layout_from_trace(model: Model, options: Options, python: str) -> RankLayout:
    install, dtype = probe_client.find_install(python), model.declared_dtype
    parallel, weights = options.parallel, headers_of(model)
    assert dtype
    question = probe_client.Question(model, weights, dtype.label, parallel, options.gpu_arch)
    answer, engine = probe_client.ask(install, question), f"vLLM {install.versions['vllm']}"
    if not (trace := answer.trace):
        verb = "would not load it as it is" if answer.rejected else "could not be traced"
        raise NoRanksError(f"{engine} {verb}: {answer.why}")
    if not options.gpu_arch and is_gpu_specific(answer.gpus):
        raise gpu_unstated(engine)
    for name, steps in trace.steps.items():
        slots = (own[name] for own in trace.ranks if name in own)
        sizes = (model.weights[weight].size for slot in slots for weight, _ in slot.pieces)
        if any(step.operation == "exp" for step in steps) and max(sizes) > LARGEST_EXP:
            raise NoRanksError(f"{name} is the exponential of a large tensor")
    done = Finding("traced", f"sharded the model for {parallel} as the installed {engine} does")
    findings = [done, *gaps(engine, model, trace.ignored(), answer.defaults)]
    if not options.gpu_arch and (other := probe_client.ALSO_TRIED) not in answer.gpus:
        message = f"the rank files may not fit {other} GPUs; for those, pass --gpu-arch {other}"
        findings.append(Finding("gpu-specific", message, warning=True))
    gpus = tuple(gpu for gpu in answer.gpus if gpu in (*GPUS, options.gpu_arch))
    return RankLayout(trace, install.versions, gpus, findings, answer.transformers_backend)


def gaps(
    engine: str, model: Model, ignored: list[str], defaults: tuple[str, ...]
) -> Iterator[Finding]:
    if ignored:
        message = f"{engine} ignores {some(ignored)}"
        yield Finding("engine-ignores", message, tuple(ignored), warning=True)
    if defaults := needed_defaults(defaults, model.weights):
        message = f"the checkpoint has no weight for {some(defaults)}, so {engine} uses a default"
        yield Finding("engine-defaults", message, defaults, warning=True)
