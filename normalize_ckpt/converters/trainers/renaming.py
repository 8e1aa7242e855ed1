"""From another trainer's names, in a file of any name or format, to Hugging Face's."""

import re
from collections.abc import Iterator

from normalize_ckpt.converters.trainers.arranged import apart
from normalize_ckpt.converters.trainers.dialects import DIALECTS, FUSED, GROUPED, Dialect
from normalize_ckpt.converters.trainers.params import sizes_of
from normalize_ckpt.converters.trainers.translate import unpermuted
from normalize_ckpt.converters.trainers.vendor_names import KEYS, QUERIES, ROPE_CACHE
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.families import family_of
from normalize_ckpt.mappings.files import CONFIG
from normalize_ckpt.model import Config, Model
from normalize_ckpt.tensors import Tensor

NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# torchtune calls a norm's weight its scale.
PARAMETERS = {"weight": "weight", "scale": "weight", "bias": "bias"}
NATIVE = ("ErgoFor", "MistralLarge")  # classes that are published and loaded under such names
ROTATED = {"self_attn.q_proj": QUERIES, "self_attn.k_proj": KEYS}


def translate_names(model: Model) -> None:
    if not (found := _recognize(model)):
        return
    dialect, prefix = found
    example = f"{prefix}{dialect.mark}.weight"
    wrong = f"the tensors have {dialect.owner}'s names, such as {example}"
    if model.model_type not in (*dialect.paired, *dialect.plain):
        message = f"{model.path}: {wrong}, which cannot be translated for {model.model_type}"
        fix = f"export the model in Hugging Face's format with {dialect.owner}'s own converter"
        if family_of(model):
            raise InputError(message, fix, "trainer-names", [example])
        model.log.refuse_unless_allowed("trainer-names", message, fix, [example])
        return
    caches = [name for name in model.weights if ROPE_CACHE.fullmatch(name.removeprefix(prefix))]
    names = {n: hf_name(dialect, n.removeprefix(prefix)) for n in model.weights if n not in caches}
    if unknown := [name for name, new in names.items() if not new]:
        message = f"{model.path}: {wrong}, and there is no Hugging Face name for {some(unknown)}"
        fix = (
            f"merge any adapter with {dialect.owner}'s own code; --drop what serving does not need"
        )
        raise InputError(message, fix, "trainer-names", unknown)
    paired = model.model_type in dialect.paired
    model.weights = _translated(model, names, paired)
    rows = " and its RoPE order of q_proj and k_proj" * paired
    done = f"converted {dialect.owner}'s tensor names{rows} to Hugging Face's"
    model.log.repair("vendor-names", wrong, done, model.weights)
    if caches:
        model.log.note("idle-dropped", f"dropped the RoPE cache {some(caches)}", caches)


def _recognize(model: Model) -> tuple[Dialect, str] | None:
    """With the prefix that a wrapper gave every name. Remote code may use any names."""
    native = "auto_map" in model.config or (model.architecture or "").startswith(NATIVE)
    for dialect in () if native else DIALECTS:
        embedding = f"{dialect.embedding}.weight"
        for prefix in (n.removesuffix(embedding) for n in model.weights if n.endswith(embedding)):
            # InternLM2's own names are gpt-fast's under a prefix.
            if f"{prefix}{dialect.mark}.weight" in model.weights and (
                not prefix or family_of(model)
            ):
                return dialect, prefix
    return None


def hf_name(dialect: Dialect, name: str) -> str:
    """Empty if there is none."""
    module, _, parameter = NUMBER.sub("{}", name).rpartition(".")
    if module not in dialect.modules or parameter not in PARAMETERS or "{" in name:
        return ""
    return f"{dialect.modules[module]}.{PARAMETERS[parameter]}".format(*NUMBER.findall(name))


def _translated(model: Model, names: dict[str, str], paired: bool) -> dict[str, Tensor]:
    sizes, tensors = sizes_of(model.path / CONFIG, model.config), dict[str, Tensor]()
    for old, new in names.items():
        for name, tensor in _arranged(model, old, new, sizes, paired):
            if tensors.setdefault(name, tensor) is not tensor:
                message = f"{model.path}: {old} and another tensor both stand for {name}"
                raise InputError(
                    message, "leave one of them out with --drop", "names-collide", [old]
                )
    return tensors


def _arranged(
    model: Model, old: str, new: str, sizes: Config, paired: bool
) -> Iterator[tuple[str, Tensor]]:
    tensor, module = model.weights[old], ".".join(new.split(".")[-3:-1])

    def require_heads(heads: int) -> None:
        if tensor.shape[:1] != (rows := heads * sizes["head_dim"],):
            message = f"{model.path}: {old} is {list(tensor.shape)}, but its heads need {rows} rows"
            fix = "use the config that these weights were trained with"
            raise InputError(message, fix, "config-mismatch", [old])

    if module in (FUSED, GROUPED):
        require_heads(sizes[QUERIES] + 2 * sizes[KEYS])
        shapes = [(sizes[n] * sizes["head_dim"], *tensor.shape[1:]) for n in (QUERIES, KEYS, KEYS)]
        parts = apart(tensor, shapes, sizes[KEYS] if module == GROUPED else 1)
        for letter, part in zip("qkv", parts, strict=True):
            yield new.replace(module, f"self_attn.{letter}_proj"), part
    elif paired and module in ROTATED:
        require_heads(heads := sizes[ROTATED[module]])
        yield new, unpermuted(tensor, heads)
    else:
        yield new, tensor
