"""Are a folder's bytes the ones that its SHA256SUMS lists?"""

import hashlib
import os
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import Finding
from normalize_ckpt.formats import checksums
from normalize_ckpt.pipeline.cores import usable_cores
from normalize_ckpt.pipeline.crew import Crew
from normalize_ckpt.report import Progress, Verification

CHUNK_BYTES = 256 << 10  # still in the cache when it is hashed
PROBLEMS = {
    "file-missing": "is missing",
    "file-changed": "does not have the recorded SHA-256",
    "file-unlisted": f"is not in {checksums.NAME}",
}


def visible_files(folder: Path) -> set[str]:
    found = set()
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name != "lost+found"]
        links = [name for name in folders if Path(place, name).is_symlink()]
        visible = (name for name in (*files, *links) if name[0] != ".")
        found |= {Path(place, name).relative_to(folder).as_posix() for name in visible}
    return found


def verify_folder(folder: Path, threads: int | None, progress: Progress | None) -> Verification:
    if not (listing := folder / checksums.NAME).is_file():
        what = f"has no {checksums.NAME}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {what}", "give a folder that normalize-ckpt wrote")
    expected = checksums.read_checksums(listing)
    sizes = {name: (folder / name).stat().st_size for name in expected if (folder / name).is_file()}
    crew = Crew(sum(sizes.values()), progress)

    def work(names: Iterator[str]) -> dict[str, str]:
        buffer, digests = memoryview(bytearray(CHUNK_BYTES)), {}
        for name in names:
            digest = hashlib.sha256()
            with FileIO(folder / name) as file:
                while got := file.readinto(buffer):
                    digest.update(buffer[:got])
                    crew.advance(got)
            digests[name] = digest.hexdigest()
        return digests

    found = crew.run(threads or 2 * usable_cores(), sorted(sizes, key=lambda n: -sizes[n]), work)
    names = (
        expected.keys() - found.keys(),
        {name for name in found if found[name] != expected[name]},
        visible_files(folder) - expected.keys() - {checksums.NAME},
    )
    findings = tuple(
        Finding(code, f"{name} {what}", (name,), warning=True)
        for (code, what), group in zip(PROBLEMS.items(), names, strict=True)
        for name in sorted(group)
    )
    return Verification(folder, len(sizes), sum(sizes.values()), findings)
