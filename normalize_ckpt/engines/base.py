"""What the rest of the code may ask of an engine, and the answers that hold for most."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar, Self

from normalize_ckpt.converters.quantized.listing import list_modules, unexempted
from normalize_ckpt.converters.ranks.files import RankFiles
from normalize_ckpt.converters.ranks.origin import Origin
from normalize_ckpt.converters.repairs.config_fields import judge_served_sampling
from normalize_ckpt.dtypes import DType
from normalize_ckpt.engines.rank_layout import RankLayout
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.packings import packing_of
from normalize_ckpt.mappings.release import Version, label, parse_version
from normalize_ckpt.mappings.vllm.files import rank_file
from normalize_ckpt.mappings.vllm.limits import OWN_SCALE_NAMES, Quantized
from normalize_ckpt.mappings.vllm.model_class import NEWEST_LAYOUT, Series
from normalize_ckpt.mappings.vllm.padded_sizes import UnpaddableError
from normalize_ckpt.mappings.vllm.releases import WITHOUT_FLOAT16
from normalize_ckpt.mappings.vllm.tables import NoRanksError
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.parallel import Parallel

Flags = dict[str, str | int]  # by name, as the engine's YAML file has them
Rule = Callable[[Model, Options], None]  # it repairs the model, logs a problem or refuses
# Servers stop at the tokenizer's end token and never pad, so only transformers minds these.
HARMLESS_TO_SERVERS = ("token-ids-set", "pad-token-missing")


@dataclass(frozen=True)
class Engine:
    """An engine at one release, which is `guessed` if nobody named one and none is installed."""

    version: Version
    guessed: bool = False

    name: ClassVar[str]  # for --target, and of its package
    title: ClassVar[str]
    newest: ClassVar[Version]
    launch: ClassVar[tuple[str, ...]] = ()  # before the folder; empty if it is no server
    overlooked: ClassVar[frozenset[str]] = frozenset()  # the problems that do not stop it
    probed: ClassVar[bool] = False  # --engine-python can ask it
    lora: ClassVar[bool] = False  # --no-merge can write for it
    streams_ranks: ClassVar[tuple[str, ...]] = ()  # the kinds of bucket that it loads them from
    needs_record: ClassVar[bool] = False  # rank files can be judged only by rank-layout.json

    @classmethod
    def chosen_by(cls, options: Options) -> Self:
        """The release that was asked for, else the one installed beside us, else the newest."""
        version = options.engine_version or installed_version(cls.name)
        return cls(version or cls.newest, guessed=not version)

    def __str__(self) -> str:
        return f"{self.title} {self.label}"

    @property
    def label(self) -> str:
        return label(self.version)

    @property
    def is_known(self) -> bool:
        return self.version == self.newest

    @property
    def vllm_series(self) -> Series:
        """The one whose limits on splitting quantized weights it shares."""
        return NEWEST_LAYOUT

    def rules(self) -> Sequence[Rule]:
        return _require_architecture, _sampling, self._float16

    def overlooks(self, code: str) -> bool:
        return code in self.overlooked or (bool(self.launch) and code in HARMLESS_TO_SERVERS)

    def avoids_float16(self, model_type: str) -> bool:
        """Whether it chooses another dtype by itself."""
        return False

    def require_paddable_heads(self, architecture: Architecture) -> str | None:
        """Raises unless it obeys head_dim, which padded heads need. May return a warning."""
        name = architecture.model.architecture
        raise UnpaddableError(f"{name} of {self} is not known to honour head_dim")

    def objection_to(self, scheme: str, experts: bool, gpu: str | None) -> str:
        """Why it could not run a model, perhaps with `experts`, in this scheme of --quantize."""
        return ""

    def rank_layout(self, model: Model, options: Options) -> RankLayout:
        raise NoRanksError(f"no rank layout of {self} is known")

    def rank_file(self, parallel: Parallel, gpu: int, part: int) -> str:
        return rank_file(parallel, gpu, part)

    def check_ranks(self, model: Model, files: RankFiles, origin: Origin, options: Options) -> None:
        """Logs why sound rank files that were written for this engine do not fit this release."""
        if not self.is_known:
            model.log.skipped("ranks-unjudged", f"their layout on {self} is not known")
        if origin.record and not origin.record.is_for(model.config):
            model.log.skipped("ranks-unjudged", "the config has changed since the files were made")

    def parallel_flags(self, parallel: Parallel) -> Flags:
        return {}

    def rank_flags(self, model: Model, parallel: Parallel) -> Flags:
        return {"load-format": "sharded_state"}

    def serve_flags(self, model: Model, layout: str, options: Options) -> Flags:
        flags = self.parallel_flags(options.parallel)
        if layout == "ranks":
            flags |= self.rank_flags(model, options.parallel)
        if (layout == "ranks" or options.dtype) and model.declared_dtype:
            flags["dtype"] = model.declared_dtype.label
        return flags

    def serve_file(self, flags: Flags) -> dict[str, bytes]:
        text = "".join(f"{name}: {str(value).lower()}\n" for name, value in flags.items())
        return {f"{self.name}.yaml": text.encode()} if self.launch else {}

    def serve_command(self, folder: Path, flags: Flags, remote_code: bool) -> list[str]:
        """Trusting remote code is left to whoever types this, so the YAML file never does."""
        words = [*self.launch, str(folder), *_words(flags)]
        return words + ["--trust-remote-code"] * remote_code if self.launch else []

    def parsers(self, model: Model) -> Flags:
        """The flags with which it parses the model's reasoning and tool calls."""
        return {}

    def chat_flags(self, model: Model) -> str | None:
        """They change what a client gets back, so they are only a hint beside the command."""
        return " ".join(_words(self.parsers(model))) or None

    def exempt_plain_projections(self, model: Model, options: Options) -> None:
        """Every loader builds a projection as a quantized one, unless the config exempts it."""
        sound = model.packed and not model.log.refusals
        quantized = Quantized.of(architecture_of(model)) if sound else None
        plain = [name for name in quantized.expected() if "proj" in name] if quantized else []
        if plain and (modules := unexempted(model, plain)):
            wrong = f"{self.title} would load the unquantized {some(modules)} as quantized"
            model.log.repairable("modules-listed", wrong, modules)
            list_modules(model)

    def rename_scales(self, model: Model, options: Options) -> None:
        """Servers read a vendor's own names for FP8 scales only in that vendor's models."""
        packing = packing_of(model)
        if not packing or not packing.spellings or model.model_type in OWN_SCALE_NAMES:
            return
        parts = {own: part for part, own in packing.spellings.items()}
        split = (name.rpartition(".") for name in sorted(model.packed))
        names = {
            f"{module}.{own}": f"{module}.{parts[own]}" for module, _, own in split if own in parts
        }
        model.weights = {names.get(name, name): weight for name, weight in model.weights.items()}
        model.packed = {names.get(name, name) for name in model.packed}
        wrong = f"{self.title} has no parameter named {some(names)}"
        done = "renamed " + " and ".join(f"each {own} to {part}" for own, part in parts.items())
        model.log.repair("scales-renamed", wrong, done, names)

    def _float16(self, model: Model, options: Options) -> None:
        """It is their activations that overflow, so no weight shows it."""
        if model.model_type not in WITHOUT_FLOAT16:
            return
        message = f"{model.model_type} overflows in float16, and generates empty or garbled text"
        if options.dtype is DType.F16:
            raise InputError(f"{model.path}: {message}", "use --dtype bfloat16", "float16-unstable")
        if not options.dtype and model.declared_dtype is DType.F16:
            fix = "serve or convert it with --dtype bfloat16"
            if self.avoids_float16(model.model_type):
                model.log.warn("float16-unstable", f"{message}; {fix}", ["dtype"])
            else:
                model.log.unrepairable("float16-unstable", message, fix, ["dtype"])


def _words(flags: Flags) -> Iterator[str]:
    for name, value in flags.items():
        yield from [f"--{name}"] if value is True else [f"--{name}", str(value)]


def _require_architecture(model: Model, options: Options) -> None:
    if not model.architecture:
        wrong = "the config has no architectures"
        fix = "name the model's class in transformers, with --set architectures=NAME"
        model.log.unrepairable("architecture-missing", wrong, fix, ["architectures"])


def _sampling(model: Model, options: Options) -> None:
    judge_served_sampling(model)


def installed_version(package: str) -> Version | None:
    if not find_spec(package):
        return None
    from importlib import metadata

    return parse_version(next((each.version for each in metadata.distributions(name=package)), ""))
