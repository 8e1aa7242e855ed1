"""Turns one module's low-rank factors into deltas on the weights that they change."""

import struct
from collections.abc import Iterator
from math import prod

from normalize_ckpt.converters.adapters import fusion
from normalize_ckpt.converters.adapters.adapter import Factors
from normalize_ckpt.converters.adapters.experts import expert_weights
from normalize_ckpt.converters.adapters.old_peft import embedding_factor
from normalize_ckpt.converters.adapters.settings import THROUGH_PEFT
from normalize_ckpt.converters.adapters.stacks import STACK, stacked_weights
from normalize_ckpt.converters.adapters.targets import Targets
from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.names import is_conv1d
from normalize_ckpt.tensors import Delta, Tensor, cast, constant, reshaped, transposed, with_delta

ONE = constant(DType.F32, (1, 1), struct.pack("<f", 1))
SAVE_AGAIN = "save the adapter again with PEFT's save_pretrained"


def merged_weights(targets: Targets, module: str, factors: Factors) -> Iterator[tuple[str, Tensor]]:
    adapter = targets.adapter
    if adapter.trainer and STACK.fullmatch(module):
        yield from stacked_weights(targets, module, factors)
        return
    down, up = _pair(targets, module, factors, "embedding " * ("embedding down" in factors))
    if module.removesuffix(".base_layer").endswith(".experts"):
        yield from expert_weights(targets, module, down, up)
        return
    present = targets.find(f"{module}.weight")
    places = [] if present else fusion.places(targets, module, up.shape[0])
    if not places:
        targets.require(f"{module}.weight")
    # A bare parameter, such as a router's, is listed under its own name.
    listed = any(map(f"{module}.weight".endswith, adapter.settings.get("target_parameters", ())))
    scale = adapter.scale(module, down.shape[0], ".weight" * listed)
    delta = Delta(down, up, scale, _magnitude(targets, module, factors, up.shape[0]))
    if (bias := factors.get("bias")) and (bias.shape != up.shape[:1] or bias.dtype not in FLOATS):
        raise targets.refusal(f"the lora_B.bias of {module} is not {up.shape[0]} floats")
    targets.refitted += [module] * bool(places)
    for place in places or [fusion.Place(module, 0, 0, up.shape[0], up.shape[0])]:
        own = delta._replace(
            up=place.of(up), magnitude=delta.magnitude and place.of(delta.magnitude)
        )
        yield _changed_weight(targets, place, own, "embedding down" in factors)
        if bias:
            yield _changed_bias(targets, place, cast(place.of(bias), DType.F32), scale)


def _changed_weight(
    targets: Targets, place: fusion.Place, delta: Delta, embedding: bool
) -> tuple[str, Tensor]:
    model, adapter, name = targets.model, targets.adapter, targets.require(f"{place.module}.weight")
    weight, flipped = model.weights[name], embedding or is_conv1d(model, place.module)
    shape = (place.height, delta.down.shape[1])[:: -1 if flipped else 1]
    if weight.dtype not in FLOATS or (*weight.shape[:1], prod(weight.shape[1:])) != shape:
        found = f"{weight.dtype.label}{list(weight.shape)}"
        raise targets.refusal(f"{name} is {found}, but the adapter's change is {list(shape)}")
    # PEFT goes by the layer's class, not the flag, and we cannot see a remote class.
    ambiguous = not flipped and shape[0] == shape[1] and "auto_map" in model.config
    if ambiguous and adapter.settings.get("fan_in_fan_out"):
        why = f"fan_in_fan_out is set, and the square {name} could be [in, out] or [out, in]"
        raise targets.refusal(why, THROUGH_PEFT)
    if delta.magnitude and name in targets.earlier:
        raise InputError(
            f"{adapter.path}: the DoRA magnitude vector of {name} would undo an earlier adapter",
            "pass the DoRA adapter first, or convert twice if it was trained on the merged model",
        )
    if not flipped:
        return name, place.changed(weight, delta)
    down, up, scale, magnitude, _ = delta
    scale *= embedding_factor(targets, name, plain=not magnitude) if embedding else 1
    turned = Delta(transposed(up), transposed(down), scale, magnitude, bool(magnitude))
    return name, with_delta(weight, turned)


def _changed_bias(
    targets: Targets, place: fusion.Place, extra: Tensor, scale: float
) -> tuple[str, Tensor]:
    name = targets.require(f"{place.module}.bias")
    if (bias := targets.model.weights[name]).shape != (place.height,):
        raise targets.refusal(f"the adapter's lora_B.bias does not have the shape of {name}")
    row = reshaped(place.padded(extra), (1, place.height))
    return name, with_delta(bias, Delta(row, ONE, scale))


def _pair(targets: Targets, module: str, factors: Factors, kind: str) -> tuple[Tensor, Tensor]:
    """As float32 matrices. A convolution's factors have more axes, which belong to the row."""
    down, up, path = factors.get(f"{kind}down"), factors.get(f"{kind}up"), targets.adapter.path
    if not down or not up:
        raise InputError(f"{path}: {module} lacks its lora_{'B' if down else 'A'}", SAVE_AGAIN)
    usable = all(len(t.shape) > 1 and t.dtype in FLOATS for t in (down, up))
    if not usable or prod(up.shape[1:]) != down.shape[0]:
        found = " and ".join(f"{t.dtype.label}{list(t.shape)}" for t in (down, up))
        raise InputError(f"{path}: {module} lora_A and lora_B do not multiply: {found}", SAVE_AGAIN)
    flat = (
        t if len(t.shape) == 2 else reshaped(t, (t.shape[0], prod(t.shape[1:]))) for t in (down, up)
    )
    return cast(next(flat), DType.F32), cast(next(flat), DType.F32)


def _magnitude(targets: Targets, module: str, factors: Factors, outputs: int) -> Tensor | None:
    adapter, magnitude = targets.adapter, factors.get("magnitude")
    if bool(magnitude) != bool(adapter.settings.get("use_dora")):
        message = f"{adapter.path}: use_dora and the lora_magnitude_vector of {module} disagree"
        raise InputError(message, SAVE_AGAIN)
    if not magnitude:
        return None
    if magnitude.size != outputs or magnitude.dtype not in FLOATS:
        message = f"{adapter.path}: the lora_magnitude_vector of {module} is not {outputs} floats"
        raise InputError(message, SAVE_AGAIN)
    if adapter.weight != 1:
        message = f"{adapter.path} is a DoRA adapter, whose magnitude vectors cannot be weighted"
        raise InputError(message, "pass the adapter to --lora without a weight")
    return reshaped(cast(magnitude, DType.F32), (outputs,))
