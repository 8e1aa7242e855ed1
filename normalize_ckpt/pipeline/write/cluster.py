"""Part files as Ray tasks, on nodes that see our files or buckets. Ray retries them."""

import logging
import os
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.buckets.snapshot import snapshot
from normalize_ckpt.compute.integrity import Check, Tell, passes
from normalize_ckpt.compute.limits import usable_cores
from normalize_ckpt.compute.workers import TICK_SECONDS
from normalize_ckpt.diagnostics import Diagnostics
from normalize_ckpt.errors import EnvironmentFailure, NormalizeError, os_failures
from normalize_ckpt.findings import some
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.model import Model, Source
from normalize_ckpt.paths import expanded
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.write.execute import Writer, write_parts
from normalize_ckpt.pipeline.write.ray_session import session
from normalize_ckpt.pipeline.write.resources import Resources
from normalize_ckpt.pipeline.write.store import PartStore
from normalize_ckpt.report import Progress
from normalize_ckpt.version import __version__

RETRIES = 5
CONNECT_SECONDS = 10
SHARE = (
    "mount the inputs and the destination at the same paths on every node, "
    "or give each the credentials for their buckets"
)
INSTALL = f"install normalize-ckpt {__version__} on every node"
# Left to itself, Ray asks cloud metadata services, a public DNS server and its makers' server.
LOOPBACK_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
LOOPBACK_NODE: dict[str, Any] = {
    "_node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "resources": {"TPU": 0},
}
# Ray would keep one in HOME, and remember it when a second cluster has another HOME.
LOCAL_TOKEN = os.urandom(32).hex()
CREDENTIALS = (".aws", ".azure", ".config/gcloud")  # in HOME, where workers find them for buckets
SMALLEST_OBJECT_STORE = 80 << 20  # tasks pass descriptions, never values


@contextmanager
def connected(address: str) -> Iterator[Writer]:
    """A program that is connected to Ray already keeps its connection."""
    with ExitStack() as stack:
        if address == "local":
            stack.enter_context(loopback_only())
        import ray

        if not ray.is_initialized():
            stack.enter_context(redirect_stdout(sys.stderr))  # Ray tells of dead workers there
            _connect(address, stack)
        yield _write_on_cluster


@contextmanager
def loopback_only() -> Iterator[None]:
    """The environment for a cluster that talks to nobody. Ray must be imported within it."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or it asks what cloud this is
        for name in CREDENTIALS:
            if (folder := expanded(f"~/{name}")).is_dir():
                Path(home, name).parent.mkdir(exist_ok=True)
                Path(home, name).symlink_to(folder)
        settings = LOOPBACK_ENVIRONMENT | {"HOME": home}
        # Packages installed with --user are found by way of HOME.
        settings["PYTHONUSERBASE"] = site.getuserbase()
        settings["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN", LOCAL_TOKEN)
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                os.environ.pop(name, None)
            os.environ.update(before)


def _connect(address: str, stack: ExitStack) -> None:
    import ray

    settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        _require_loopback()
        settings |= LOOPBACK_NODE | {"num_cpus": usable_cores(), "num_gpus": 0}
        settings["object_store_memory"] = SMALLEST_OBJECT_STORE
    try:
        host, _, port = address.rpartition(":")
        if host:  # Ray itself would try for many minutes
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        stack.enter_context(session(address, settings))
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        message = f"Ray at {address} cannot be used: {_last_line(error)}"
        raise EnvironmentFailure(message, "check the address with `ray status`") from error


def _require_loopback() -> None:
    from ray._private import ray_constants

    if getattr(ray_constants, "ENABLE_RAY_CLUSTER", False):
        raise EnvironmentFailure(
            "Ray was imported before, so a local cluster would not stay on loopback",
            "call ray.init() yourself first, or set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",
        )


def _write_on_cluster(
    model: Model,
    tasks: Sequence[PartTask],
    store: PartStore,
    resources: Resources,
    progress: Progress | None,
) -> None:
    import ray

    with _running() as sizes:
        _survey(model.sources, store, progress, sum(task.nbytes for task in tasks))
        write = ray.remote(num_cpus=1, max_retries=RETRIES)(_write_part)
        for task in tasks:
            reference = write.remote(Path.cwd(), _needed_by(task, model), task, store, __version__)
            sizes[reference] = task.nbytes
        for _, result in _results(sizes, progress, sum(sizes.values())):
            if isinstance(result, NormalizeError):
                raise result
            model.log.extend(result)


def check_on_cluster(
    sources: list[Source], store: PartStore, checks: Sequence[Check], tell: Tell, progress: Progress
) -> None:
    """A task for each input file, since this machine alone would hold the cluster back."""
    import ray

    with _running() as sizes:
        test, asked = ray.remote(num_cpus=1, max_retries=RETRIES)(_check_file), {}
        for check in checks:
            reference = test.remote(Path.cwd(), sources, check, store, __version__)
            sizes[reference], asked[reference] = check.nbytes, check
        for reference, result in _results(sizes, progress, sum(sizes.values())):
            if isinstance(result, NormalizeError):
                raise result
            tell(asked[reference], result)


@contextmanager
def _running() -> Iterator[dict[Any, int]]:
    """For the tasks' sizes by their references. Those that are left at the end are cancelled."""
    import ray

    sizes: dict[Any, int] = {}
    try:
        yield sizes
    except ray.exceptions.RayError as error:
        message = f"the Ray cluster failed: {_last_line(error)}"
        raise EnvironmentFailure(message, f"see Ray's logs, and {INSTALL}") from error
    finally:
        for reference in sizes:
            with suppress(ray.exceptions.RayError):
                ray.cancel(reference, force=True)


def _survey(sources: list[Source], store: PartStore, progress: Progress | None, total: int) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    look, names = ray.remote(num_cpus=0)(_look), {}
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU"):
            # Soft, so that a node that dies just now does not fail the job.
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            asked = look.options(scheduling_strategy=there)
            reference = asked.remote(Path.cwd(), sources, store, __version__)
            names[reference] = f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"
    answers = _results(dict.fromkeys(names, 0), progress, total)
    if unfit := sorted(f"{names[asked]} {obstacle}" for asked, obstacle in answers if obstacle):
        raise EnvironmentFailure(f"Ray node {some(unfit)}", f"{SHARE}, and {INSTALL}")


def _results(
    sizes: dict[Any, int], progress: Progress | None, total: int
) -> Iterator[tuple[Any, Any]]:
    """Each task's reference and result. It is taken out of `sizes` when it ends."""
    # Not ray.wait, within which SIGTERM would lose its exit code.
    done, futures = 0, {reference.future(): reference for reference in sizes}
    while futures:
        for future in wait(futures, TICK_SECONDS, FIRST_COMPLETED).done:
            done += sizes.pop(reference := futures.pop(future))
            yield reference, future.result()
        if progress:
            progress(done, total)


def _needed_by(task: PartTask, model: Model) -> Model:
    slots = (slot for layout in task.files.values() for slot in layout.values())
    weights = {name: model.weights[name] for slot in slots for name in slot.weights}
    log = Diagnostics(allowed=model.log.allowed)
    return Model(model.path, {}, weights, sources=model.sources, log=log)


def _look(folder: Path, sources: list[Source], store: PartStore, version: str) -> str | None:
    try:
        with snapshot(), os_failures(store.folder):
            return _obstacle(folder, sources, store, version)
    except NormalizeError as error:
        return f"fails: {error.message}"


def _obstacle(folder: Path, sources: list[Source], store: PartStore, version: str) -> str | None:
    """On a node: why it cannot take part."""
    if version != __version__:
        return f"has normalize-ckpt {__version__}"
    with suppress(OSError):  # it matters only to relative paths, which fail below
        os.chdir(folder)
    for source in sources:
        for file, (size, _, modified, _) in source.files.items():  # inodes may differ by mount
            if not (file.exists() if isinstance(file, BucketPath) else os.access(file, os.R_OK)):
                return f"cannot read {file}"
            if (file.stat().st_size, file.stat().st_mtime_ns) != (size, modified):
                return f"sees another version of {file}"
    return store.obstacle()


def _write_part(
    folder: Path, model: Model, task: PartTask, store: PartStore, version: str
) -> NormalizeError | Diagnostics:
    """On a node, which may have joined since the survey. Ray would wrap an error that is raised."""
    try:
        with snapshot(), os_failures(store.folder):
            _require_fit(folder, model.sources, store, version)
            write_parts(model, [task], store, Resources("cpu", Cpu, 1), None)
    except NormalizeError as error:
        return error
    return model.log


def _check_file(
    folder: Path, sources: list[Source], check: Check, store: PartStore, version: str
) -> NormalizeError | bool | None:
    try:
        with snapshot(), os_failures(check.file):
            _require_fit(folder, sources, store, version)
            return passes(check, lambda _: None)
    except NormalizeError as error:
        return error


def _require_fit(folder: Path, sources: list[Source], store: PartStore, version: str) -> None:
    if obstacle := _obstacle(folder, sources, store, version):
        raise EnvironmentFailure(f"Ray node {socket.gethostname()} {obstacle}", SHARE)


def _last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
