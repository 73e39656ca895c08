"""The steps that change a pool: starting, moving and retiring workers."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from ray.exceptions import RayActorError, RayError

from kvbaton.cluster import Progress
from kvbaton.cluster.actors.worker import WorkerActor
from kvbaton.cluster.control.actions import ROLES, Actions, run_all
from kvbaton.cluster.control.assignment import Assignment
from kvbaton.cluster.control.link_check import check_links, check_pairing
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.journal import explain
from kvbaton.cluster.release import Release
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.interface import Role
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.rpc.secret import derive

_POLL_SECONDS = 0.25


class WorkerActions:
    def __init__(self, release: Release, processes: Processes, actions: Actions, progress: Progress) -> None:
        self._release = release
        self._settings = release.settings
        self._processes = processes
        self._actions = actions
        self._progress = progress
        self._model_id = release.settings.model_id
        self._copies = actions.copies[self._model_id]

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
            assignments, in_the_way = self._actions.assignments(self._release, roles, leaving), []
        except SetupError:
            in_the_way = leaving + self._actions.draining_workers()
            assignments = self._actions.assignments(self._release, roles, gone=in_the_way)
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

    def stop(self, workers: Sequence[Process]) -> Coroutine[Any, Any, None]:
        """Starts draining these workers at once, even if they are the last, and returns the wait for their end."""
        for worker in workers:
            if worker.is_loading:
                self._processes.withdraw(worker)
            else:
                self._processes.retire(worker)
        return self._retire(workers)

    def _reserve(self, assignment: Assignment) -> Process:
        role, sizing = assignment.role, assignment.sizing
        facts = {"model": self._release.model_version, "model_id": self._model_id, "memory": sizing.memory}
        version = self._release.version(role)
        return self._processes.reserve(role, assignment.host, version, sizing.gpus_per_worker, **facts)

    async def _make_room(self, new: dict[Process, Assignment], in_the_way: Sequence[Process]) -> None:
        await run_all([self._copies.with_weights(assignment.host) for assignment in new.values()])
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
            await self._actions.wait_for_routers(self._model_id, gone=tuple(worker.id for worker in workers))
            if named:
                self._progress(f"Stopped the {named}")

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

        new = {worker: self._actions.sized_again(worker, assignment) for worker, assignment in new.items()}
        for worker, assignment in new.items():
            worker.facts["extra_kv"] = assignment.sizing.extra_kv
        groups = Counter((each.role, self._actions.on(each.host), each.sizing.summary) for each in new.values())
        for (role, where, summary), count in groups.items():
            self._progress(f"Loading {count} {role} worker{'s' * (count > 1)}{where}: {summary}")
        await run_all([start(worker) for worker in new])
        if any(worker.state == "ready" for worker in new):
            current = [worker for worker in self._processes.ready(*ROLES) if self._actions.is_current(worker)]
            formats = {worker.kind: KvFormat(**worker.facts["kv_format"]) for worker in current}
            check_pairing(formats, self._settings.placement, self._progress)
            await self._actions.wait_for_routers(self._model_id)
            async with self._actions.link_turn:  # two probes at once would each see half of a link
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
            checkpoint = await self._copies.with_weights(host)
            async with self._turn_on_gpu(process):
                if not process.is_loading:
                    return
                registry, adapters = self._actions.registry, self._actions.adapters.for_new_worker(self._model_id)
                await self._processes.start(process, settings, peering, checkpoint, sizing.options, registry, adapters)
        finally:
            if process.state != "ready":
                self._processes.kill(process)
        self._progress(f"Started the {process}{self._actions.on(host)}")
        if process.kind != assignment.role:
            await self._tell_role(process, assignment.role)

    def _turn_on_gpu(self, worker: Process) -> contextlib.AbstractAsyncContextManager[None]:
        """Returns a lock if the worker shares a GPU: vLLM sizes its cache by watching the GPU's free memory."""
        if not 0 < worker.gpus < 1:
            return contextlib.nullcontext()
        if self._actions.gpu_turns[worker.host_id].locked():
            worker.waits_for = "its turn on a shared GPU"
            self._progress(f"The {worker} waits for {worker.waits_for}")
        return self._actions.gpu_turns[worker.host_id]
