"""CRCs that are put together from reads in any order, against zlib's."""

import io
import random
import zlib
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from normalize_ckpt.compute.crcs import Crcs

DATA, FILE = random.Random(0).randbytes(12), Path("file")
RANGES = st.tuples(st.integers(0, len(DATA)), st.integers(0, len(DATA))).map(sorted)


@settings(max_examples=500, derandomize=True)
@given(st.lists(RANGES), RANGES)
def test_any_reads_give_the_crc_of_any_range(reads, wanted):
    crcs, (start, stop) = Crcs([FILE]), wanted
    for first, last in reads:
        crcs.note(FILE, first, memoryview(DATA)[first:last])
    crc_of = crcs.of(io.BytesIO(DATA), FILE, lambda _: None)
    assert crc_of(start, stop - start) == zlib.crc32(DATA[start:stop])
