"""Are files' bytes the ones that a SHA256SUMS lists, or that the Hub's cache names them after?"""

from collections.abc import Iterable
from pathlib import Path

from normalize_ckpt.compute.hashing import differing, visible_files
from normalize_ckpt.errors import FETCH_AGAIN, InputError
from normalize_ckpt.findings import Finding, count, some
from normalize_ckpt.formats import checksums
from normalize_ckpt.formats.recorded import blob_name
from normalize_ckpt.model import Source
from normalize_ckpt.paths import folder_of
from normalize_ckpt.report import Progress, Verification

PROBLEMS = {
    "file-missing": "is missing",
    "file-changed": "does not have the recorded {digest}",
    "file-unlisted": "is not in {listing}",
}


def verify_folder(folder: Path, threads: int | None, progress: Progress | None) -> Verification:
    visible = visible_files(folder) if folder.is_dir() else set()
    words = {"digest": "SHA-256", "listing": checksums.NAME}
    if (listing := folder / checksums.NAME).is_file():
        expected = checksums.read_checksums(listing)
    elif expected := {name: blob for name in visible if (blob := blob_name(folder / name))}:
        words = {"digest": "hash", "listing": "the cache's blobs"}
    else:
        what = f"has no {checksums.NAME}" if folder.is_dir() else "is not a folder"
        fix = f"give a folder with a {checksums.NAME}, or a snapshot in the Hugging Face cache"
        raise InputError(f"{folder} {what}", fix)
    present = {folder / n: digest for n, digest in expected.items() if (folder / n).is_file()}
    changed = differing(present, threads, progress)
    names = (
        {name for name in expected if folder / name not in present},
        {name for name in expected if folder / name in changed},
        visible - expected.keys() - {checksums.NAME},
    )
    findings = tuple(
        Finding(code, f"{name} {what.format_map(words)}", (name,), warning=True)
        for (code, what), group in zip(PROBLEMS.items(), names, strict=True)
        for name in sorted(group)
    )
    return Verification(folder, len(present), sum(f.stat().st_size for f in present), findings)


def verify_sources(
    sources: Iterable[Source], threads: int | None, progress: Progress | None
) -> tuple[set[Path], list[Finding]]:
    """Hashes the files that a job reads, and no others. Returns those that had a checksum."""
    expected: dict[Path, str] = {}
    unlisted: list[Path] = []
    missing: list[Path] = []
    for source in sources:
        folder = folder_of(source.path)
        listing = folder / checksums.NAME
        names = checksums.read_checksums(listing) if listing.is_file() else {}
        listed = {folder / name: digest for name, digest in names.items()}
        missing += [file for file in listed if source.path == folder and not file.exists()]
        for file in source.files:
            if digest := listed.get(file) or blob_name(file):
                expected[file] = digest
            else:
                unlisted.append(file)
    if missing:
        message = f"{some(missing)} is listed in {checksums.NAME}, but missing"
        raise InputError(message, FETCH_AGAIN, "file-missing", missing)
    if not expected:
        message = f"there is no checksum for any input, such as {unlisted[0]}"
        raise InputError(message, f"put a {checksums.NAME} beside it, or leave out --verify-source")
    if changed := sorted(differing(expected, threads, progress)):
        message = f"{some(changed)} does not have the recorded checksum"
        raise InputError(message, FETCH_AGAIN, "file-changed", changed)
    findings = [Finding("source-verified", f"verified {count(len(expected), 'input file')}")]
    if unlisted:
        message = f"there is no checksum for {some(unlisted)}"
        findings.append(Finding("source-unverified", message, tuple(map(str, unlisted)), True))
    return set(expected), findings
