"""The reconciler's knowledge of where one release's processes belong, and its steps for routers and Redis."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from ray.exceptions import RayError, RayTaskError

from kvbaton.cluster import Progress
from kvbaton.cluster.actors.registry import RedisActor, RegistryLocation
from kvbaton.cluster.actors.router import RouterActor
from kvbaton.cluster.control.adapters import Adapters
from kvbaton.cluster.control.assignment import (
    Assignment,
    Host,
    Occupant,
    assign_hosts,
    check_gpu_shares,
    check_room,
    suitable_hosts,
    suits,
)
from kvbaton.cluster.control.desired_state import DesiredState
from kvbaton.cluster.control.hosts import HostProbes, ModelCopies
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.control.reloader import Reloader
from kvbaton.cluster.journal import explain
from kvbaton.cluster.release import Release, naming
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role
from kvbaton_core.rpc.secret import derive
from kvbaton_core.tasks import discard, within

ROLES: tuple[Role, Role] = ("prefill", "decode")
_REACH_SECONDS = 25
_POLL_SECONDS = 0.25
_TELL_SECONDS = 2


class Actions:
    """What all models' pools share: the hosts, the stored state, the routers and Redis."""

    def __init__(self, release: Release, processes: Processes, registry: RegistryLocation, progress: Progress) -> None:
        self.hosts: list[Host] = []
        self.probes = HostProbes(progress)
        self.desired = DesiredState()
        self.has_several_models = several = bool(release.others)
        self.copies = {
            id_: ModelCopies(each, naming(each.settings, progress, several), checks_files=several)
            for id_, each in release.models.items()
        }
        self.adapters = Adapters(release, self._current_workers, processes, progress)
        self.gpu_turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by host
        self.link_turn = asyncio.Lock()
        self.reloader = Reloader(release, lambda: processes.ready("router"), progress)
        self._release = release
        self._models = release.models
        self._settings = release.settings
        self._processes = processes
        self._progress = progress
        self._own_redis = registry is None  # the cluster then runs a Redis on the head
        self.registry = registry
        self._ports: dict[str, tuple[int, int]] = {}  # by host, so that a router on port 0 returns to the same
        self._reached: set[str] = set()  # the workers that routers have been connected to
        self._routers_started: set[str] = set()  # as opposed to adopted

    def save(self) -> None:
        self.desired.save(self._settings.cluster)

    async def refresh_hosts(self) -> None:
        hosts, first_seen = await self.probes.hosts(), self.desired.free_memory
        if any(host.id not in first_seen for host in hosts):
            self.desired.free_memory = {host.id: first_seen.get(host.id, host.machine.free_memory) for host in hosts}
            self.save()
        free = self.desired.free_memory
        self.hosts = [replace(it, machine=replace(it.machine, free_memory=free[it.id])) for it in hosts]

    def is_current(self, process: Process, kind: Any = None) -> bool:
        """Returns whether the process has this release's version and a suitable host, for its own kind or `kind`."""
        kind = kind or process.kind
        release = self._models.get(process.model) if process.is_worker else self._release
        if release is None or (kind == "router" and self._could_have_more_models(process)):
            return False
        in_place = all(suits(release, host, kind) for host in self.hosts if host.id == process.host_id)
        return in_place and process.version == release.version(kind)

    def outdated(self, *kinds: str) -> list[Process]:
        return [process for process in self._processes.ready(*kinds) if not self.is_current(process)]

    def ready_workers(self) -> list[Process]:
        return self._processes.ready(*ROLES)

    def draining_workers(self) -> list[Process]:
        return self._processes.draining(*ROLES)

    def others_are_swapping(self, model_id: str) -> bool:
        return any(worker.leaving and worker.model != model_id for worker in self._processes.workers())

    def occupied_hosts(self) -> set[str]:
        return {worker.host_id for worker in self._processes.workers()}

    def assignments(
        self,
        model: Release,
        roles: Sequence[Role],
        leaving: Sequence[Process] = (),
        gone: Sequence[Process] = (),
        own_cores: bool = False,
    ) -> list[Assignment]:
        """Returns a host for each new worker. `leaving` workers still hold their memory, and `gone` ones do not."""
        others = self._models.keys() - {model.settings.model_id}
        kept = [_occupant(worker) for id_ in others for worker in self._processes.lost[id_]]
        return assign_hosts(model, self.hosts, self._occupants(leaving, gone) + kept, roles, own_cores)

    def check_room(self, roles: Mapping[str, Sequence[Role]], gone: Sequence[Process]) -> None:
        """Raises unless all models' new workers fit, once these and those that drain have gone."""
        check_gpu_shares(self._release, self.hosts)
        check_room(self._release, self.hosts, self._occupants((), [*gone, *self.draining_workers()]), roles)

    def sized_again(self, worker: Process, assignment: Assignment) -> Assignment:
        """Returns a reserved worker's assignment, with a share of its host that allows for later reservations."""
        if self.has_several_models:
            neighbours = self._occupants((), [worker, *self.draining_workers()])
            with contextlib.suppress(SetupError):  # some of those wait for room themselves
                return assign_hosts(self._models[worker.model], [assignment.host], neighbours, [assignment.role])[0]
        return assignment

    def _occupants(self, leaving: Sequence[Process], gone: Sequence[Process]) -> list[Occupant]:
        return [_occupant(it, it in leaving or it.is_going) for it in self._processes.workers() if it not in gone]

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

    async def wait_for_routers(
        self, model_id: str | None = None, gone: tuple[str, ...] = (), only: Process | None = None
    ) -> None:
        """Waits until the routers see one model's pools as they are, or all. A death or a move starts it again."""
        while True:
            workers = self._current_roles(model_id)
            routers = [only] if only else self._processes.ready("router")
            waiting = asyncio.create_task(self._until_routers_see(routers, workers, gone))
            try:
                while workers.items() <= self._current_roles(model_id).items():
                    await asyncio.wait([waiting], timeout=_POLL_SECONDS)
                    if waiting.done():
                        return waiting.result()
            finally:
                discard(waiting)

    async def _until_routers_see(self, routers: list[Process], workers: dict[str, Role], gone: tuple[str, ...]) -> None:
        async def wait_for(router: Process, wanted: dict[str, Role]) -> None:
            served = {worker.id for worker in self._processes.workers() if router.serves(worker.model)}
            wanted = {id_: role for id_, role in wanted.items() if id_ in served}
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
        by_id = self._processes.by_id
        seen = {id_ for id_ in workers.keys() & by_id.keys() if any(each.serves(by_id[id_].model) for each in routers)}
        self._reached = (self._reached & by_id.keys()) | seen

    def remember_router_ports(self) -> None:
        """Notes the ports of adopted routers, so that their replacements listen on the same."""
        self._ports |= {router.host_id: _ports_of(router) for router in self._processes.ready("router")}

    async def start_router(
        self, inform: Callable[[Process], Awaitable[object]], replacing: Process | None = None
    ) -> None:
        """Starts a router on the host of the one it replaces, or else the one with the fewest, preferring the head."""
        if self.registry is None:
            raise SetupError("a router cannot start until Redis has")
        routers = self._processes.ready("router")
        count = Counter(router.host_id for router in routers if router is not replacing)
        host = min(
            suitable_hosts(self._release, self.hosts, "router"),
            key=lambda host: (replacing is None or host.id != replacing.host_id, count[host.id], not host.is_head),
        )
        checkpoints, unread = await self._checkpoints_for_router(host)
        version = self._release.version("router")
        process = self._processes.create(RouterActor, "router", host, version, models=[*checkpoints], unread=unread)
        self._routers_started = (self._routers_started & self._processes.by_id.keys()) | {process.id}
        ports = self._ports.get(host.id, (0, 0))

        async def open_ports() -> None:
            process.facts |= await process.actor.describe.remote()  # which says what models it has refused
            if replacing:
                self._check_loses_no_model(process, replacing)
            await self.wait_for_routers(only=process)
            await inform(process)  # or it would not know at first why a model has no workers
            await process.actor.open.remote(**self.reloader.in_force)

        arguments = self._release, checkpoints, self.registry, {id_: self._current_roles(id_) for id_ in checkpoints}
        await self._processes.start(process, *arguments, ports, then=open_ports)
        self._ports[host.id] = _ports_of(process)
        self._progress(f"Started the {process}{self.on(host)}")

    def _check_loses_no_model(self, router: Process, replacing: Process) -> None:
        """Raises if the new router has refused a model that the old one serves, and that has workers or is idle."""
        for id_, reason in router.refusals.items():
            if replacing.serves(id_) and (self._processes.of(id_).ready(*ROLES) or self.desired.models[id_].idle):
                raise SetupError(f"a new router cannot serve {self._models[id_].settings.names[0]}: {reason}")

    def crowded_router(self) -> Process | None:
        """Returns the newest router of a host that has two more than another suitable one, or None."""
        routers = self._processes.ready("router")
        count = Counter(router.host_id for router in routers)
        fewest = min(count[host.id] for host in suitable_hosts(self._release, self.hosts, "router"))
        return next((router for router in reversed(routers) if count[router.host_id] > fewest + 1), None)

    async def _checkpoints_for_router(self, host: Host) -> tuple[dict[str, Checkpoint], dict[str, str]]:
        """Returns the models' files on this host, and the reason for each model whose files it cannot read.

        Once any model's weights are hashed, it waits for no other's: that one's download must not hold up a restart.
        """
        checkpoints, unread, errors = {}, {}, []
        for id_ in list(filter(self.weights_hash, self._models)) or self._models:
            try:
                checkpoints[id_] = await self.copies[id_].for_router(host, await self._wait_for_weights_hash(id_))
            except SetupError as error:
                errors.append(error)
                if self.weights_hash(id_):  # otherwise its workers report the same, and try again
                    unread[id_] = str(error)
        if not checkpoints:
            raise errors[0]
        return checkpoints, unread

    def _could_have_more_models(self, router: Process) -> bool:
        """Returns whether a new router might serve a model that this one lacks. Each supervisor tries that once."""
        if not self.has_several_models:
            return False
        tried = router.refusals if router.id in self._routers_started else {}
        return any(not router.serves(id_) and id_ not in tried and self.weights_hash(id_) for id_ in self._models)

    def weights_hash(self, model_id: str) -> str | None:
        """Returns a model's hash if it is known, best of all from a worker: hashing a large model takes minutes."""
        version = self._models[model_id].model_version
        for worker in self._processes.of(model_id).ready(*ROLES):
            if self.is_current(worker) or worker.facts.get("model") == version:
                return str(worker.facts["kv_format"]["checkpoint"])
        return self.copies[model_id].weights_hash or self.desired.models[model_id].weights_hashes.get(version)

    async def _wait_for_weights_hash(self, model_id: str) -> str:
        """Returns a model's hash. If no host has the weights yet, it downloads them to one that needs them."""
        if known := self.weights_hash(model_id):
            return known
        model = self._models[model_id]
        progress = naming(model.settings, self._progress, self.has_several_models)
        progress("The router waits for a worker's host to have the model's files")
        workers = [worker for worker in self._processes.of(model_id).workers() if self.is_current(worker)]
        hosts = [host for host in self.hosts if any(worker.host_id == host.id for worker in workers)]
        host = hosts[0] if hosts else self.assignments(model, list(model.settings.pools))[0].host
        return (await self.copies[model_id].with_weights(host)).weights_hash

    def _current_workers(self, model_id: str | None) -> list[Process]:
        return [
            worker for worker in self.ready_workers() if model_id in (None, worker.model) and self.is_current(worker)
        ]

    def _current_roles(self, model_id: str | None) -> dict[str, Role]:
        return {worker.id: worker.kind for worker in self._current_workers(model_id)}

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


def _occupant(worker: Process, leaving: bool = False) -> Occupant:
    memory, extra_kv = worker.facts.get("memory", 0), worker.facts.get("extra_kv", 0)
    return Occupant(worker.host_id, worker.kind, worker.gpus, leaving, worker.model, memory, extra_kv)


def _ports_of(router: Process) -> tuple[int, int]:
    return int(router.facts["grpc"].rpartition(":")[2]), int(router.facts["http"].rpartition(":")[2])
