"""The reconciler's knowledge of where one release's processes belong, and its steps for routers and Redis."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Coroutine, Sequence
from typing import Any
from urllib.parse import urlsplit

from ray.exceptions import RayError, RayTaskError

from kvbaton.cluster import Progress
from kvbaton.cluster.actors.registry import RedisActor, RegistryLocation
from kvbaton.cluster.actors.router import RouterActor
from kvbaton.cluster.control.assignment import Assignment, Host, Occupant, assign_hosts, suitable_hosts, suits
from kvbaton.cluster.control.hosts import HostProbes, ModelCopies
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.control.reloader import Reloader
from kvbaton.cluster.journal import explain
from kvbaton.cluster.release import Release
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role
from kvbaton_core.rpc.secret import derive
from kvbaton_core.tasks import discard, within

ROLES: tuple[Role, Role] = ("prefill", "decode")
_REACH_SECONDS = 25
_POLL_SECONDS = 0.25
_TELL_SECONDS = 2


class Actions:
    def __init__(self, release: Release, processes: Processes, registry: RegistryLocation, progress: Progress) -> None:
        self.hosts: list[Host] = []
        self.probes = HostProbes(progress)
        self.copies = ModelCopies(release, progress)
        self.reloader = Reloader(release, lambda: processes.ready("router"), progress)
        self._release = release
        self._settings = release.settings
        self._processes = processes
        self._progress = progress
        self._own_redis = registry is None  # the cluster then runs a Redis on the head
        self.registry = registry
        self._ports: dict[str, tuple[int, int]] = {}  # by host, so that a router on port 0 returns to the same
        self._reached: set[str] = set()  # the workers that routers have been connected to

    def is_current(self, process: Process, kind: Any = None) -> bool:
        """Returns whether the process has this release's version and a suitable host, for its own kind or `kind`."""
        kind = kind or process.kind
        in_place = all(suits(self._release, host, kind) for host in self.hosts if host.id == process.host_id)
        return in_place and process.version == self._release.version(kind)

    def assignments(
        self,
        roles: Sequence[Role],
        leaving: Sequence[Process] = (),
        gone: Sequence[Process] = (),
        own_cores: bool = False,
    ) -> list[Assignment]:
        """Returns a host for each new worker. `leaving` workers still hold their memory, and `gone` ones do not."""
        occupants = [
            Occupant(worker.host_id, worker.kind, worker.gpus, worker in leaving or worker.is_going)
            for worker in self._processes.workers()
            if worker not in gone
        ]
        return assign_hosts(self._release, self.hosts, occupants, roles, own_cores)

    async def ensure_redis(self) -> None:
        if not self._own_redis:
            return
        port, password = self._settings.redis_port, derive(self._release.credentials.secret, "redis")
        if not self._processes.ready("redis"):
            if not (head := next((host for host in await self.probes.hosts() if host.is_head), None)):
                raise SetupError("Redis cannot start until the head's host has joined Ray")
            process = self._processes.create(RedisActor, "redis", head, self._release.code_version)
            await self._processes.start(process, head.address, port, password)
            self._progress(f"Started Redis on {head}")
        self.registry = self._processes.ready("redis")[0].facts["url"]
        running = urlsplit(self.registry)
        if (running.port, running.password) != (port, password):  # its replacement would be out of everyone's reach
            changed = "redis_port" if running.port != port else "the cluster secret"
            raise SetupError(f"{changed} cannot change in a rollout; take the cluster down first")
        await self._share_redis_address()

    async def _share_redis_address(self) -> None:
        """Tells the workers and routers where Redis is, since under a new head it starts at another address."""

        async def tell(process: Process) -> None:
            with contextlib.suppress(RayError, TimeoutError):  # the next round tries again
                await within(process.actor.use_registry.remote(location=url), _TELL_SECONDS)
                process.registry = url

        url, members = self.registry, self._processes.ready(*ROLES, "router")
        await run_all([tell(it) for it in members if it.registry != url and hasattr(it.actor, "use_registry")])

    def retire_unused_redis(self) -> None:
        """Stops the cluster's own Redis, after a rollout that sets `redis_url`."""
        if not self._own_redis:
            for redis in self._processes.ready("redis"):
                self._processes.retire(redis)

    async def wait_for_routers(self, gone: tuple[str, ...] = (), only: Process | None = None) -> None:
        """Waits until the routers see the pools as they are. If a worker dies or moves meanwhile, it starts again."""
        while True:
            workers = self._current_workers()
            routers = [only] if only else self._processes.ready("router")
            waiting = asyncio.create_task(self._until_routers_see(routers, workers, gone))
            try:
                while workers.items() <= self._current_workers().items():
                    await asyncio.wait([waiting], timeout=_POLL_SECONDS)
                    if waiting.done():
                        return waiting.result()
            finally:
                discard(waiting)

    async def _until_routers_see(self, routers: list[Process], workers: dict[str, Role], gone: tuple[str, ...]) -> None:
        async def wait_for(router: Process, wanted: dict[str, Role]) -> None:
            with contextlib.suppress(TimeoutError):
                try:
                    await within(router.actor.reach.remote(workers=wanted, gone=gone), _REACH_SECONDS)
                except RayError as error:  # a router of another version may be unable to use the new workers
                    if isinstance(error, RayTaskError) and self.is_current(router):
                        raise SetupError(explain(error)) from None

        new = {id_: role for id_, role in workers.items() if id_ not in self._reached}
        try:
            await run_all([wait_for(router, workers) for router in routers])
        except SetupError as error:
            if new == workers:
                raise
            # A worker that has served and is cut off now must not fail every change, or keep a router from starting.
            await run_all([wait_for(router, new) for router in routers])
            self._progress(f"Warning: {error}")
        if routers:
            self._reached = (self._reached | workers.keys()) & self._processes.by_id.keys()

    def remember_router_ports(self) -> None:
        """Notes the ports of adopted routers, so that their replacements listen on the same."""
        self._ports |= {router.host_id: _ports_of(router) for router in self._processes.ready("router")}

    async def start_router(self, replacing: Process | None = None) -> None:
        """Starts a router on the host of the one it replaces, or else the one with the fewest, preferring the head."""
        if self.registry is None:
            raise SetupError("a router cannot start until Redis has")
        routers = self._processes.ready("router")
        count = Counter(router.host_id for router in routers if router is not replacing)
        host = min(
            suitable_hosts(self._release, self.hosts, "router"),
            key=lambda host: (replacing is None or host.id != replacing.host_id, count[host.id], not host.is_head),
        )
        checkpoint = await self.copies.for_router(host, await self._weights_hash())
        process = self._processes.create(RouterActor, "router", host, self._release.version("router"))
        ports = self._ports.get(host.id, (0, 0))

        async def open_ports() -> None:
            await self.wait_for_routers(only=process)
            await process.actor.open.remote(**self.reloader.in_force)

        workers = self._current_workers()
        await self._processes.start(process, self._release, checkpoint, self.registry, workers, ports, then=open_ports)
        self._ports[host.id] = _ports_of(process)
        self._progress(f"Started the {process}{self.on(host)}")

    def crowded_router(self) -> Process | None:
        """Returns the newest router of a host that has two more than another suitable one, or None."""
        routers = self._processes.ready("router")
        count = Counter(router.host_id for router in routers)
        fewest = min(count[host.id] for host in suitable_hosts(self._release, self.hosts, "router"))
        return next((router for router in reversed(routers) if count[router.host_id] > fewest + 1), None)

    async def _weights_hash(self) -> str:
        """Returns the weights' hash, from a running worker if possible: hashing a large model takes minutes."""
        for worker in self._processes.ready(*ROLES):
            if self.is_current(worker) or worker.facts.get("model") == self._release.model_version:
                return str(worker.facts["kv_format"]["checkpoint"])
        if not self.copies.checkpoints:
            self._progress("The router waits for a worker's host to have the model's files")
        workers = [worker for worker in self._processes.workers() if self.is_current(worker)]
        hosts = [host for host in self.hosts if any(worker.host_id == host.id for worker in workers)]
        worker_host = hosts[0] if hosts else self.assignments(list(self._settings.pools))[0].host
        return await self.copies.weights_hash(worker_host)

    def _current_workers(self) -> dict[str, Role]:
        return {worker.id: worker.kind for worker in self._processes.ready(*ROLES) if self.is_current(worker)}

    def on(self, host: Host) -> str:
        """Returns the words that name the host, if there are several."""
        return f" on {host}" if self.hosts[1:] else ""


async def run_all(jobs: Sequence[Coroutine[Any, Any, object]]) -> None:
    """Runs the jobs concurrently. At the first failure it cancels the rest, and raises it."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _ports_of(router: Process) -> tuple[int, int]:
    return int(router.facts["grpc"].rpartition(":")[2]), int(router.facts["http"].rpartition(":")[2])
