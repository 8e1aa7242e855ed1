"""Which parts --link shares with the source, and what the user is told of it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from stat import S_IROTH

from normalize_ckpt.findings import Finding, count, some
from normalize_ckpt.layout import weights_in
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.plan import Plan
from normalize_ckpt.pipeline.write.publish import Destination
from normalize_ckpt.sizes import show_size
from normalize_ckpt.tensors import stored_in

NOTHING_TO_LINK = {
    "hf": "each of the source's weights files needs a change, or is above --max-shard-size",
    "ranks": "rank files are new files, unlike those of --layout hf",
    "adapter": "an adapter is always written anew",
}


def with_links(plan: Plan, destination: Destination) -> Plan:
    tasks = [task._replace(link=destination.can_link(task.original)) for task in plan.tasks]
    return replace(plan, tasks=tasks)


def linked_by(plan: Plan) -> set[Path]:
    return {task.original for task in plan.tasks if task.original and task.link}


def only_linked(plan: Plan) -> set[Path]:
    """The source's files that are linked, and that go into no other part."""
    if not (linked := linked_by(plan)):
        return linked
    layouts = (layout for task in plan.tasks if not task.link for layout in task.files.values())
    names = weights_in(slot for layout in layouts for slot in layout.values())
    used = stored_in(plan.model.weights[name] for name in names)
    return linked - {extent.path for tensor in used for extent in tensor.extents}


def link_findings(plan: Plan, written: Path | None) -> Iterator[Finding]:
    """Of what is in the folder that was `written`, or else of what is planned."""
    linked, copied = list[PartTask](), list[str]()
    for task in plan.tasks:
        if not task.original:
            continue
        if task.link and (not written or task.original.samefile(written / min(task.files))):
            linked.append(task)
        else:
            copied.append(task.original.name)
    if linked:
        names, size = tuple(min(t.files) for t in linked), show_size(sum(t.nbytes for t in linked))
        message = f"linked {count(len(names), 'weights file')} ({size}) to the source's"
        message += ": the two folders share them, so writing into one changes both"
        if any(not task.original.stat().st_mode & S_IROTH for task in linked if task.original):
            message += ". Their modes are shared too, and other users cannot read them"
        yield Finding("linked", message, names)
    if copied:
        why = "the destination is on another file system, or on one that refuses them"
        message = f"{some(copied)} cannot be hard-linked: {why}"
        yield Finding("link-unused", message, tuple(copied), warning=True)
    elif not linked:
        why = NOTHING_TO_LINK[plan.layout]
        yield Finding("link-unused", f"--link has no effect: {why}", warning=True)
