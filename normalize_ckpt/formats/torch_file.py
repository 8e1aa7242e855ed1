"""What torch.save writes: a pickle that describes tensors, and the bytes of their storages.

Since torch 1.6 these are members of a zip. Before, they followed one another in the file.
"""

import io
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from normalize_ckpt.formats.access import open_binary, read_at
from normalize_ckpt.formats.budget import Budget, Limit
from normalize_ckpt.formats.pickles import BYTES, Record, unpickle
from normalize_ckpt.formats.refusals import cut_short, damaged, expecting, unsupported
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.formats.torch_tensors import name_of, storage_of, tensor_of
from normalize_ckpt.formats.zips import Member, read_members
from normalize_ckpt.tensors import Extent, Tensor

OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
BIG_ENDIAN = "it is big-endian"
TENSORS = Limit(6000, "tensors")
REFERENCES = Limit(8000, "references to storages")
READ_WHOLE = Limit(BYTES.amount, BYTES.what)


class TorchFile(NamedTuple):
    """`root` is what was saved, as containers and records."""

    path: Path
    root: Any
    storages: dict[str, Extent]
    budget: Budget

    def tensor(self, name: str, value: Any) -> Tensor:
        """`value` is a part of `root`, and `name` is what to call it in a message."""
        tensor = tensor_of(self.path, name, value, self.storages)
        self.budget.spend(TENSORS, 1 + len(tensor.shape) // 6 * 4)  # many axes take far longer
        return tensor


def read_torch_file(path: Path, save_bytes: int = 0) -> TorchFile:
    """A rank's file may be small, yet describe every tensor of a save of `save_bytes`."""
    kind, size = sniff(path), path.stat().st_size
    budget = Budget(path, max(size, save_bytes))
    with open_binary(path) as file:
        if kind == "zip":
            return read_archive(file, Extent(path, 0, size), budget)
        if OLD_MAGIC not in file.read(32):
            raise unsupported(path, "torch.save did not write it")
        file.seek(0)
        with expecting(path, "its list of storages"):
            return _read_sequence(file, path, budget)


def read_archive(file: BinaryIO, archive: Extent, budget: Budget) -> TorchFile:
    path, listed = archive.path, read_members(file, archive, budget)
    members = {name.partition("/")[2]: member for name, member in listed.items()}
    if "data.pkl" not in members:
        raise unsupported(path, "it is a zip, but it has no data.pkl")
    if "constants.pkl" in members:
        raise unsupported(path, "it is a TorchScript program")
    if any(member.compressed and member.data.length for member in members.values()):
        raise unsupported(path, "its zip is compressed, which torch.save never does")
    if "byteorder" in members and _content(file, members["byteorder"], budget) == b"big":
        raise unsupported(path, BIG_ENDIAN)
    root = unpickle(io.BytesIO(_content(file, members["data.pkl"], budget)), budget)
    storages = {name[5:]: m.data for name, m in members.items() if name.startswith("data/")}
    return TorchFile(path, root, storages, budget)


def _content(file: BinaryIO, member: Member, budget: Budget) -> bytes:
    path, offset, length = member.data
    budget.spend(READ_WHOLE, length)
    data = read_at(file, offset, length)
    if member.crc not in (0, zlib.crc32(data)):  # torch can be told to write no checksums
        raise damaged(path, "its pickle or byteorder record fails the zip's CRC check")
    return data


def _read_sequence(file: BinaryIO, path: Path, budget: Budget) -> TorchFile:
    """Five pickles, then each storage: its number of elements as an i64, and its bytes."""
    references: list[Record] = []
    _, _, machine, root, keys = (unpickle(file, budget, references) for _ in range(5))
    if not machine["little_endian"]:
        raise unsupported(path, BIG_ENDIAN)
    budget.spend(REFERENCES, len(references))
    declared = {storage.key: storage for storage in (storage_of(path, r) for r in references)}
    storages, offset, size = {}, file.tell(), path.stat().st_size
    for key in map(name_of, keys):
        dtype, _, count = declared.pop(key)
        storages[key] = Extent(path, offset + 8, count * dtype.size)
        stated = int.from_bytes(read_at(file, offset, 8), "little")
        if (offset := offset + 8 + count * dtype.size) > size:
            raise cut_short(path, f"a storage ends at {offset:,}")
        if stated != count:
            raise damaged(path, f"storage {key} has {stated:,} elements, not {count:,}")
    return TorchFile(path, root, storages, budget)
