"""`convert --eval`: runs an output before it is published. Needs the `eval` extra."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from normalize_ckpt.commands.evaluate import no_generator
from normalize_ckpt.converters.load import Request
from normalize_ckpt.converters.locate import as_local
from normalize_ckpt.errors import InputError
from normalize_ckpt.evaluation.library import quietly
from normalize_ckpt.evaluation.live import live_network
from normalize_ckpt.evaluation.network import Machine, Network
from normalize_ckpt.evaluation.sources import load_decoded
from normalize_ckpt.evaluation.verdict import Trial
from normalize_ckpt.findings import Finding
from normalize_ckpt.formats.access import as_folder
from normalize_ckpt.pipeline.plan import Plan
from normalize_ckpt.report import Evaluation, Progress
from normalize_ckpt.tensors import recipes

WITHOUT_EVAL = "leave out --eval"


class Gate:
    """Making one refuses a job whose output could not be evaluated, before anything is written."""

    def __init__(self, source: str, plan: Plan, destination: Path) -> None:
        assert plan.options.criteria
        self._plan, self._criteria, self._destination = plan, plan.options.criteria, destination
        self._machine = Machine(plan.options.device, plan.options.max_memory)
        self._source = load_decoded(source, plan.options.request)
        with quietly():
            if why := no_generator(self._source.model):
                raise InputError(f"--eval cannot judge it: {why}", WITHOUT_EVAL, "cannot-run")
            Trial(self._source.model, self._criteria, self._machine)
            if self._source.adapters and self._criteria.max_kl is not None:
                self._reference([])  # PEFT may be unable to run them

    def judge(self, files: Mapping[str, Path | bytes], progress: Progress | None) -> Evaluation:
        """Reads the output's files anew, wherever they wait, and raises unless it passes."""
        with as_folder(files, streamed=True) as folder:
            result = self._evaluate(folder, progress)
        for fault in result.findings:
            fix = f"see `normalize-ckpt explain {fault.code}`, or {WITHOUT_EVAL}"
            raise InputError(f"the output fails --eval: {fault.message}", fix, fault.code)
        return result

    def _evaluate(self, folder: Path, progress: Progress | None) -> Evaluation:
        request, notes = Request(), list[Finding]()
        if self._plan.layout == "adapter":
            request = self._source.request._replace(base=as_local(self._source.model.path), lora=())
        model = load_decoded(as_local(folder), request).model
        model.path = self._destination
        with quietly():
            trial = Trial(model, self._criteria, self._machine._replace(progress=progress))
            result = trial.run(self._reference(notes))
        return replace(result, notes=(*result.notes, *notes))

    def _reference(self, notes: list[Finding]) -> Network | None:
        """The source, if the job changes its numbers or --max-kl asks."""
        asked = self._criteria.max_kl is not None
        computes = any(any(recipes(weight)) for weight in self._plan.model.weights.values())
        computes = computes or bool(self._plan.options.quantize)
        if not (asked or computes or self._source.adapters):
            return None
        try:
            return live_network(self._source, self._machine)
        except InputError as error:
            if asked:
                raise InputError(error.message, "leave out --max-kl", error.code) from error
            message = f"the KL divergence from the source is unknown: {error.message}"
            notes.append(Finding("kl-unmeasured", message, warning=True))
            return None
