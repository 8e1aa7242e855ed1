"""The settings that a run saved, held against the config: a wrong one can fit every shape."""

from collections.abc import Iterator
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.converters.megatron.folders import COMMON, Step
from normalize_ckpt.converters.repairs.config import ROPE
from normalize_ckpt.converters.trainers.arranged import RIGHT_CONFIG
from normalize_ckpt.errors import InputError, require_present
from normalize_ckpt.findings import shown
from normalize_ckpt.formats.access import open_binary
from normalize_ckpt.formats.budget import Budget
from normalize_ckpt.formats.jsonfile import read_object, read_text
from normalize_ckpt.formats.pickles import Record
from normalize_ckpt.formats.refusals import cut_short, damaged, expecting
from normalize_ckpt.formats.torch_file import read_archive, read_torch_file
from normalize_ckpt.mappings import megatron
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.by_layer import FULL
from normalize_ckpt.model import Config
from normalize_ckpt.tensors import Extent

COMMON_STATE = "common_state/shard_0_1"  # where later releases keep what common.pt had
# The files of Megatron-Bridge, NeMo and verl, and the section of each that describes the model.
FILES = {"run_config.yaml": "model", "context/model.yaml": "config", "transformer_config.json": ""}
LARGEST_YAML = 1 << 20
DIFFERS = "settings-differ"


class RunSettings(NamedTuple):
    """Under the names of Megatron's TransformerConfig. `paths` are the files that had them."""

    values: Config
    paths: list[Path]

    @property
    def by_swift(self) -> bool:
        return bool(self.values.keys() & {"tuner_type", "train_type"})

    @property
    def base(self) -> Any:
        """The model that the run started from."""
        return self.values.get("hf_model_id") or (self.by_swift and self.values.get("model"))


def read_settings(step: Step, common_state: Extent | None) -> RunSettings:
    values, paths = dict[str, Any](), []
    if common := _common(step, common_state):
        paths.append(common[0])
        with expecting(paths[0], "its record of the arguments"):
            args = common[1].get("args") or {}
            values |= _from_arguments(dict(args.state if type(args) is Record else args))
    for name, section in FILES.items():
        if (path := step.folder / name).exists():
            paths.append(path)
            values |= _from_config(_yaml_section(path, section) if section else read_object(path))
    plain = {key: _plain(value) for key, value in values.items() if type(key) is str}
    return RunSettings(_with_implied(plain), paths)


def _common(step: Step, state: Extent | None) -> tuple[Path, Any] | None:
    if (path := step.shards / COMMON).exists():
        return path, read_torch_file(path, 1 << 30).root
    if not state:
        return None
    if state.offset + state.length > require_present(state.path).stat().st_size:
        raise cut_short(state.path, "the run's settings end beyond that")
    with open_binary(state.path) as file, expecting(state.path, "its record of the run"):
        return state.path, read_archive(file, state, Budget(state.path, 1 << 30)).root[0]


def _yaml_section(path: Path, section: str) -> Config:
    import yaml

    try:
        if len(text := read_text(path)) > LARGEST_YAML:
            raise ValueError("it is too long")
        return dict(yaml.safe_load(text)[section])
    except (yaml.YAMLError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise damaged(path, f"it is not YAML with a section called {section}") from error


def _from_arguments(args: Config) -> Config:
    """Megatron-LM ignores the number of groups unless it is told to group."""
    values = args | {new: args[old] for old, new in megatron.ARGUMENTS.items() if old in args}
    if args.get("group_query_attention") is False:
        values["num_query_groups"] = args.get("num_attention_heads")
    if args.get("use_rope_scaling") is False:
        values["rope_scaling_factor"] = 1
    return values


def _from_config(config: Config) -> Config:
    """Megatron-Bridge saves gate and up end to end, however it holds them in memory."""
    values = {key: value for key, value in config.items() if "glu_interleave" not in str(key)}
    if config.get("rope_scaling") is not True:  # Llama 3's may be applied by a subclass
        values.pop("rope_scaling_factor", None)
    if isinstance(function := config.get("activation_func"), dict):
        values["swiglu"] = "silu" in str(_plain(function.get("_target_")))
    return values


def _plain(value: Any) -> Any:
    """A list, such as Gemma's two thetas or the sides of a window, counts as its largest number."""
    if type(value) in (list, tuple):
        return max((item for item in value if type(item) in (int, float)), default=None)
    return value if type(value) in (bool, int, float, str) else None


def _with_implied(values: Config) -> Config:
    """Where Megatron's setting and the config's are not the same thing."""
    if values.get("multi_latent_attention"):
        plain = values.get("rope_type") == "rope"
        values["rope_scaling_factor"] = 1 if plain else values.get("rotary_scaling_factor")
    if (unnormalized := values.get("moe_router_pre_softmax")) is not None:
        softmax = values.get("moe_router_score_function", "softmax") == "softmax"
        values["moe_router_pre_softmax"] = not (unnormalized and softmax)
    if values.get("moe_router_topk_scaling_factor", 1) is None:
        values["moe_router_topk_scaling_factor"] = 1
    return values


def hold_against(saved: RunSettings, architecture: Architecture) -> None:
    model, values = architecture.model, saved.values
    if not values.get("num_attention_heads"):
        message = "the checkpoint does not record its settings, so only its shapes confirm the "
        message += "config; check its heads, RoPE and norms against those of the run"
        model.log.warn("settings-unrecorded", message)
    for key, trained, given in _differing(megatron.SIZES, saved, architecture):
        message = f"{model.path} was trained with {key} {trained}, but the config has {given}"
        raise InputError(message, RIGHT_CONFIG, "config-mismatch", [key])
    for key, trained, given in _differing(megatron.ARITHMETIC, saved, architecture):
        wrong = f"{model.path} was trained with {key} {trained}, but the config has {given}"
        fix = f"use this run's own config, or pass --set {key}={trained}"
        model.log.refuse_unless_allowed(DIFFERS, wrong, fix, [key])
    for key, usual in megatron.FIXED.items():
        governed = model.text_config.get(megatron.GOVERNED_BY.get(key, ""))
        if (value := values.get(key)) not in (None, *usual) and not governed:
            wrong = f"{model.path} was trained with {key} {shown(value)}, "
            wrong += f"which {model.architecture} does not follow"
            fix = "use the config of an architecture that does"
            model.log.refuse_unless_allowed(DIFFERS, wrong, fix, [key])


def _differing(
    table: dict[str, dict[str, str]], saved: RunSettings, architecture: Architecture
) -> Iterator[tuple[str, str, str]]:
    """The config's key, Megatron's value for it, and the config's."""
    for axis in filter(architecture.axes.__contains__, table):
        for theirs, key in table[axis].items():
            trained = saved.values.get(theirs)
            given = _configured(architecture, key, trained)
            if None not in (trained, given) and not _same(trained, given):
                name = key if "." in key else architecture.settings.place(key)[1]
                yield name, shown(trained), shown(given)


def _same(a: Any, b: Any) -> bool:
    """One of the two may have been through float32."""
    return bool(a == b or (type(a) is type(b) is float and isclose(a, b, rel_tol=1e-6)))


def _configured(architecture: Architecture, key: str, trained: Any) -> Any:
    config, rope = architecture.model.text_config, dict[str, Any]()
    for part in (config.get(ROPE), config.get("rope_scaling")):
        own = part.get(FULL, part) if isinstance(part, dict) else None
        rope |= own if isinstance(own, dict) else {}
    if key == "rope_scaling.factor":  # people switch YaRN on only for serving
        counts = trained != 1 or "llama3" in (rope.get("rope_type"), rope.get("type"))
        return rope.get("factor", 1) if counts else 1
    assumed = megatron.ASSUMED | megatron.FAMILIES[architecture.family.model_type]
    given = (rope.get(key), architecture.settings.get(key), assumed.get(key))
    return next((value for value in given if value is not None), None)
