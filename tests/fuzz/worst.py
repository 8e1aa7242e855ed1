"""Bad files that use up each limit, and are bad only at the end."""

import io
import struct
import zipfile
from collections.abc import Callable
from typing import NamedTuple

from normalize_ckpt.formats import budget, gguf, pickles, safetensors, state_dicts, torch_file, zips
from tests.fuzz import gguf_file, gguf_text, safetensors_file

WIDE = "\U0001f600".encode()  # makes Python keep four bytes for each character of a string
VALUES, BYTES = safetensors.VALUES.amount - 2000, safetensors.BYTES.amount - 100
STEPS, VISITS = pickles.STEPS.amount - 2000, state_dicts.VISITS.amount
TENSORS, MEMBERS = torch_file.TENSORS.amount - 1, zips.MEMBERS.amount - 2


class Case(NamedTuple):
    """`words` are in the refusal, which shows that the parser got as far as was meant."""

    name: str
    what: str
    words: str
    make: Callable[[], bytes]
    shares: int = 1

    def write(self, folder):
        """A hole makes up the size that the shares need. In a zip it lies before the directory."""
        data, hole = self.make(), (self.shares - 1) * budget.SHARE_BYTES
        with (path := folder / self.name).open("wb") as file:
            if hole and data.startswith(b"PK"):
                end = data.rindex(b"PK\5\6")
                (start,) = struct.unpack_from("<I", data, end + 16)
                file.write(data[:start])
                file.seek(start + hole)
                file.write(data[start : end + 16] + struct.pack("<IH", start + hole, 0))
            else:
                file.truncate(file.write(data) + hole)
        return folder if self.name == ".metadata" else path


def header(body, shares=1):
    """Filled up with the costliest text."""
    room = shares * BYTES - len(body) - 50
    return safetensors_file(b'{"__metadata__":"%s",%s}' % (WIDE + b"a" * room, body))


def matrices(shares=1):
    """Out of order, so that they have to be sorted."""
    entry = b'"model.layers.%d.mlp.experts.0.down_proj.weight":{"dtype":"U8","shape":[1,1],'
    count = shares * VALUES // 8
    places = (i * 104729 % count for i in range(count))
    return header(
        b",".join(entry % i + b'"data_offsets":[%d,%d]}' % (i, i + 1) for i in places), shares
    )


def listed(item, count):
    return header(b'"w":[%s0]' % ((item + b",") * count))


def strings(text, count):
    return gguf_text(b"k") + struct.pack("<IIQ", 9, 8, count) + gguf_text(text) * count


def full_gguf(text):
    """As many keys, tensors and strings as may be, with no data."""
    keys = [gguf_text(b"%d" % i) + struct.pack("<If", 6, i / 7) for i in range(gguf.MOST_KEYS - 1)]
    tensors = [
        gguf_text(b"%d" % i) + struct.pack("<I4QIQ", 4, 8, 1, 1, 1, 0, 32 * i)
        for i in range(gguf.MOST_TENSORS)
    ]
    return gguf_file([*keys, strings(text, gguf.MOST_ITEMS)], tensors, bytes(32 * len(tensors) - 1))


def lone_part():
    count = gguf_text(b"split.count") + struct.pack("<IH", 2, 2)
    return gguf_file([count, strings(WIDE + b"\xff" * 3, gguf.MOST_ITEMS)])


def text(data):
    return b"X" + struct.pack("<I", len(data)) + data


def put(index):
    return b"r" + struct.pack("<I", index)


def archive(description, members=1):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        zipped.writestr("archive/data.pkl", description)
        for number in range(members):
            zipped.writestr(f"archive/data/{number}", bytes(0 if number else 1 << 16))
    return file.getvalue()


def repeated(start, step, steps, shares=1):
    return archive(start + step * (shares * STEPS // steps + 3000))


STORAGE = b"(%sctorch\nByteStorage\n%s%sJ\0\0\1\0tQ" % (text(b"storage"), text(b"0"), text(b"cpu"))
REBUILD = b"ctorch._utils\n_rebuild_tensor_v2\n"
BAD = text(b"z") + b"cm\nf\n"


def everything(axes, count):
    """All the limits of a zip at once, with transposed tensors."""
    strides = b"".join(b"M" + struct.pack("<H", 1 << i) for i in range(axes))
    view = b"%s(%sK\0(%st(%st\x89}tR" % (REBUILD, STORAGE, b"K\2" * axes, strides)
    wrapped = b"ctorch._utils\n_rebuild_parameter\n" * 2 + view + b"\x85R" * 2
    names = (text(b"_" * 42 + b"%d" % i) + b"h\0" for i in range(count))
    levels = min(VISITS // count // 2, 12)
    waste = b"cm\nf\n(" + b"N" * (STEPS - 2 * count) + b"e0"
    waste += text(WIDE + b"\xff" * (pickles.BYTES.amount - 1_000_000))
    inner = b"}(" + b"".join(names) + BAD + b"u"
    body = (b"}" + text(b"k")) * levels + inner + b"s" * levels
    return archive(wrapped + put(0) + waste + body + b".", MEMBERS)


def state_dict(count):
    """As torch writes it, with a storage for each tensor."""
    memo = REBUILD + put(0) + text(b"storage") + put(1) + b"ctorch\nByteStorage\n" + put(2)
    entry = b"%s\x94h\0((h\1h\2%s\x94h\1K\0t\x94QK\0K\0K\1\x86\x94K\1K\1\x86\x94\x89}\x94t\x94R\x94"
    names = (b"model.layers.%d.mlp.experts.0.down_proj.weight" % i for i in range(count))
    keys = (text(b"%d" % (i % 60_000)) for i in range(count))  # more would need zip64
    entries = b"".join(entry % (text(name), key) for name, key in zip(names, keys, strict=True))
    return archive(memo + b"}(" + entries + BAD + b"u.", min(count, 60_000))


def colliding():
    """Numbers along the path that a dict takes to find 0, and then 0 again and again."""
    keys, slot = [1 << 17], 1
    for _ in range(STEPS // 4):
        keys.append(slot)
        slot = (5 * slot + 1) % (1 << 17)
    pairs = b"".join(b"J" + struct.pack("<i", key) + b"N" for key in keys)
    return archive(b"}(" + pairs + b"K\0N" * (STEPS // 4) + b"u")


def modules():
    """One module of many parameters, under many long names."""
    own = b"".join(text(WIDE + b"w" * 900 + b"%d" % i) + b"N" for i in range(100))
    state = b"}(%s}(%%su%s}%s}(%%suub" % (
        text(b"_parameters"),
        text(b"_buffers"),
        text(b"_modules"),
    )
    children = b"".join(text(b"m" * 900 + b"%d" % i) + b"h\0" for i in range(1000))
    leaf, root = (b"cm\nf\n" + state % parts for parts in ((own, b""), (b"", children)))
    return archive(leaf + put(0) + root + b".")


def before_zips():
    start = b"\x80\x02\x8a\x0a" + torch_file.OLD_MAGIC + b"."
    return start + (b"cm\nf\n(" + b"N" * STEPS + b"e.") * 4


def deep_routes():
    """A DCP index whose keys all lead 32 levels down."""
    keys = [text(b"%d" % i) for i in range(STEPS // 4 - 100)]
    shared = b"cm\nTensorStorageMetadata\n" + put(0) + b"(" + b"K\1" * 32 + b"t" + put(1)
    tables = (
        text(name) + b"}(" + b"".join(key + value for key in keys) + b"u"
        for name, value in ((b"state_dict_metadata", b"h\0"), (b"planner_data", b"h\1"))
    )
    return b"\x80\x02" + shared + b"cm\nMetadata\n}(" + b"".join(tables) + b"ub."


HALVES = text(WIDE + b"m" * 490) + put(0)
MANY_ROUTES = b"}%s]%s(%se%s](%ses." % (text(b"k"), put(0), b"]" * 500, b"0", b"h\0" * 500)
SAFETENSORS, GGUF, TORCH = "model.safetensors", "model.gguf", "model.pt"
CASES = [
    Case(SAFETENSORS, "tensors, cut short", "truncated", matrices),
    Case(SAFETENSORS, "empty lists", "malformed", lambda: listed(b"[]", VALUES // 2)),
    Case(SAFETENSORS, "nested objects", "malformed",
         lambda: listed(b'{"":' * 100 + b"0" + b"}" * 100, VALUES // 101)),
    Case(SAFETENSORS, "huge numbers", "malformed", lambda: listed(b"9" * 4299, BYTES // 4301)),
    Case(SAFETENSORS, "hard floats", "malformed",
         lambda: listed(b"2.2250738585072011e-308", VALUES)),
    Case(SAFETENSORS, "a key twice", "twice",
         lambda: header(b"".join(b'"%d":0,' % i for i in range(VALUES)) + b'"0":0')),
    Case(SAFETENSORS, "one long name", "in a name",
         lambda: safetensors_file(b'{"%s":0}' % (WIDE + b"\x7f" * (BYTES - 50)))),
    Case(GGUF, "all limits, short strings", "truncated", lambda: full_gguf(b"ab")),
    Case(GGUF, "all limits, long strings", "truncated", lambda: full_gguf(WIDE + b"\xff" * 3)),
    Case(GGUF, "one part of two", "belongs to", lone_part),
    Case(TORCH, "empty dicts", "steps", lambda: repeated(b"", b"}", 1)),
    Case(TORCH, "small dicts", "steps", lambda: repeated(b"", b"}NNs", 4)),
    Case(TORCH, "classes", "steps", lambda: repeated(b"", b"cmodule\nname\n", 1)),
    Case(TORCH, "long names", "steps", lambda: repeated(HALVES, b"h\0h\0\x93", 3)),
    Case(TORCH, "huge numbers", "no end", lambda: archive((b"I" + b"9" * 998 + b"\n") * 7900)),
    Case(TORCH, "colliding keys", "no end", colliding),
    Case(TORCH, "shared lists", "references", lambda: archive(MANY_ROUTES)),
    Case(TORCH, "shared modules", "references", modules),
    Case(TORCH, "five pickles, as before torch 1.6", "steps", before_zips),
    Case(TORCH, "tensors, the last one bad", "z is not a plain", lambda: state_dict(TENSORS)),
    Case(TORCH, "all limits, 5 axes", "z is not a plain", lambda: everything(5, TENSORS)),
    Case(TORCH, "all limits, 11 axes", "z is not a plain", lambda: everything(11, TENSORS // 5)),
    Case(".metadata", "small dicts", "steps", lambda: b"\x80\x02" + b"}NNs" * STEPS),
    Case(".metadata", "deep routes", "references", deep_routes),
    Case(SAFETENSORS, "164,000 tensors, bytes left over", "follow", lambda: matrices(4), 4),
    Case(TORCH, "92,000 tensors, the last one bad", "z is not a plain",
         lambda: state_dict(92_000), 16),
    Case(TORCH, "empty dicts", "steps", lambda: repeated(b"", b"}", 1, 65), 64),
]  # fmt: skip
