"""One conversion, from start to finish."""

import hashlib
import json
import time
from pathlib import Path
from typing import Literal

from normalize_ckpt.converters.locate import refuse_url
from normalize_ckpt.converters.tokenizer import needs_remote_code
from normalize_ckpt.formats import checksums
from normalize_ckpt.formats.jsonfile import json_bytes
from normalize_ckpt.formats.stored import changed
from normalize_ckpt.model import stamp
from normalize_ckpt.paths import expanded
from normalize_ckpt.pipeline import manifest, unmerged
from normalize_ckpt.pipeline.execute import write_weights
from normalize_ckpt.pipeline.options import Options
from normalize_ckpt.pipeline.output import write_file
from normalize_ckpt.pipeline.plan import Plan, make_plan
from normalize_ckpt.pipeline.publish import Destination
from normalize_ckpt.pipeline.resources import Resources, choose_resources
from normalize_ckpt.pipeline.target import serve_command
from normalize_ckpt.pipeline.verify import verify_folder
from normalize_ckpt.report import Progress, Report


def run_job(source: str, folder: str, options: Options, progress: Progress | None = None) -> Report:
    started = time.monotonic()
    refuse_url(folder)
    plan, destination = make_plan(source, options), Destination(expanded(folder))
    model = plan.model
    destination.require_apart_from(model.sources)
    files = plan.files | {manifest.NAME: json_bytes(manifest.manifest_of(plan))}
    job, device = _fingerprint(plan, files), "cpu"
    status: Literal["written", "up-to-date", "planned"] = "up-to-date"
    # Damage may leave sizes and times as they were, so --force looks at the bytes.
    if not destination.holds(job) or (
        options.force and not verify_folder(destination.path, options.threads, None).ok
    ):
        destination.require_writable(options.force)
        resources = choose_resources(model, options, len(plan.jobs))
        status, device = "planned" if options.dry_run else "written", resources.device
        if not options.dry_run:
            with destination.staged(job, plan.nbytes) as staging:
                _write(plan, files, staging, resources, progress)
    names = (*files, *(name for job in plan.jobs for name in job.files), checksums.NAME)
    dtype = model.stored_dtype
    return Report(
        status=status,
        destination=destination.shown,
        architecture=model.architecture,
        layout=plan.layout,
        tp=options.tp,
        dtype=dtype.label if dtype else None,
        device=device,
        nbytes=plan.nbytes,
        files=tuple(sorted(names)),
        findings=tuple(model.findings),
        merge=plan.merge,
        command=_command(plan, destination.shown),
        seconds=round(time.monotonic() - started, 3),
    )


def _command(plan: Plan, folder: Path) -> str | None:
    if plan.options.no_merge:
        return unmerged.serve_command(plan.model, folder, plan.flags)
    return serve_command(folder, plan.flags, needs_remote_code(plan.model)) if plan.flags else None


def _fingerprint(plan: Plan, files: dict[str, Path | bytes]) -> str:
    """Of all that decides the output: the inputs' stamps, and the files made from the options."""
    stamps = [sorted(source.files.values()) for source in plan.model.sources]
    digest = hashlib.sha256(json.dumps(stamps).encode())
    for content in files.values():
        digest.update(content if isinstance(content, bytes) else b"")
    return digest.hexdigest()


def _write(
    plan: Plan,
    files: dict[str, Path | bytes],
    folder: Path,
    resources: Resources,
    progress: Progress | None,
) -> None:
    digests = {name: write_file(folder / name, content) for name, content in files.items()}
    digests |= write_weights(plan.model, plan.jobs, folder, resources, progress)
    write_file(folder / checksums.NAME, checksums.checksum_bytes(digests))
    for source in plan.model.sources:
        for file, before in source.files.items():
            if not file.exists() or stamp(file) != before:
                raise changed(file)
