"""`check --engine-python`: whether the installed engine would load a folder, in its own words."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from normalize_ckpt.converters.hf.reader import read_hf
from normalize_ckpt.converters.ranks.files import FROM_SOURCE
from normalize_ckpt.engines.rank_check import Judged, source_weights
from normalize_ckpt.engines.rank_layout import headers_of
from normalize_ckpt.engines.vllm import probe_client
from normalize_ckpt.engines.vllm.from_trace import gaps
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.drafts import draft_prefixes
from normalize_ckpt.mappings.vllm.files import RANK_FORMAT
from normalize_ckpt.mappings.vllm.model_class import GPUS
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.trace import Header

# What was not judged, and an answer from the engine settles.
SETTLED = ("tensors-unjudged", "architecture-unjudged", "engine-unjudged")


def ask_engine(model: Model, path: Path, options: Options) -> None:
    """Adds its answer to the findings of the `model` that was read from `path`."""
    asking = _Asking(model, options)
    if model.format in ("safetensors", "pytorch") and model.sources[0].path == path:
        asking.about_folder(path)
    else:
        asking.give_up("it can be asked only about a Hugging Face model folder")


def ask_about_ranks(judged: Judged, options: Options) -> None:
    _Asking(judged.model, options).about_ranks(judged)


class _Asking:
    def __init__(self, model: Model, options: Options) -> None:
        assert options.engine_python
        install = probe_client.find_install(options.engine_python)
        self.model, self.install, self.options = model, install, options
        self.engine = f"vLLM {install.versions['vllm']}"

    def ask(
        self, about: Model, weights: Mapping[str, Header], gpu: str | None
    ) -> probe_client.Answer:
        dtype = about.declared_dtype if about.format == RANK_FORMAT else None
        label = dtype.label if dtype else "auto"
        question = probe_client.Question(about, weights, label, self.options.parallel, gpu)
        return probe_client.ask(self.install, question)

    def give_up(self, why: str) -> None:
        self.model.log.skipped("engine-unasked", f"{self.engine} gave no verdict: {why}")

    def settle(
        self,
        answer: probe_client.Answer,
        fix: str,
        settled: Iterable[str],
        repairable: bool = False,
    ) -> None:
        log = self.model.log
        if not answer.trace and not answer.rejected:
            return self.give_up(answer.why)
        log.withdraw(*settled)
        if answer.trace:
            drafts = draft_prefixes(self.model)  # they are for another of vLLM's models
            ignored = [name for name in answer.trace.ignored() if not name.startswith(drafts)]
            return log.findings.extend(gaps(self.engine, self.model, ignored, answer.defaults))
        wrong, name = (
            f"{self.engine} would not load it correctly: {answer.why}",
            self.model.path.name,
        )
        if repairable:
            return log.repairable("engine-rejects", wrong, [name])
        return log.unrepairable("engine-rejects", wrong, fix, [name])

    def about_folder(self, path: Path) -> None:
        model, stored = self.model, read_hf(path, "source", None)
        if stored.log.refusals or not path.is_dir():
            return self.give_up("this is not a folder with a config and weights")
        gpu = self.options.gpu_arch or GPUS[0]  # whether it loads does not depend on it
        answer = self.ask(stored, headers_of(stored), gpu)
        fix = "correct what it names, or use another release of vLLM"
        convertible = answer.rejected and not model.log.refusals
        repairable = convertible and bool(self.ask(model, headers_of(model), gpu).trace)
        return self.settle(answer, fix, SETTLED, repairable)

    def about_ranks(self, judged: Judged) -> None:
        model, files, origin = judged
        if not files or not (weights := source_weights(judged)):
            return self.give_up("nothing says what weights the rank files were made from")
        record = origin and origin.record
        gpu = self.options.gpu_arch or (record.gpus if record else GPUS)[0]
        answer = self.ask(model, weights, gpu)
        unsure = answer.trace and origin and origin.unsure  # of what the files hold
        self.settle(answer, FROM_SOURCE, SETTLED if unsure else (*SETTLED, "ranks-unjudged"))
        if not (now := answer.trace):
            return None
        moved = files.misfits(now.ranks) or (record.trace.differences(now) if record else [])
        if moved and not model.log.has_problem("ranks-wrong"):
            wrong = f"{self.engine} expects other tensors or values than the files have"
            model.log.repairable("ranks-wrong", f"{wrong}: {some(moved)}", moved)
        elif not moved and not record:
            message = "names and shapes fit, but nothing records which release the files are for"
            model.log.warn("ranks-unrecorded", message)
        return None
