"""Compares the running processes with the desired state, and restarts, moves or replaces them until the two match."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial
from typing import Any

import ray

from kvbaton.cluster.actors.registry import RegistryLocation
from kvbaton.cluster.control.actions import ROLES, Actions, run_all
from kvbaton.cluster.control.desired_state import DesiredState
from kvbaton.cluster.control.pools import Pools
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.control.restart_loop import RestartLoop
from kvbaton.cluster.journal import Journal
from kvbaton.cluster.release import Release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.balance import Demand
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.registry.interface import Role
from kvbaton_core.tasks import Tasks

_INFORM_SECONDS = 0.5
_EVENTS_SHOWN = 20


class Reconciler:
    def __init__(self, release: Release, registry: RegistryLocation, journal: Journal) -> None:
        self._settings = release.settings
        self._journal = journal
        self._note = journal.note
        self._processes = Processes(release.settings, self._note, self._on_death)
        self._actions = Actions(release, self._processes, registry, self._note)
        self._pools = Pools(release, self._processes, self._actions, self._replace_routers, self._note)
        self.reloader = self._actions.reloader
        self._tasks = Tasks()
        self._starting = False
        self._demand = Demand()
        # Each kind of process has its own loop, so that none waits for another to start, or to back off.
        self._router_loop = RestartLoop(self._reconcile_routers, self._note)
        self._redis_loop = RestartLoop(self._actions.ensure_redis, self._note)

    def seed(self, machines: dict[str, Machine], copies: dict[str, Checkpoint]) -> None:
        """Records the probes and model copies that the deploying command already has, by host id."""
        self._actions.probes.machines |= machines
        self._actions.copies.checkpoints |= copies

    async def take_charge(self, desired: DesiredState) -> list[dict[str, Any]]:
        """Returns the routers' facts once every process runs this release. Its loops keep running even if it fails."""
        self._pools.desired = desired
        self.reloader.start()
        self._tasks.start(self._keep_routers_informed())
        with self._pools.rolling_out():
            await self._survey()
            self._starting = not self._processes.ready(*ROLES)
            try:
                await run_all([self._pools.resize(), self._start_routers()])
                await self._pools.replace_outdated()
                await self._actions.wait_for_routers()
                self._actions.retire_unused_redis()
            finally:
                self._starting = False
        await self._inform_routers()
        return [router.facts for router in self._processes.ready("router")]

    async def step_down(self, end_processes: bool) -> None:
        await asyncio.gather(self._tasks.stop(), self._pools.stop(), self.reloader.stop())
        self._actions.copies.cancel()
        if end_processes:  # routers first, so that none sees a worker go
            for process in sorted(self._processes.by_id.values(), key=lambda process: process.kind != "router"):
                self._processes.kill(process)
        await self._processes.detach()

    async def scale(self, sizes: dict[Role, int | None], workers: int | None = None) -> None:
        try:
            await self._pools.scale(sizes, workers)
        finally:
            await self._inform_routers()

    async def scale_with_traffic(self) -> None:
        await self._pools.scale_with_traffic()
        await self._inform_routers()

    async def drain(self, worker_id: str, replace: bool) -> None:
        await self._pools.drain(worker_id, replace)
        await self._inform_routers()

    async def _survey(self) -> None:
        """Finds the processes and the hosts, starts Redis, and then starts the loops."""
        try:
            await self._processes.adopt()
            self._actions.remember_router_ports()
            await self._pools.refresh_hosts()
            self._pools.set_aside_what_does_not_fit()
            self._pools.check_fit()  # what cannot fit is refused before anything starts
            await self._actions.ensure_redis()
        finally:
            self._pools.start()
            for loop in (self._router_loop, self._redis_loop):
                self._tasks.start(loop.run())

    async def _start_routers(self) -> None:
        async with self._router_loop.lock:
            await self._reconcile_routers()
        if self._processes.ready(*ROLES) and not self._pools.outdated(*ROLES):  # they need wait for no worker to load
            await self._replace_routers()

    async def _reconcile_routers(self) -> None:
        routers = sorted(self._processes.ready("router"), key=self._actions.is_current, reverse=True)
        for router in routers[self._settings.routers :]:
            self._processes.retire(router)
        for _ in range(self._settings.routers - len(routers)):
            await self._pools.refresh_hosts()
            await self._actions.start_router()
        if self._settings.router_hosts and len({router.host_id for router in routers}) < len(routers):
            await self._pools.refresh_hosts()
            if crowded := self._actions.crowded_router():  # clients expect one on a named host that has come back
                await self._actions.start_router()
                self._processes.retire(crowded)

    async def _replace_routers(self) -> None:
        while self._pools.outdated("router"):
            async with self._router_loop.lock:  # for one router at a time, so that a dead one is restarted in between
                for router in self._pools.outdated("router")[:1]:
                    await self._actions.start_router(replacing=router)
                    await self._inform_routers()
                    self._note(f"The {router} stops when its answers are complete")
                    self._processes.retire(router)

    async def _keep_routers_informed(self) -> None:
        while True:
            await self._inform_routers()
            await asyncio.sleep(_INFORM_SECONDS)

    async def _inform_routers(self) -> None:
        report = {
            "starting": self._starting,
            "pools": self._pools.desired.pools,
            "roles_move": self._pools.desired.roles_move,
            "scaling": self._pools.autoscaler.report(self._pools.desired),
            "problems": self._problems(),
            "events": [
                {"time": datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds"), "text": line}
                for at, line in list(self._journal.entries)[-_EVENTS_SHOWN:]
            ],
        }
        myself = ray.get_runtime_context().current_actor
        # Each answers with the demand that it has seen since. One that drains still needs a supervisor for its usage.
        if routers := self._processes.ready("router") + self._processes.draining("router"):
            replies = [asyncio.ensure_future(r.actor.inform.remote(supervisor=myself, report=report)) for r in routers]
            for router, reply in zip(routers, replies, strict=True):
                reply.add_done_callback(partial(self._add_demand, router.id))
            await asyncio.wait(replies, timeout=_INFORM_SECONDS)
        self._pools.balancer.note(time.monotonic(), *self._demand.take())
        self._pools.autoscaler.sample()

    def _problems(self) -> list[str]:
        problems = self._pools.problems
        ready, wanted = len(self._processes.ready("router")), self._settings.routers
        if ready < wanted and self._pools.surveyed.is_set():
            problems.append(f"the cluster has {ready} of {wanted} routers")
        problems += (loop.problem for loop in (self._router_loop, self._redis_loop) if loop.problem)
        return problems + self.reloader.problems

    def _add_demand(self, router_id: str, reply: "asyncio.Future[tuple[float, ...] | None]") -> None:
        if reply.cancelled() or reply.exception():
            return
        if demand := reply.result():
            self._demand.add(*demand[:3])
        if self._settings.max_workers:
            self._pools.autoscaler.hear(router_id, demand)

    def _on_death(self, process: Process) -> None:
        self._note(f"The {process} died: {process.exit_reason}")
        {"router": self._router_loop, "redis": self._redis_loop}.get(process.kind, self._pools.loop).back_off()
