"""For tests that call a reader itself, with no conversion around it."""

from contextlib import closing

import pytest
import torch

from normalize_ckpt import InputError
from normalize_ckpt.compute.bands import BandReader


def values_of(tensors):
    """Descriptions, streamed into torch tensors."""
    result = {}
    with closing(BandReader()) as band_reader:
        for name, tensor in tensors.items():
            data = b"".join(band.tobytes() for band in band_reader.stream(tensor))
            flat = torch.tensor(list(data), dtype=torch.uint8)
            result[name] = flat.view(getattr(torch, tensor.dtype.label)).reshape(tensor.shape)
    return result


def refusal(read, *arguments):
    with pytest.raises(InputError) as caught:
        read(*arguments)
    assert caught.value.fix
    assert caught.value.subjects
    return caught.value
