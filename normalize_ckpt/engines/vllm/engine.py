"""vLLM, whose releases are known from tables, or from asking the one that is installed."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

from normalize_ckpt.converters.quantized.listing import exempted, list_modules
from normalize_ckpt.converters.ranks.files import RankFiles
from normalize_ckpt.converters.ranks.origin import Origin
from normalize_ckpt.converters.repairs.templates import template_text
from normalize_ckpt.engines import base
from normalize_ckpt.engines.rank_layout import RankLayout
from normalize_ckpt.engines.vllm.from_tables import has_table, layout_from_tables
from normalize_ckpt.engines.vllm.rank_check import compare_with_release
from normalize_ckpt.engines.vllm.rules import RULES, runs_on_gpu
from normalize_ckpt.errors import EnvironmentFailure, UsageError
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.drafts import NEXTN, draft_names
from normalize_ckpt.mappings.language_models import ANY_TOWER
from normalize_ckpt.mappings.names import is_causal, is_pooled
from normalize_ckpt.mappings.packings import method_of
from normalize_ckpt.mappings.release import KNOWN_RELEASES, Release, label, parse_version
from normalize_ckpt.mappings.schemes import SCHEMES
from normalize_ckpt.mappings.vllm import parsers
from normalize_ckpt.mappings.vllm.kernels import SCHEMES_SINCE, missing_kernel
from normalize_ckpt.mappings.vllm.model_class import OLDEST_LAYOUT, Series
from normalize_ckpt.mappings.vllm.padded_sizes import require_head_dim_obeyed
from normalize_ckpt.mappings.vllm.quantized import METHODS
from normalize_ckpt.mappings.vllm.releases import WITHOUT_FLOAT16
from normalize_ckpt.mappings.vllm.remote import has_own_model, has_own_type
from normalize_ckpt.mappings.vllm.tables import NoRanksError, first_series
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.parallel import Parallel

TOWER_MODE = "mm-encoder-tp-mode"


class Vllm(base.Engine):
    name, title, newest = "vllm", "vLLM", KNOWN_RELEASES[-1]
    launch, probed, lora = ("vllm", "serve"), True, True
    streams_ranks = ("s3",)

    @classmethod
    def chosen_by(cls, options: Options) -> Self:
        if not (python := options.engine_python):
            return super().chosen_by(options)
        from normalize_ckpt.engines.vllm.probe_client import find_install

        found = find_install(python).versions["vllm"]
        if options.engine_version not in (None, version := parse_version(found)):
            message = f"{python} has vLLM {found}, which is not what --engine-version says"
            raise UsageError(message, "leave out --engine-version")
        return cls(version) if version else super().chosen_by(options)

    @property
    def release(self) -> Release:
        return Release(self.version, self.guessed)

    @property
    def is_known(self) -> bool:
        return self.release.is_known

    @property
    def vllm_series(self) -> Series:
        return self.release.series

    def rules(self) -> Sequence[base.Rule]:
        own = (partial(rule, release=self.release) for rule in RULES)
        return self.rename_scales, *own, *super().rules()

    def overlooks(self, code: str) -> bool:
        return self.release.overlooks(code) or super().overlooks(code)

    def avoids_float16(self, model_type: str) -> bool:
        return self.release.has(WITHOUT_FLOAT16, model_type)

    def require_paddable_heads(self, architecture: Architecture) -> str | None:
        return require_head_dim_obeyed(architecture, self.release)

    def objection_to(self, scheme: str, experts: bool, gpu: str | None) -> str:
        if self.version < (first := SCHEMES_SINCE[scheme][experts]):
            return f"vLLM is known to run {'experts in ' * experts}it only since {label(first)}"
        if gpu and missing_kernel(SCHEMES[scheme].settings([]), self.release.series, gpu):
            return f"{self} has no kernel for it on {gpu}"
        return ""

    def rank_layout(self, model: Model, options: Options) -> RankLayout:
        self._require_splittable(model, options.parallel)
        if options.engine_python or (
            not has_table(model, self.release) and base.installed_version(self.name) == self.version
        ):
            layout = _traced(model, options)
        else:
            layout = layout_from_tables(model, options, self.release)
        if layout.transformers_backend and (has_own_model(model) or has_own_type(model)):
            why = f"{self} would build it from the code that its auto_map names, which is never run"
            fix = "use --layout hf; or, if that code is the same as transformers', remove auto_map"
            raise NoRanksError(why, fix)
        return layout._replace(findings=[*layout.findings, *_unfit_flags(model, options.tp)])

    def check_ranks(self, model: Model, files: RankFiles, origin: Origin, options: Options) -> None:
        compare_with_release(model, files, origin, self.release, options.gpu_arch)
        runs_on_gpu(model, options, self.release)

    def parallel_flags(self, parallel: Parallel) -> base.Flags:
        flags: base.Flags = {"tensor-parallel-size": parallel.tp}
        flags |= {"pipeline-parallel-size": parallel.pp} if parallel.pp > 1 else {}
        return flags | ({"enable-expert-parallel": True} if parallel.ep else {})

    def rank_flags(self, model: Model, parallel: Parallel) -> base.Flags:
        """With `data`, each rank would want the whole tower, and only warn that it got a part."""
        split = _has_tower(model) and parallel.tp > 1
        return super().rank_flags(model, parallel) | ({TOWER_MODE: "weights"} if split else {})

    def parsers(self, model: Model) -> base.Flags:
        if self.release.series < parsers.OLDEST or not is_causal(model):
            return {}
        types = model.model_type, str(model.text_config.get("model_type"))
        fitting = partial(parsers.parser_for, model_types=types, template=template_text(model))
        flags: base.Flags = {}
        if name := fitting(parsers.REASONING):
            flags["reasoning-parser"] = name
        if name := fitting(parsers.TOOLS):
            flags |= {"enable-auto-tool-choice": True, "tool-call-parser": name}
        return flags

    def _require_splittable(self, model: Model, parallel: Parallel) -> None:
        """By a table or by a trace."""
        if self.release.series < OLDEST_LAYOUT:
            raise NoRanksError(
                f"the rank layout of vLLM before {label(OLDEST_LAYOUT)} is not known"
            )
        if self.release.series < (first := first_series(parallel)):
            raise NoRanksError(f"vLLM before {label(first)} has no rank files for pipeline stages")
        if model.packed and (method := method_of(model)) not in {known for known, _ in METHODS}:
            fix = "pass --dequantize, or use --layout hf"
            raise NoRanksError(
                f"it is quantized with {method}, and --dequantize was not given", fix
            )
        if is_pooled(model):
            raise NoRanksError("it is an embedding model, for which vLLM builds another class")
        if model.packed:
            list_modules(model)
            if modules := exempted(model):
                why = f"its quantization_config exempts {some(modules)}, which is quantized"
                raise NoRanksError(why, "correct the config, or pass --dequantize")


def _has_tower(model: Model) -> bool:
    nested = (key for key, value in model.config.items() if isinstance(value, dict))
    return any(ANY_TOWER.search(key) or key == "thinker_config" for key in nested)


def _unfit_flags(model: Model, tp: int) -> Iterator[Finding]:
    """The flags that people add for such a model, and the way out for each."""
    tower, mtp = _has_tower(model), draft_names(model) or model.text_config.get(NEXTN)
    unfit = {
        f"--{TOWER_MODE} data (use --layout hf)": tower and tp > 1,
        "--language-model-only or a --limit-mm-per-prompt of all 0 (use --text-only)": tower,
        "an MTP draft in --speculative-config (use --layout hf)": mtp,
    }
    if flags := [flag for flag, applies in unfit.items() if applies]:
        yield Finding("serve-flags-unfit", f"made rank files that do not fit {'; '.join(flags)}")


def _traced(model: Model, options: Options) -> RankLayout:
    from normalize_ckpt.engines.vllm.from_trace import layout_from_trace

    try:
        return layout_from_trace(model, options, options.engine_python or sys.executable)
    except (EnvironmentFailure, UsageError) as error:
        if options.engine_python:
            raise
        raise NoRanksError(error.message) from error  # nobody asked for this vLLM
