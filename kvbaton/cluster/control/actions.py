"""The steps that the reconciler can take: start, move, swap and retire the processes of one release."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any
from urllib.parse import urlsplit

from ray.exceptions import RayActorError, RayError, RayTaskError

from kvbaton.cluster import Progress
from kvbaton.cluster.actors.registry import RedisActor, RegistryLocation
from kvbaton.cluster.actors.router import RouterActor
from kvbaton.cluster.actors.worker import WorkerActor
from kvbaton.cluster.control.assignment import Assignment, Host, Occupant, assign_hosts, suitable_hosts, suits
from kvbaton.cluster.control.hosts import ModelCopies
from kvbaton.cluster.control.link_check import check_links, check_pairing
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.control.reloader import Reloader
from kvbaton.cluster.journal import explain
from kvbaton.cluster.release import Release
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.interface import Role
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.rpc.secret import derive
from kvbaton_core.tasks import discard, within

ROLES: tuple[Role, Role] = ("prefill", "decode")
_REACH_SECONDS = 25
_POLL_SECONDS = 0.25


class Actions:
    def __init__(self, release: Release, processes: Processes, registry: RegistryLocation, progress: Progress) -> None:
        self.hosts: list[Host] = []
        self.copies = ModelCopies(release, progress)
        self.reloader = Reloader(release, lambda: processes.ready("router"), progress)
        self._release = release
        self._settings = release.settings
        self._processes = processes
        self._progress = progress
        self._own_redis = registry is None  # the cluster then runs a Redis on the head
        self._registry = registry
        self._ports: dict[str, tuple[int, int]] = {}  # by host, so that a router on port 0 returns to the same

    def is_current(self, process: Process, kind: Any = None) -> bool:
        """Returns whether the process has this release's version and a suitable host, for its own kind or `kind`."""
        kind = kind or process.kind
        in_place = all(suits(self._release, host, kind) for host in self.hosts if host.id == process.host_id)
        return in_place and process.version == self._release.version(kind)

    def assignments(
        self, roles: Sequence[Role], leaving: Sequence[Process] = (), gone: Sequence[Process] = ()
    ) -> list[Assignment]:
        """Returns a host for each new worker. `leaving` workers still hold their memory, and `gone` ones do not."""
        occupants = [
            Occupant(worker.host_id, worker.kind, worker.gpus, worker in leaving or worker.state == "draining")
            for worker in self._processes.workers()
            if worker not in gone
        ]
        return assign_hosts(self._release, self.hosts, occupants, roles)

    async def ensure_redis(self) -> None:
        if not self._own_redis:
            return
        port, password = self._settings.redis_port, derive(self._release.credentials.secret, "redis")
        if not self._processes.ready("redis"):
            head = next(host for host in self.hosts if host.is_head)
            process = self._processes.create(RedisActor, "redis", head, self._release.code_version)
            await self._processes.start(process, head.address, port, password)
            self._progress(f"Started Redis on {head}")
        self._registry = self._processes.ready("redis")[0].facts["url"]
        running = urlsplit(self._registry)
        if (running.port, running.password) != (port, password):  # its replacement would be out of everyone's reach
            changed = "redis_port" if running.port != port else "the cluster secret"
            raise SetupError(f"{changed} cannot change in a rollout; take the cluster down first")

    def retire_unused_redis(self) -> None:
        """Stops the cluster's own Redis, after a rollout that sets `redis_url`."""
        if not self._own_redis:
            for redis in self._processes.ready("redis"):
                self._processes.retire(redis)

    async def move(self, worker: Process, role: Role) -> None:
        """Changes a worker's role. If it dies meanwhile, the control loop starts another in the pool that is short."""
        try:
            await worker.actor.set_role.remote(role)
        except RayActorError:
            return
        except RayError as error:
            raise SetupError(f"the {worker} could not be moved: {explain(error)}") from None
        self._progress(f"Moved the {worker} to the {role} pool")
        worker.kind = role

    async def swap(
        self,
        leaving: Sequence[Process],
        roles: Sequence[Role],
        midway: Callable[[], Awaitable[None]] | None = None,
        finish_all: bool = False,
    ) -> None:
        """Starts workers for `roles`, calls `midway`, and retires `leaving`: first, if both sets do not fit at once."""
        try:
            assignments = self.assignments(roles, leaving)
        except SetupError:
            assignments = self.assignments(roles, gone=leaving)
            await run_all([self.copies.with_weights(assignment.host) for assignment in assignments])
            await self.retire(leaving)
            leaving = ()
        await self._start_workers(assignments, finish_all)
        if midway:
            await midway()
        await self.retire(leaving)

    async def retire(self, workers: Sequence[Process]) -> None:
        if workers:
            self._progress(f"Draining the {', the '.join(map(str, workers))}")
            await asyncio.wait([self._processes.retire(worker) for worker in workers])
            await self.wait_for_routers(gone=tuple(worker.id for worker in workers))
            self._progress(f"Stopped the {', the '.join(map(str, workers))}")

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
        async def wait_for(router: Process) -> None:
            with contextlib.suppress(TimeoutError):
                try:
                    await within(router.actor.reach.remote(workers=workers, gone=gone), _REACH_SECONDS)
                except RayError as error:  # a router of another version may be unable to use the new workers
                    if isinstance(error, RayTaskError) and self.is_current(router):
                        raise SetupError(explain(error)) from None

        await run_all([wait_for(router) for router in routers])

    def remember_router_ports(self) -> None:
        """Notes the ports of adopted routers, so that their replacements listen on the same."""
        self._ports |= {router.host_id: _ports_of(router) for router in self._processes.ready("router")}

    async def start_router(self, replacing: Process | None = None) -> None:
        """Starts a router on the host of the one it replaces, or else the one with the fewest, preferring the head."""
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
        await self._processes.start(process, self._release, checkpoint, self._registry, workers, ports, then=open_ports)
        self._ports[host.id] = _ports_of(process)
        self._progress(f"Started the {process}{self._on(host)}")

    async def _weights_hash(self) -> str:
        """Returns the weights' hash, from a running worker if possible: hashing a large model takes minutes."""
        workers = [worker for worker in self._processes.workers() if self.is_current(worker)]
        if running := next((worker for worker in workers if worker.state == "ready"), None):
            return str(running.facts["kv_format"]["checkpoint"])
        hosts = [host for host in self.hosts if any(worker.host_id == host.id for worker in workers)]
        worker_host = hosts[0] if hosts else self.assignments(list(self._settings.pools))[0].host
        return await self.copies.weights_hash(worker_host)

    def _current_workers(self) -> dict[str, Role]:
        return {worker.id: worker.kind for worker in self._processes.ready(*ROLES) if self.is_current(worker)}

    async def _start_workers(self, assignments: list[Assignment], finish_all: bool) -> None:
        if not assignments:
            return
        groups = Counter((each.role, self._on(each.host), each.sizing.summary) for each in assignments)
        for (role, where, summary), count in groups.items():
            self._progress(f"Loading {count} {role} worker{'s' * (count > 1)}{where}: {summary}")
        gpu_locks = {assignment.host.id: asyncio.Lock() for assignment in assignments}
        await run_all([self._start_worker(each, gpu_locks[each.host.id]) for each in assignments], finish_all)
        current = [worker for worker in self._processes.ready(*ROLES) if self.is_current(worker)]
        formats = {worker.kind: KvFormat(**worker.facts["kv_format"]) for worker in current}
        check_pairing(formats, self._settings.placement, self._progress)
        await self.wait_for_routers()
        await check_links(current, self._settings, self._progress)

    async def _start_worker(self, assignment: Assignment, gpu_lock: asyncio.Lock) -> None:
        host, role, sizing, settings = assignment.host, assignment.role, assignment.sizing, self._settings
        kv_host = host.machine.address_on(settings.kv_interface) if settings.kv_interface else host.address
        token = derive(self._release.credentials.secret, "workers")
        peering = Peering(token, host.address, kv_host, settings.hang_seconds)
        process = self._processes.create(WorkerActor, role, host, self._release.version(role), sizing.gpus_per_worker)
        try:
            checkpoint = await self.copies.with_weights(host)
            # vLLM sizes its cache by watching the GPU's free memory, so workers that share a GPU take turns.
            async with gpu_lock if 0 < sizing.gpus_per_worker < 1 else contextlib.nullcontext():
                await self._processes.start(process, settings, peering, checkpoint, sizing.options, self._registry)
        finally:
            if process.state != "ready":
                self._processes.kill(process)
        self._progress(f"Started the {process}{self._on(host)}")

    def _on(self, host: Host) -> str:
        return f" on {host}" if self.hosts[1:] else ""


async def run_all(jobs: Sequence[Coroutine[Any, Any, object]], finish_all: bool = False) -> None:
    """Runs the jobs concurrently and raises the first failure. It cancels the rest, unless `finish_all` is set."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        if finish_all and tasks:
            await asyncio.wait(tasks)
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _ports_of(router: Process) -> tuple[int, int]:
    return int(router.facts["grpc"].rpartition(":")[2]), int(router.facts["http"].rpartition(":")[2])
