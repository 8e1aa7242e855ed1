"""normalize-ckpt.json: how an output was made. The same job gives the same bytes anywhere."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from normalize_ckpt.converters.locate import display_name
from normalize_ckpt.model import Source
from normalize_ckpt.paths import folder_of
from normalize_ckpt.pipeline.plan import Plan
from normalize_ckpt.version import __version__

NAME = "normalize-ckpt.json"
FORMAT_VERSION = 1
# A new log or a hidden file beside the source does not make it another job.
UNRECORDED = ("data-left-out", "links-left-out", "extras-left-out", "spares-left-out")


def manifest_of(plan: Plan) -> dict[str, Any]:
    options, request, model = plan.options, plan.options.request, plan.model
    return {
        "format_version": FORMAT_VERSION,
        "tool_version": __version__,
        "architecture": model.architecture,
        "layout": plan.layout,
        "engine_version": plan.engine.label if plan.engine.launch else None,
        "parallel": options.parallel._asdict(),
        "options": {
            "target": options.target,
            "gpu_arch": options.gpu_arch,
            "dtype": options.dtype.label if options.dtype else "auto",
            "lora": [{"name": display_name(Path(p)), "weight": w} for p, w in request.lora],
            "source_engine": request.source_engine and str(request.source_engine),
            "dequantize": request.dequantize,
            "quantize": options.quantize,
            "keep_precision": list(options.keep_precision),
            "qlora": request.qlora,
            "text_only": request.text_only,
            "drop": list(request.drop),
            "rename": [list(pair) for pair in request.rename],
            "set": dict(request.settings),
            "chat_template": request.chat_template and Path(request.chat_template).name,
            "copy": list(request.copy),
            "allow": list(options.allow),
            "pad_vocab": options.pad_vocab,
            "pad_for_tp": options.pad_for_tp,
            "no_merge": options.no_merge,
            "already_merged": request.already_merged,
            "residual_base": request.residual_base,
            "max_shard_size": options.max_shard_size,
            **({"link": True} if options.link else {}),  # so that other manifests stay as they were
        },
        "sources": [_identity(source) for source in model.sources],
        "merge": plan.merge and asdict(plan.merge),
        "findings": [
            asdict(finding) for finding in model.log.findings if finding.code not in UNRECORDED
        ],
    }


def as_worded_in(folder: Path, manifest: bytes) -> bytes:
    """The folder's own manifest, if it differs from this one only in its messages."""
    with suppress(OSError, ValueError, RecursionError):
        stored = (folder / NAME).read_bytes()
        if stored != manifest and _without_messages(stored) == _without_messages(manifest):
            return stored
    return manifest


def _without_messages(manifest: bytes) -> Any:
    return json.loads(manifest, object_hook=lambda fields: fields | {"message": ""})


def _identity(source: Source) -> dict[str, Any]:
    folder = folder_of(source.path)
    sizes = {
        Path(os.path.relpath(file, folder)).as_posix(): stamp[0]
        for file, stamp in source.files.items()
    }
    files = dict(sorted(sizes.items()))
    return {"role": source.role, "name": display_name(source.path), "files": files}
