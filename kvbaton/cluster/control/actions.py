"""The moves that bring a cluster into line with one blueprint. The supervisor decides when to make them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any
from urllib.parse import urlsplit

from ray.exceptions import RayError, RayTaskError

from kvbaton.cluster import Progress
from kvbaton.cluster.actors import explain
from kvbaton.cluster.actors.registry import RedisActor, RegistryLocation
from kvbaton.cluster.actors.router import RouterActor
from kvbaton.cluster.actors.worker import WorkerActor
from kvbaton.cluster.control.assignment import Assignment, Host, Occupant, assign_hosts, suitable_hosts, suits
from kvbaton.cluster.control.hosts import ModelCopies
from kvbaton.cluster.control.link_check import check_links, check_pairing
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.release import Release
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.interface import Role
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.rpc.secret import derive
from kvbaton_core.tasks import within

ROLES: tuple[Role, Role] = ("prefill", "decode")
_REACH_SECONDS = 25


class Actions:
    def __init__(self, release: Release, processes: Processes, registry: RegistryLocation, progress: Progress) -> None:
        """With no registry given, the cluster runs a Redis of its own on the head."""
        self.hosts: list[Host] = []
        self.copies = ModelCopies(release, progress)
        self._release = release
        self._settings = release.settings
        self._processes = processes
        self._progress = progress
        self._own_redis = registry is None
        self._registry = registry
        self._ports: dict[str, tuple[int, int]] = {}  # by host, so that a router on port 0 returns to the same

    def is_current(self, process: Process, kind: Any = None) -> bool:
        """Whether it is what the blueprint would start, for its own kind or the one given."""
        kind = kind or process.kind
        in_place = all(suits(self._release, host, kind) for host in self.hosts if host.id == process.host_id)
        return in_place and process.version == self._release.version(kind)

    def assignments(
        self, roles: Sequence[Role], leaving: Sequence[Process] = (), gone: Sequence[Process] = ()
    ) -> list[Assignment]:
        occupants = [
            Occupant(process.host_id, process.kind, process.gpus, process in leaving or process.state == "draining")
            for process in self._processes.by_id.values()
            if process.is_worker and process not in gone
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
        """After a rollout to `redis_url`."""
        if not self._own_redis:
            for redis in self._processes.ready("redis"):
                self._processes.retire(redis)

    async def move(self, worker: Process, role: Role) -> None:
        try:
            await worker.actor.set_role.remote(role)
        except RayError as error:
            raise SetupError(f"the {worker} was lost as it moved: {explain(error)}") from None
        self._progress(f"Moved the {worker} to the {role} pool")
        worker.kind = role

    async def swap(
        self,
        leaving: Sequence[Process],
        roles: Sequence[Role],
        midway: Callable[[], Awaitable[None]] | None = None,
        finish_all: bool = False,
    ) -> None:
        """Starts workers before it retires those leaving, unless they need the room. `midway` comes between."""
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

    async def wait_for_routers(self, gone: tuple[str, ...] = ()) -> None:
        """Waits until the routers see the pools as they are. Those of another version may never, and are excused."""

        async def wait_for(router: Process) -> None:
            with contextlib.suppress(TimeoutError):
                try:
                    await within(router.actor.reach.remote(self._current_workers(), gone), _REACH_SECONDS)
                except RayError as error:
                    if isinstance(error, RayTaskError) and self.is_current(router):
                        raise SetupError(explain(error)) from None

        await run_all([wait_for(router) for router in self._processes.ready("router")])

    async def start_router(self, replacing: Process | None = None) -> None:
        """The first goes on the head, and the others spread out."""
        routers = self._processes.ready("router")
        self._ports |= {router.host_id: _ports_of(router) for router in routers}
        count = Counter(router.host_id for router in routers if router is not replacing)
        host = min(
            suitable_hosts(self._release, self.hosts, "router"),
            key=lambda host: (replacing is None or host.id != replacing.host_id, count[host.id], not host.is_head),
        )
        checkpoint = await self.copies.for_router(host, await self._weights_hash())
        process = self._processes.create(RouterActor, "router", host, self._release.version("router"))
        ports = self._ports.get(host.id, (0, 0))
        await self._processes.start(process, self._release, checkpoint, self._registry, self._current_workers(), ports)
        self._ports[host.id] = _ports_of(process)
        self._progress(f"Started the {process}{self._on(host)}")

    async def _weights_hash(self) -> str:
        """From a running worker if there is one, since reading a large model again takes minutes."""
        workers = [
            process for process in self._processes.by_id.values() if process.is_worker and self.is_current(process)
        ]
        if running := next((worker for worker in workers if worker.state == "ready"), None):
            return str(running.facts["kv_format"]["checkpoint"])
        hosts = [host for host in self.hosts if any(worker.host_id == host.id for worker in workers)]
        return await self.copies.weights_hash((hosts or [self.assignments(list(self._settings.pools))[0].host])[0])

    def _current_workers(self) -> dict[str, Role]:
        return {worker.id: worker.kind for worker in self._processes.ready(*ROLES) if self.is_current(worker)}

    async def _start_workers(self, assignments: list[Assignment], finish_all: bool) -> None:
        if not assignments:
            return
        for (role, where, summary), count in Counter(
            (s.role, self._on(s.host), s.sizing.summary) for s in assignments
        ).items():
            self._progress(f"Loading {count} {role} worker{'s' * (count > 1)}{where}: {summary}")
        gpu_locks = {assignment.host.id: asyncio.Lock() for assignment in assignments}
        await run_all(
            [self._start_worker(assignment, gpu_locks[assignment.host.id]) for assignment in assignments], finish_all
        )
        current = [worker for worker in self._processes.ready(*ROLES) if self.is_current(worker)]
        formats = {worker.kind: KvFormat(**worker.facts["kv_format"]) for worker in current}
        check_pairing(formats, self._settings.placement, self._progress)
        await self.wait_for_routers()
        await check_links(current, self._settings, self._progress)

    async def _start_worker(self, assignment: Assignment, gpu_lock: asyncio.Lock) -> None:
        host, settings, gpus = assignment.host, self._settings, assignment.sizing.gpus_per_worker
        kv_host = host.machine.address_on(settings.kv_interface) if settings.kv_interface else host.address
        token = derive(self._release.credentials.secret, "workers")
        peering = Peering(token, host.address, kv_host, settings.hang_seconds)
        process = self._processes.create(
            WorkerActor, assignment.role, host, self._release.version(assignment.role), gpus
        )
        try:
            checkpoint = await self.copies.with_weights(host)
            # vLLM sizes its cache by watching the GPU's free memory, so workers that share a GPU take turns.
            async with gpu_lock if 0 < gpus < 1 else contextlib.nullcontext():
                await self._processes.start(
                    process, settings, peering, checkpoint, assignment.sizing.options, self._registry
                )
        finally:
            if process.state != "ready":
                self._processes.kill(process)
        self._progress(f"Started the {process}{self._on(host)}")

    def _on(self, host: Host) -> str:
        return f" on {host}" if self.hosts[1:] else ""


async def run_all(jobs: Sequence[Coroutine[Any, Any, object]], finish_all: bool = False) -> None:
    """Raises the first failure: at once, having cancelled the rest, or if `finish_all` when they have all ended."""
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
    grpc, http = (int(router.facts[protocol].rpartition(":")[2]) for protocol in ("grpc", "http"))
    return grpc, http
