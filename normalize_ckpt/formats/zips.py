"""Where the members of a zip lie. The zip may be any part of a file, as in a `.distcp`."""

import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

from normalize_ckpt.formats.access import ahead, read_at
from normalize_ckpt.formats.budget import Budget, Limit
from normalize_ckpt.formats.refusals import cut_short, damaged
from normalize_ckpt.tensors import Extent

MEMBERS = Limit(8000, "zip members")
DIRECTORY = Limit(2_000_000, "bytes in its zip directory")
MOST_EXTRA_FIELDS = 8
LONGEST_COMMENT = 0xFFFF
IN_ZIP64 = 0xFFFFFFFF
END = struct.Struct("<4s6xHII2x")  # members, the directory's length and offset
LOCATOR = struct.Struct("<4s4xQ4x")  # the offset of END64
END64 = struct.Struct("<4s28xQQQ")
ENTRY = struct.Struct("<4s6xH4xIIIHHH8xI")  # method, CRC, two sizes, three lengths, offset
LOCAL = struct.Struct("<4s22xHH")  # the lengths of the name and of the extra field


class Member(NamedTuple):
    data: Extent
    crc: int
    compressed: bool


def read_members(file: BinaryIO, archive: Extent, budget: Budget) -> dict[str, Member]:
    path, start, length = archive

    def read(offset: int, size: int) -> bytes:
        if offset + size > length:
            raise damaged(path, "its zip directory points past the end of the archive")
        return read_at(file, start + offset, size)

    tail = read(max(0, length - LONGEST_COMMENT - 64), min(length, LONGEST_COMMENT + 64))
    if (end := tail.rfind(b"PK\5\6", 0, len(tail) - END.size + 4)) < 0:
        raise cut_short(path, "its zip central directory is missing")
    members: dict[str, Member] = {}
    try:
        _, count, size, offset = END.unpack_from(tail, end)
        if tail.startswith(b"PK\6\7", end - LOCATOR.size):
            _, place = LOCATOR.unpack_from(tail, end - LOCATOR.size)
            _, count, size, offset = END64.unpack(read(place, END64.size))
        budget.spend(MEMBERS, count)
        budget.spend(DIRECTORY, size)
        entries = _entries(read(offset, size), count)
        entries_ahead = ahead(file, entries, lambda entry: (start + entry[-1], LOCAL.size))
        for name, method, crc, stored, header in entries_ahead:
            signature, *lengths = LOCAL.unpack(read(header, LOCAL.size))
            first = header + LOCAL.size + sum(lengths)
            if signature != b"PK\3\4" or first + stored > offset or name in members:
                raise damaged(path, f"its zip member {name} is not where the directory says")
            members[name] = Member(Extent(path, start + first, stored), crc, bool(method))
    except (struct.error, ValueError) as error:
        raise damaged(path, "its zip directory is malformed") from error
    ordered = sorted(member.data[1:] for member in members.values())
    if any(a + size > b for (a, size), (b, _) in pairwise(ordered)):
        raise damaged(path, "its zip members overlap")
    return members


def all_members(file: BinaryIO, path: Path) -> Iterator[Member]:
    """Of a torch file, or of the zips that follow one another in a `.distcp`, from the last."""
    end = path.stat().st_size
    while end > 0:
        length = _length_of_last(file, end) if path.suffix == ".distcp" else end
        if not 0 < length <= end:
            raise damaged(path, "it is not a run of zips")
        end -= length
        yield from read_members(file, Extent(path, end, length), Budget(path, length)).values()


def _length_of_last(file: BinaryIO, end: int) -> int:
    """Of the zip that ends here with no comment, or else 0."""
    size = LOCATOR.size + END.size
    if end < size or not (tail := read_at(file, end - size, size)).startswith(b"PK\5\6", -END.size):
        return 0
    if tail.startswith(b"PK\6\7"):
        return int(LOCATOR.unpack_from(tail)[1]) + END64.size + size
    _, _, length, offset = END.unpack_from(tail, LOCATOR.size)
    return int(offset + length) + END.size


def _entries(directory: bytes, count: int) -> Iterator[tuple[str, int, int, int, int]]:
    """Each member's name, method, CRC, stored size and offset."""
    place = 0
    for _ in range(count):
        signature, method, crc, stored, full, *lengths, header = ENTRY.unpack_from(directory, place)
        if signature != b"PK\1\2":
            raise ValueError
        name = place + ENTRY.size
        extra, place = name + lengths[0], name + sum(lengths)
        if IN_ZIP64 in (full, stored, header):
            fields = directory[extra : extra + lengths[1]]
            _, stored, header = _widened(fields, full, stored, header)
        yield directory[name:extra].decode(errors="replace"), method, crc, stored, header


def _widened(extra: bytes, *numbers: int) -> list[int]:
    """The extra field with tag 1 holds, in order, those numbers that do not fit in 32 bits."""
    place = 0
    for _ in range(MOST_EXTRA_FIELDS):
        if (field := struct.unpack_from("<HH", extra, place))[0] == 1:
            break
        place += 4 + field[1]
    else:
        raise ValueError
    wide = iter(struct.unpack_from(f"<{numbers.count(IN_ZIP64)}Q", extra, place + 4))
    return [next(wide) if number == IN_ZIP64 else number for number in numbers]
