"""A source with its adapters live in PEFT, so that our merge is not its own judge."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from normalize_ckpt.converters.adapters import Adapter
from normalize_ckpt.converters.adapters.module_patterns import spell_out
from normalize_ckpt.converters.adapters.sources import WEIGHT_NAMES
from normalize_ckpt.evaluation.library import COMPARE_WEIGHTS, refusing
from normalize_ckpt.evaluation.network import Machine, Network
from normalize_ckpt.evaluation.sources import Side
from normalize_ckpt.formats.access import on_disk, open_binary
from normalize_ckpt.mappings.adapter_keys import RESIDUAL_STARTS
from normalize_ckpt.mappings.names import MIXTRAL
from normalize_ckpt.paths import folder_of

ON_THE_CPU = {"torch_device": "cpu"}  # where PEFT reads files; it would take any GPU


def live_network(side: Side, machine: Machine) -> Network:
    merged, adapters, _ = side
    if not adapters:
        return Network(merged, machine)
    with refusing(f"PEFT cannot run the adapters of {merged.path}", COMPARE_WEIGHTS):
        for adapter in adapters:
            _require_saved_by_peft(adapter)
        network = Network(side.base(), machine)
        with ExitStack() as stack:
            places = (on_disk(folder_of(a.path), a.source.files) for a in adapters)
            folders = [str(stack.enter_context(place)) for place in places]
            network.outer = _attach(network.core, adapters, folders)
    return network


def _require_saved_by_peft(adapter: Adapter) -> None:
    files = [file for file in adapter.source.files if file.name in WEIGHT_NAMES]
    if not files or adapter.trainer:
        raise ValueError(f"{adapter.path} is not as PEFT's save_pretrained writes it")
    open_binary(files[0]).close()  # which downloads it, if it is on the Hub


def _possible_targets(core: Any) -> list[str]:
    names = [
        name for name, _ in (*core.named_modules(), *core.named_parameters(remove_duplicate=False))
    ]
    # PEFT also tries the names that fused experts had when they were modules.
    experts = [name for name in names if name.endswith(".experts")]
    return names + [f"{name}.{part}" for name in experts for part in (*MIXTRAL, *MIXTRAL.values())]


def _attach(core: Any, adapters: Sequence[Adapter], folders: Sequence[str]) -> Any:
    import peft

    targets = _possible_targets(core)
    live, names = None, [f"adapter{i}" for i in range(len(adapters))]
    for name, adapter, folder in zip(names, adapters, folders, strict=True):
        config = peft.PeftConfig.from_pretrained(folder)
        spell_out(config, targets, folder_of(adapter.path))  # a pattern could take PEFT for ever
        config.inference_mode = True
        if str(adapter.settings.get("init_lora_weights")).lower().startswith(RESIDUAL_STARTS):
            config.init_lora_weights = True  # the base is the residual one already
        with warnings.catch_warnings(record=True, action="always") as told:
            if live is None:
                live = peft.PeftModel.from_pretrained(
                    core, folder, name, config=config, **ON_THE_CPU
                )
            else:
                live.add_adapter(name, config)
                live.load_adapter(folder, name, **ON_THE_CPU)
        if any("missing adapter keys" in str(warning.message) for warning in told or ()):
            raise ValueError(f"it finds no place for {folder}'s names, and would run without it")
        for layer in live.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.set_scale(name, adapter.weight)
    assert live is not None
    live.base_model.set_adapter(names)
    return live.eval()
