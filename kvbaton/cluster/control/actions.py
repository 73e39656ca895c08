"""The steps that the reconciler can take: start, move, swap and retire the processes of one release."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any
from urllib.parse import urlsplit

from ray.exceptions import RayActorError, RayError, RayTaskError

from kvbaton.cluster import Progress
from kvbaton.cluster.actors.registry import RedisActor, RegistryLocation
from kvbaton.cluster.actors.router import RouterActor
from kvbaton.cluster.actors.worker import WorkerActor
from kvbaton.cluster.control.assignment import Assignment, Host, Occupant, assign_hosts, suitable_hosts, suits
from kvbaton.cluster.control.hosts import HostProbes, ModelCopies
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
        self.probes = HostProbes(progress)
        self.copies = ModelCopies(release, progress)
        self.reloader = Reloader(release, lambda: processes.ready("router"), progress)
        self._release = release
        self._settings = release.settings
        self._processes = processes
        self._progress = progress
        self._own_redis = registry is None  # the cluster then runs a Redis on the head
        self._registry = registry
        self._ports: dict[str, tuple[int, int]] = {}  # by host, so that a router on port 0 returns to the same
        self._gpu_turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by host
        self._link_turn = asyncio.Lock()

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
            Occupant(worker.host_id, worker.kind, worker.gpus, worker in leaving or worker.is_going)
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

    def move(self, worker: Process, role: Role) -> Coroutine[Any, Any, None]:
        """Counts a worker in another pool at once, and returns the work of telling it. One that loads is told later."""
        line, before, worker.kind = f"Moved the {worker} to the {role} pool", worker.kind, role

        async def tell() -> None:
            if worker.is_loading or await self._tell_role(worker, before):
                self._progress(line)

        return tell()

    async def _tell_role(self, worker: Process, before: Role) -> bool:
        """Returns whether the worker took its role. If not, the control loop sees to the pool that is short."""
        try:
            await worker.actor.set_role.remote(worker.kind)
        except RayError as error:
            worker.kind = before
            if isinstance(error, RayActorError):
                return False
            raise SetupError(f"the {worker} could not be moved: {explain(error)}") from None
        return True

    def swap(
        self,
        leaving: Sequence[Process],
        roles: Sequence[Role],
        midway: Callable[[], Awaitable[None]] | None = None,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> Coroutine[Any, Any, None]:
        """Reserves workers for `roles` and marks `leaving` at once, and returns the rest of the work.

        That starts the new workers, calls `midway`, and retires `leaving`: first, if both sets do not fit at once.
        A worker that fails to start ends it all, unless there is an `on_failure` to be told.
        """
        for worker in leaving:
            if worker.is_loading:
                self._processes.withdraw(worker)
        leaving = [worker for worker in leaving if worker.state == "ready"]
        try:
            assignments, in_the_way = self.assignments(roles, leaving), []
        except SetupError:
            in_the_way = leaving + self._processes.draining(*ROLES)
            assignments = self.assignments(roles, gone=in_the_way)
        for worker in leaving:
            worker.leaving = True
        new = {self._reserve(assignment): assignment for assignment in assignments}

        async def carry_out() -> None:
            try:
                if in_the_way:
                    await self._make_room(new, in_the_way)
                await self._start_workers(new, on_failure)
                if midway:
                    await midway()
                if await self._would_leave_none(leaving):
                    raise SetupError("the last worker stays, since no other is ready to take its requests")
                await self._retire(leaving)
            finally:
                for worker in leaving:
                    worker.leaving = False
                for worker in new:
                    if worker.is_loading:
                        self._processes.kill(worker)

        return carry_out()

    def _reserve(self, assignment: Assignment) -> Process:
        role, gpus = assignment.role, assignment.sizing.gpus_per_worker
        process = self._processes.reserve(role, assignment.host, self._release.version(role), gpus)
        process.facts["model"] = self._release.model_version
        return process

    async def _make_room(self, new: dict[Process, Assignment], in_the_way: Sequence[Process]) -> None:
        await run_all([self.copies.with_weights(assignment.host) for assignment in new.values()])
        for worker in new:
            worker.waits_for = "the memory of a worker that drains"
        await self._would_leave_none(in_the_way)  # if so, there is no other way
        await self._retire(in_the_way)

    async def _would_leave_none(self, leaving: Sequence[Process]) -> bool:
        """Returns whether these are the only workers that serve. While they are, it waits for any that loads."""
        announced = False
        while (ready := self._processes.ready(*ROLES)) and set(ready) <= set(leaving):
            if not (loading := [worker for worker in self._processes.loading(*ROLES) if worker.actor]):
                return True
            if not announced:
                self._progress(f"Waiting for the {loading[0]} to load, since no other could take the requests")
                announced = True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def _retire(self, workers: Sequence[Process]) -> None:
        if workers := [worker for worker in workers if worker.id in self._processes.by_id]:
            named = ", the ".join(str(worker) for worker in workers if worker.state == "ready")
            if named:
                self._progress(f"Draining the {named}")
            await asyncio.wait([self._processes.retire(worker) for worker in workers])
            await self.wait_for_routers(gone=tuple(worker.id for worker in workers))
            if named:
                self._progress(f"Stopped the {named}")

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
        if self._registry is None:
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
        await self._processes.start(process, self._release, checkpoint, self._registry, workers, ports, then=open_ports)
        self._ports[host.id] = _ports_of(process)
        self._progress(f"Started the {process}{self._on(host)}")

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

    async def _start_workers(
        self, new: dict[Process, Assignment], on_failure: Callable[[Exception], None] | None
    ) -> None:
        async def start(worker: Process) -> None:
            try:
                await self._start_worker(worker, new[worker])
            except SetupError as error:
                if worker.state != "withdrawn":
                    if not on_failure:
                        raise
                    on_failure(error)

        groups = Counter((each.role, self._on(each.host), each.sizing.summary) for each in new.values())
        for (role, where, summary), count in groups.items():
            self._progress(f"Loading {count} {role} worker{'s' * (count > 1)}{where}: {summary}")
        await run_all([start(worker) for worker in new])
        if any(worker.state == "ready" for worker in new):
            current = [worker for worker in self._processes.ready(*ROLES) if self.is_current(worker)]
            formats = {worker.kind: KvFormat(**worker.facts["kv_format"]) for worker in current}
            check_pairing(formats, self._settings.placement, self._progress)
            await self.wait_for_routers()
            async with self._link_turn:  # two probes at once would each see half of a link
                await check_links(current, self._settings, self._progress)

    async def _start_worker(self, process: Process, assignment: Assignment) -> None:
        host, sizing, settings = assignment.host, assignment.sizing, self._settings
        kv_host = host.machine.address_on(settings.kv_interface) if settings.kv_interface else host.address
        token = derive(self._release.credentials.secret, "workers")
        peering = Peering(token, host.address, kv_host, settings.hang_seconds)
        if not process.is_loading:
            return
        self._processes.spawn(process, WorkerActor)
        try:
            checkpoint = await self.copies.with_weights(host)
            async with self._turn_on_gpu(process):
                if not process.is_loading:
                    return
                await self._processes.start(process, settings, peering, checkpoint, sizing.options, self._registry)
        finally:
            if process.state != "ready":
                self._processes.kill(process)
        self._progress(f"Started the {process}{self._on(host)}")
        if process.kind != assignment.role:
            await self._tell_role(process, assignment.role)

    def _turn_on_gpu(self, worker: Process) -> contextlib.AbstractAsyncContextManager[None]:
        """Returns a lock if the worker shares a GPU: vLLM sizes its cache by watching the GPU's free memory."""
        if not 0 < worker.gpus < 1:
            return contextlib.nullcontext()
        if self._gpu_turns[worker.host_id].locked():
            worker.waits_for = "its turn on a shared GPU"
            self._progress(f"The {worker} waits for {worker.waits_for}")
        return self._gpu_turns[worker.host_id]

    def _on(self, host: Host) -> str:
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
