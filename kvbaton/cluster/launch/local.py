"""Runs a whole cluster on this machine, with a private Redis and Ray."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kvbaton.cluster import Progress, hub
from kvbaton.cluster.control.restart_loop import RestartLoop
from kvbaton.cluster.launch.preflight import check_local_cluster
from kvbaton.cluster.local_ray import private_ray
from kvbaton.cluster.redis_server import RedisServer, find_redis_program, without_secrets
from kvbaton.cluster.release import Release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.settings import Settings
from kvbaton_core.tiers.folder import host_path, remove_abandoned_host_tiers

_STOP_SECONDS = 3

OnReady = Callable[[Release, list[dict[str, Any]]], None]
"""A callback that gets the release and its routers' facts once the cluster serves."""


def run_local_cluster(settings: Settings, progress: Progress, on_ready: OnReady) -> None:
    """Serves until an exception such as KeyboardInterrupt, and then stops every process that it started."""
    remove_abandoned_host_tiers()  # first, so that their memory counts as free
    machine = Machine.probe()
    release = check_local_cluster(settings, machine, progress)
    checkpoint = hub.open_checkpoint(release.model.source, str(release.settings.model), progress)
    with ExitStack() as stack:
        if settings.kv_host_cache:  # last of all, since a worker that still ran would make it again
            stack.callback(shutil.rmtree, host_path(settings.cluster), ignore_errors=True)
        # Not under $TMPDIR: on macOS that is too long a path for Ray's sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "kvbaton-", "/tmp", True)))
        redis = _start_redis(settings, folder, stack, progress)
        registry = redis.url if redis else settings.redis_url
        progress("Starting Ray")
        actors = 1 + settings.routers + sum(settings.pools.values())  # the first is the supervisor
        stack.enter_context(private_ray(folder, release.credentials.secret, len(machine.gpu_memory), actors))
        import ray  # which `private_ray` must be the first to do

        from kvbaton.cluster.actors import spawn
        from kvbaton.cluster.control.actions import run_all
        from kvbaton.cluster.control.hosts import head_id
        from kvbaton.cluster.launch.rollout import Rollout
        from kvbaton_core.registry.memory import MemoryRegistry

        rollout = Rollout(release, registry or spawn(MemoryRegistry, head_id(), max_restarts=-1), progress)
        routers = asyncio.run(rollout.take_over({head_id(): machine}, {head_id(): checkpoint}))
        stack.callback(lambda: ray.wait([rollout.supervisor.stop.remote()], timeout=_STOP_SECONDS))
        on_ready(release, routers)
        asyncio.run(run_all([rollout.relay_events(), *([_restart_on_exit(redis, progress)] if redis else [])]))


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
