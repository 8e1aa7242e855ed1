"""transformers' model over streamed weights, and its logits in pieces."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from normalize_ckpt.compute.bands import BandReader, naming_tensor
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import EnvironmentFailure
from normalize_ckpt.evaluation.library import class_of, config_of, refusing
from normalize_ckpt.evaluation.parameters import fill
from normalize_ckpt.formats.access import on_disk
from normalize_ckpt.mappings.packings import in_config
from normalize_ckpt.model import Model
from normalize_ckpt.report import Progress
from normalize_ckpt.tensors import cast, recipes

WEIGHT_VALUES, LOGIT_VALUES = 1 << 22, 1 << 24  # in one piece
FEWEST_VALUES = 1 << 10  # a smaller piece saves nothing beside torch, and takes far longer
LIVE_BYTES = 32  # for each logit of a piece, with the copies that comparing two models makes
BATCH_TOKENS = 2048  # in one pass over the weights
# Trainers leave other values in a config, with which every layer's output would be kept.
ONLY_LOGITS = {"return_dict": True, "output_hidden_states": False, "output_attentions": False}
Row = Sequence[int]


class Machine(NamedTuple):
    """Where to compute, in how much memory, and whom to tell of the bytes read."""

    device: str = "cpu"
    max_memory: int | None = None
    progress: Progress | None = None

    def piece(self, values: int) -> int:
        fitting = self.max_memory // LIVE_BYTES if self.max_memory else values
        return min(values, max(fitting, FEWEST_VALUES))

    def torch_device(self) -> torch.device:
        kind, _, index = self.device.partition(":")
        if kind != "cuda":
            return torch.device("cpu")
        if int(index or 0) >= (found := torch.cuda.device_count()):
            message = f"{self.device} cannot be used: torch {torch.__version__} finds {found} GPUs"
            raise EnvironmentFailure(message, "run with --device cpu")
        return torch.device(kind, int(index or 0))


class Network:
    """It computes in float32, whatever the weights are stored in."""

    def __init__(self, model: Model, machine: Machine) -> None:
        self.model, self._machine, self._device = model, machine, machine.torch_device()
        self._reader = BandReader()
        self._weights = {  # what is decoded or merged is not rounded afterwards
            name: cast(weight, DType.F32) if any(recipes(weight)) else weight
            for name, weight in model.weights.items()
        }
        self._nbytes = sum(weight.nbytes for weight in model.distinct_weights.values())
        self._done, self._end, self._total = 0, 0, self._nbytes  # `_end` is that of this pass
        self._failure = f"transformers cannot run {model.path}"
        with refusing(self._failure):
            undecoded = model.packed or any(in_config(model))
            self.core = self._loaded_whole() if undecoded else self._streamed()
        self.outer = self.core  # PEFT wraps it

    def _streamed(self) -> Any:
        kind, config = class_of(self.model), config_of(self.model)
        for each in (config, config.get_text_config()):
            each.update(ONLY_LOGITS)
        # A config may name a kernel to download. The eager experts take one matrix at a time.
        choices = {"attn_implementation": None, "experts_implementation": "eager"}
        with torch.device("meta"):
            core = kind._from_config(config, dtype=torch.float32, **choices)
            core.tie_weights()
        self._compute_buffers(core)
        fill(core, self.model, self._read, self._device, self._machine.piece(WEIGHT_VALUES))
        return core.eval()

    def _compute_buffers(self, core: Any) -> None:
        """Those that no checkpoint holds, such as RoPE's frequencies, as `from_pretrained` does."""
        saved = core.state_dict(keep_vars=True)
        for tensor in saved.values():
            tensor._is_hf_initialized = True
        for name, like in list(core.named_buffers(remove_duplicate=False)):
            if name not in saved:
                path, _, attribute = name.rpartition(".")
                blank = torch.zeros(like.shape, dtype=like.dtype, device=self._device)
                setattr(core.get_submodule(path), attribute, blank)
        core.initialize_weights()

    def _loaded_whole(self) -> Any:
        """A quantization that we cannot decode is left to the library that transformers calls."""
        settings = {"dtype": torch.float32, "device_map": self._device, "attn_implementation": None}
        settings |= {"use_kernels": False, "trust_remote_code": False, "output_loading_info": True}
        with on_disk(self.model.sources[0].path, self.model.sources[0].files) as folder:
            core, info = class_of(self.model).from_pretrained(folder, **settings)
        if info["missing_keys"]:
            raise ValueError(f"it finds no {min(info['missing_keys'])}")
        return core

    def _read(self, name: str, rows: slice) -> torch.Tensor:
        weight = self._weights[name]
        shape, start = weight.shape, 0
        if shape:
            start, stop, _ = rows.indices(shape[0])
            shape = (stop - start, *shape[1:])
        self._done += prod(shape) * self.model.weights[name].dtype.size
        if self._machine.progress:
            self._machine.progress(min(self._done, self._end), self._total)
        out = torch.empty(prod(shape), dtype=getattr(torch, weight.dtype.label))
        with naming_tensor(self.model, name):
            self._reader.fill(weight, start * prod(shape[1:]), out.view(torch.uint8).numpy())
        return (out.float() if out.is_floating_point() else out).view(shape)

    def logits(self, rows: Sequence[Row], columns: int) -> Iterator[torch.Tensor]:
        """For each position of each row in turn, in pieces that suit so many columns."""
        positions = max(1, self._machine.piece(LOGIT_VALUES) // columns)
        together = max(1, BATCH_TOKENS // max(map(len, rows)))
        starts = range(0, len(rows), together)
        self._end, self._total = 0, self._nbytes * len(starts)
        with closing(self._reader), refusing(self._failure):
            for start in starts:
                self._done, self._end = self._end, self._end + self._nbytes
                yield from self._pass(rows[start : start + together], positions)

    @torch.no_grad()
    def _pass(self, rows: Sequence[Row], positions: int) -> Iterator[torch.Tensor]:
        """What follows the head, such as soft capping, is in the model's own `forward`. So that is
        called for each piece, with the head's input replaced and the layers' output remembered.
        """
        width = max(map(len, rows))
        padded = [[*row, *[row[-1]] * (width - len(row))] for row in rows]
        ids = torch.tensor(padded, device=self._device)
        real = torch.tensor([[i < len(row) for i in range(width)] for row in rows]).to(ids.device)
        pieces: list[torch.Tensor] = []
        index = 0

        def narrow(_head: object, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
            pieces[:] = pieces or inputs[0][real].split(positions)
            return (pieces[index][None],)

        head, decoder = self.core.get_output_embeddings(), self.core.get_decoder()
        given: dict[str, Any] = {} if real.all() else {"attention_mask": real.long()}
        given |= {"use_cache": False} if self.core.can_generate() else {}
        run = partial(self.outer, input_ids=ids, return_dict=True, **given)
        with ExitStack() as stack:
            if head is not None:
                stack.enter_context(head.register_forward_pre_hook(narrow))
            if head not in decoder.modules():
                decoder.forward = _remembered(decoder.forward)
                stack.callback(delattr, decoder, "forward")
            logits = run().logits
            if not pieces:  # a classifier, or a head that is no module
                yield from (logits[real] if logits.dim() > 2 else logits).split(positions)
            while index < len(pieces):
                yield (run().logits if index else logits)[0]
                index, logits = index + 1, None


def _remembered(forward: Any) -> Any:
    results: list[Any] = []

    def once(*args: Any, **kwargs: Any) -> Any:
        results[:] = results or [forward(*args, **kwargs)]
        return results[0]

    return once
