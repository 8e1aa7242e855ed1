"""Hashing beside the thread that writes."""

import hashlib
import threading

import pytest

from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.pipeline.write.output import WORTH_HANDING_OVER, Output


@pytest.mark.parametrize(("cores", "helped"), [(1, False), (2, True)])
def test_a_lone_file_is_hashed_on_a_spare_core_though_its_bands_are_reused(tmp_path, cores, helped):
    pool, band = WorkerPool(0, None, cores), bytearray(WORTH_HANDING_OVER)

    def work(files):
        output, before = Output(next(files)), threading.active_count()
        output.hash_on_spare_cores(pool)
        for i in range(200):
            band[:] = bytes([i]) * len(band)
            output.write(memoryview(band)[: 10 if i % 7 == 0 else None])
        return output.finish(), threading.active_count() > before, output.close()

    ((digest, more_threads, _),) = pool.run(1, [file := tmp_path / "file"], work)
    assert digest == hashlib.sha256(file.read_bytes()).hexdigest()
    assert more_threads == helped
