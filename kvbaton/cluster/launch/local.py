"""Runs a whole cluster on this machine, with a private Redis and Ray."""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvbaton.cluster import Progress, hub
from kvbaton.cluster.control.restart_loop import RestartLoop
from kvbaton.cluster.launch import run_folder
from kvbaton.cluster.launch.logs import console, logged, open_log_folder
from kvbaton.cluster.launch.preflight import check_local_cluster, check_temporary_folder
from kvbaton.cluster.local_ray import private_ray
from kvbaton.cluster.redis_server import RedisServer, find_redis_program, without_secrets
from kvbaton.cluster.release import Release, naming, naming_errors
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from kvbaton_core.logs import PROGRESS_LOGGER, flush_logs, start_logging
from kvbaton_core.settings import Settings
from kvbaton_core.tasks import Tasks
from kvbaton_core.tiers.folder import host_path, remove_abandoned_host_tiers

if TYPE_CHECKING:
    from kvbaton.cluster.launch.rollout import Rollout

logger = logging.getLogger(PROGRESS_LOGGER)
STOP_SECONDS = 20
"""The longest that stopping takes, once open answers have had their time."""

OnReady = Callable[[Release, list[dict[str, Any]]], None]
"""A callback that gets the release and its routers' facts once the cluster serves."""


def run_local_cluster(settings: Settings, progress: Progress, on_ready: OnReady) -> None:
    """Serves until SIGTERM or an exception such as KeyboardInterrupt, and then stops every process that it started."""
    run_folder.clear_abandoned()  # first, so that their ports and memory count as free
    remove_abandoned_host_tiers()
    machine = Machine.probe()
    release = check_local_cluster(settings, machine, progress)
    if not release.others:  # otherwise only that model fails, and is tried again
        hub.check_files(release.model.source)
    check_temporary_folder()
    logs = open_log_folder(settings, progress)
    with (
        _logging_the_end(),
        run_folder.run_folder(host_path(settings.cluster) if settings.kv_host_cache else None) as folder,
        console(folder / "console.sock"),
    ):
        start_logging(replace(logs, console=str(folder / "console.sock")), "serve")
        _run(release, machine, folder, progress, on_ready)


def _run(release: Release, machine: Machine, folder: Path, show: Progress, on_ready: OnReady) -> None:
    settings, progress = release.settings, logged(show)
    checkpoints = _open_checkpoints(release, progress)
    with ExitStack() as stack:
        redis = _start_redis(settings, folder, stack, progress)
        registry = redis.url if redis else settings.redis_url
        progress("Starting Ray")
        workers = sum(sum(model.settings.pools.values()) for model in release.models.values())
        actors = 1 + settings.routers + workers  # the first is the supervisor
        secret, gpus = release.credentials.secret, len(machine.gpu_memory)
        stack.enter_context(private_ray(folder, secret, gpus, actors, run_folder.marks(folder), settings.log_stdout))

        # These import Ray, which `private_ray` must be the first to do.
        from kvbaton.cluster.actors import spawn
        from kvbaton.cluster.control.hosts import head_id
        from kvbaton.cluster.launch.rollout import Rollout
        from kvbaton.cluster.launch.stopping import drain_routers
        from kvbaton.cluster.launch.watchdog import Watchdog
        from kvbaton_core.registry.memory import MemoryRegistry

        watchdog = stack.enter_context(Watchdog(folder))
        in_memory = None if registry else spawn(MemoryRegistry, head_id(), max_restarts=-1)  # it ends with this handle
        rollout = Rollout(release, registry or pickle.dumps(in_memory), show)

        async def serve() -> None:
            copies = {model_id: {head_id(): checkpoint} for model_id, checkpoint in checkpoints.items()}
            routers = await rollout.take_over({head_id(): machine}, copies)
            terminated = _on_sigterm()
            on_ready(release, routers)
            _notify_systemd("READY=1")
            async with _upkeep(rollout, redis, progress):
                await terminated.wait()
                _notify_systemd("STOPPING=1")
                watchdog.expect_exit_within(settings.drain_seconds + STOP_SECONDS)
                progress(f"Stopping: open answers have {settings.drain_seconds:g} s to finish (drain_seconds)")
                await drain_routers(settings.drain_seconds)

        try:
            asyncio.run(serve())
        except KeyboardInterrupt:
            watchdog.expect_exit_within(STOP_SECONDS)
            asyncio.run(drain_routers(0))
            raise


def _open_checkpoints(release: Release, progress: Progress) -> dict[str, Checkpoint]:
    """Returns the models' files by id. It leaves one that cannot be read to the supervisor, if another can."""
    checkpoints, errors, several = {}, [], bool(release.others)
    for model_id, model in release.models.items():
        source, name, note = model.model.source, str(model.settings.model), naming(model.settings, progress, several)
        try:
            with naming_errors(model.settings, several):
                checkpoints[model_id] = hub.open_checkpoint(source, name, note, check=several)
        except SetupError as error:
            errors.append(error)
    if not checkpoints:
        raise errors[0]
    return checkpoints


@contextlib.contextmanager
def _logging_the_end() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.error("%s", error, exc_info=not isinstance(error, SetupError))
        raise
    finally:
        logger.info("Stopped")
        flush_logs()


def _on_sigterm() -> asyncio.Event:
    """Returns an event that SIGTERM sets from now on. A second changes nothing: wrappers often pass on a copy."""
    event, loop = asyncio.Event(), asyncio.get_running_loop()
    signal.signal(signal.SIGTERM, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(event.set))
    return event


def _notify_systemd(state: str) -> None:
    """Tells systemd how the service is, if it asks. A name that begins with @ is in the abstract namespace."""
    if name := os.environ.get("NOTIFY_SOCKET"):
        address = f"\0{name[1:]}" if name.startswith("@") else name
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
            notices.sendto(state.encode(), socket.MSG_DONTWAIT, address)


@contextlib.asynccontextmanager
async def _upkeep(rollout: "Rollout", redis: RedisServer | None, progress: Progress) -> AsyncIterator[None]:
    """Shows the supervisor's events meanwhile, and restarts the private Redis if it dies."""
    tasks = Tasks()
    tasks.start(rollout.relay_events())
    if redis:
        tasks.start(_restart_on_exit(redis, progress))
    try:
        yield
    finally:
        await tasks.stop()


async def _restart_on_exit(redis: RedisServer, progress: Progress) -> None:
    async def restart() -> None:
        if not redis.running:
            loop.back_off()
            redis.restart()
            progress("Redis died, and was started again")

    loop = RestartLoop(restart, progress)
    await loop.run()


def _start_redis(settings: Settings, folder: Path, stack: ExitStack, progress: Progress) -> RedisServer | None:
    if settings.redis_url:
        progress(f"Using Redis at {without_secrets(settings.redis_url)}")
        return None
    if program := find_redis_program():
        redis = stack.enter_context(RedisServer(program, folder))
        progress(f"Started a private {Path(program).name} at {redis.url}")
        return redis
    progress("Using the in-memory registry, since neither redis-server nor valkey-server is on PATH")
    return None
