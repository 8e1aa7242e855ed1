"""`check --engine-python`: whether the installed engine would load a folder, in its own words."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from normalize_ckpt.converters import hf, ranks
from normalize_ckpt.findings import Problem, some
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.vllm.schemes import GPUS
from normalize_ckpt.model import Model
from normalize_ckpt.pipeline import probing
from normalize_ckpt.pipeline.arrangement import headers_of
from normalize_ckpt.pipeline.options import Options
from normalize_ckpt.pipeline.traced import gaps
from normalize_ckpt.trace import Header

# The doubts that an answer from the engine settles.
SETTLED = ("tensors-unjudged", "architecture-unjudged", "engine-unjudged", "ranks-unjudged")


def ask_engine(model: Model, path: Path, options: Options) -> None:
    """Adds its answer to the findings of the `model` that was read from `path`."""
    assert options.engine_python
    install = probing.find_install(options.engine_python)
    asking = _Asking(model, install, options)
    if model.format == ranks.FORMAT:
        asking.about_ranks()
    elif model.format in ("safetensors", "pytorch") and model.sources[0].path == path:
        asking.about_folder(path)
    else:
        asking.give_up("only a model's own folder can be put to it")


class _Asking:
    def __init__(self, model: Model, install: probing.Install, options: Options) -> None:
        self.model, self.install, self.options = model, install, options
        self.engine = f"vLLM {install.versions['vllm']}"

    def ask(self, about: Model, weights: Mapping[str, Header], gpu: str | None) -> probing.Answer:
        dtype = about.declared_dtype if about.format == ranks.FORMAT else None
        label = dtype.label if dtype else "auto"
        question = probing.Question(about, weights, label, self.options.parallel, gpu)
        return probing.ask(self.install, question)

    def give_up(self, why: str) -> None:
        self.model.doubt("engine-unasked", f"{self.engine} gave no verdict: {why}")

    def settle(self, answer: probing.Answer, fix: str) -> None:
        model = self.model
        if not answer.trace and not answer.rejected:
            return self.give_up(answer.why)
        model.doubts = [doubt for doubt in model.doubts if doubt.code not in SETTLED]
        if answer.trace:
            return model.findings.extend(gaps(self.engine, answer.trace.ignored(), answer.defaults))
        message = f"{self.engine} would not load it soundly: {answer.why}"
        return model.problems.append(Problem("engine-rejects", message, (model.path.name,), fix))

    def about_folder(self, path: Path) -> None:
        model, stored = self.model, hf.read_hf(path, "source", None)
        if stored.refusals or not path.is_dir():
            return self.give_up("it is no folder with a config and weights")
        gpu = self.options.gpu_arch or GPUS[0]  # whether it loads does not depend on it
        answer = self.ask(stored, headers_of(stored), gpu)
        self.settle(answer, "correct what it names, or use another release of vLLM")
        if answer.rejected and not model.refusals and self.ask(model, headers_of(model), gpu).trace:
            model.problems[-1] = replace(model.problems[-1], fix="convert it", repairable=True)
        return None

    def about_ranks(self) -> None:
        model = self.model
        if model.refusals or self.options.tp != ranks.count_ranks(model.path):
            return None  # what is wrong has been told
        record = ranks.read_record(model.path)
        if not (weights := record.trace.weights if record else _by_table(model)):
            return self.give_up("nothing says what weights the rank files were made from")
        gpu = self.options.gpu_arch or (record.gpus if record else GPUS)[0]
        self.settle(answer := self.ask(model, weights, gpu), ranks.FROM_SOURCE)
        if not (now := answer.trace):
            return None
        with model.refusals.kept():
            ranks.require_layouts(model, now.ranks, self.engine)
            if record and (moved := record.trace.differences(now)):
                wrong = f"{self.engine} would load them, but expects other values in {some(moved)}"
                model.flaw("ranks-wrong", wrong, ranks.FROM_SOURCE, moved)
        if not record:
            message = "names and shapes fit, but nothing records which release the files are for"
            model.warn("ranks-unrecorded", message)
        return None


def _by_table(model: Model) -> dict[str, Header]:
    architecture, dtype = architecture_of(model), model.declared_dtype
    if not architecture or not dtype or "quantization_config" in model.config:
        return {}
    head = architecture.head if architecture.settings.get("tie_word_embeddings") else None
    return {row.name: Header(dtype, row.shape) for row in architecture.rows() if row.name != head}
