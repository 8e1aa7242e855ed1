"""Hashing and writing beside the thread that makes the bands."""

import hashlib
import threading
from contextlib import closing
from pathlib import Path

import pytest

from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.pipeline.write.output import WORTH_HANDING_OVER, Output


@pytest.mark.parametrize(("cores", "helped"), [(1, False), (2, True)])
def test_a_lone_file_is_hashed_on_a_spare_core_though_its_bands_are_reused(tmp_path, cores, helped):
    pool, band = WorkerPool(0, None, cores), bytearray(WORTH_HANDING_OVER)

    def work(files):
        output, before = Output(next(files)), threading.active_count()
        output.pool = pool
        for i in range(200):
            band[:] = bytes([i]) * len(band)
            output.write(memoryview(band)[: 10 if i % 7 == 0 else None])
        return output.finish(), threading.active_count() > before, output.close()

    ((digest, more_threads, _),) = pool.run(1, [file := tmp_path / "file"], work)
    assert digest == hashlib.sha256(file.read_bytes()).hexdigest()
    assert more_threads == helped


def test_a_helpers_failure_to_write_is_the_jobs():
    pool = WorkerPool(0, None, 2)

    def work(files):
        with closing(output := Output(next(files), "w")):
            output.pool = pool
            output.write(bytes(WORTH_HANDING_OVER))
            output.finish()

    if not (full := Path("/dev/full")).exists():
        pytest.skip("there is no /dev/full")
    with pytest.raises(OSError, match="No space"):
        pool.run(1, [full], work)
