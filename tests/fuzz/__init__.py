"""The parsers that we wrote, sound files to start from, and what must hold for any file."""

import io
import json
import struct
import zipfile

from normalize_ckpt import InputError
from normalize_ckpt.formats.gguf import read_gguf
from normalize_ckpt.formats.safetensors import read_header
from normalize_ckpt.formats.torch_zip import read_state_dict
from normalize_ckpt.tensors import Gathered, Stored


def safetensors_file(header, data=b""):
    return struct.pack("<Q", len(header)) + header + data


def gguf_text(text):
    return struct.pack("<Q", len(text)) + text


def gguf_file(keys=(), tensors=(), data=b""):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join((*keys, *tensors))
    return header + bytes(-len(header) % 32) + data


def zipped(description):
    """With a right checksum, so that a changed pickle gets as far as the parser."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in {"data.pkl": description, "data/0": bytes(96)}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
    return file.getvalue()


def safetensors_seeds():
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
        "b": {"dtype": "F32", "shape": [], "data_offsets": [12, 16]},
        "c": {"dtype": "U8", "shape": [0, 4], "data_offsets": [16, 16]},
    }
    return [safetensors_file(json.dumps(header).encode(), bytes(16))]


def gguf_seeds():
    keys = [
        gguf_text(b"general.alignment") + struct.pack("<II", 4, 32),
        gguf_text(b"split.count") + struct.pack("<IH", 2, 1),
        gguf_text(b"epsilon") + struct.pack("<If", 6, 1e-5),
        gguf_text(b"scores") + struct.pack("<IIQ2f", 9, 6, 2, 0.5, 1),
        gguf_text(b"tokens") + struct.pack("<IIQ", 9, 8, 2) + gguf_text(b"a") + gguf_text(b"bc"),
    ]
    tensors = [
        gguf_text(b"norm") + struct.pack("<IQIQ", 1, 8, 0, 0),
        gguf_text(b"matrix") + struct.pack("<IQQIQ", 2, 32, 2, 8, 32),
    ]
    return [gguf_file(keys, tensors, bytes(100))]


def pickle_seeds():
    import torch

    values, seeds = torch.zeros(24), []
    views = {"a": values.view(4, 6), "b": values.view(4, 6).T, "c": values[:3].expand(2, 3)}
    for saved in ({"model": views, "step": 3}, torch.nn.Linear(6, 4, bias=False)):
        torch.save(saved, new := io.BytesIO())
        with zipfile.ZipFile(new) as archive:
            seeds += [b"\0" + archive.read("archive/data.pkl"), new.getvalue()]
    torch.save(views, old := io.BytesIO(), _use_new_zipfile_serialization=False)
    return [*seeds, old.getvalue()]


def _read_pickle(path):
    """A zero in front marks a bare pickle."""
    if (data := path.read_bytes())[:1] == b"\0":
        path.write_bytes(zipped(data[1:]))
    return read_state_dict(path).values()


PARSERS = {
    "safetensors": (lambda path: read_header(path).values(), safetensors_seeds),
    "gguf": (lambda path: [t.data for t in read_gguf(path).tensors.values()], gguf_seeds),
    "pickle": (_read_pickle, pickle_seeds),
}


def accepts(parser, path, data):
    """A refusal must name the file and a remedy, and what is accepted must lie in the file."""
    path.write_bytes(data)
    try:
        tensors = list(PARSERS[parser][0](path))
    except InputError as error:
        assert path.name in error.message
        assert error.fix
        return False
    for tensor in tensors:
        if isinstance(tensor, Stored):
            assert sum(extent.length for extent in tensor.extents) == tensor.nbytes
            assert all(0 <= at <= at + n <= path.stat().st_size for _, at, n in tensor.extents)
        elif isinstance(tensor, Gathered):
            assert all(piece.span("source")[1] <= inner.size for inner, piece in tensor.pieces)
            tensors += [inner for inner, _ in tensor.pieces]
        else:
            tensors += tensor.inputs
    return True
