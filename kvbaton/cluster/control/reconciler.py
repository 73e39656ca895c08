"""Compares the running processes with the desired state, and restarts, moves or replaces them until the two match."""

import asyncio
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import ray

from kvbaton.cluster.actors.registry import RegistryLocation
from kvbaton.cluster.control.actions import ROLES, Actions, run_all
from kvbaton.cluster.control.desired_state import DesiredState
from kvbaton.cluster.control.hosts import probe_hosts
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.control.restart_loop import NoCapacityError, RestartLoop
from kvbaton.cluster.journal import Journal
from kvbaton.cluster.release import Release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton.cluster.sizing.vllm import check_vllm_settings
from kvbaton_core.balance import Balancer, Demand
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import MOST_WORKERS
from kvbaton_core.tasks import Tasks

_INFORM_SECONDS = 0.5
_EVENTS_SHOWN = 20
_Differences = tuple[list[tuple[Process, Role]], list[Process], list[Role]]
"""The workers to move with their new roles, the workers to retire, and the roles of those to start."""


class Reconciler:
    def __init__(self, release: Release, registry: RegistryLocation, journal: Journal) -> None:
        self._settings = release.settings
        self._journal = journal
        self._note = journal.note
        self._processes = Processes(release.settings, self._note, self._on_death)
        self._actions = Actions(release, self._processes, registry, self._note)
        self.reloader = self._actions.reloader
        self._machines: dict[str, Machine] = {}
        self._tasks = Tasks()
        self._starting = False
        self._balancer, self._demand = Balancer(time.monotonic()), Demand()
        # Routers and Redis have their own loop, since they cannot wait for a large model to load.
        self._pool_loop = RestartLoop(self._reconcile_pools, self._note)
        self._router_loop = RestartLoop(self._reconcile_routers, self._note)

    def seed(self, machines: dict[str, Machine], copies: dict[str, Checkpoint]) -> None:
        """Records the probes and model copies that the deploying command already has, by host id."""
        self._machines |= machines
        self._actions.copies.checkpoints |= copies

    async def take_charge(self, desired: DesiredState) -> list[dict[str, Any]]:
        """Returns the routers' facts once every process runs this release. Its loops keep running even if it fails."""
        self._desired = desired
        self.reloader.start()
        async with self._pool_loop.lock:
            async with self._router_loop.lock:
                await self._processes.adopt()
                self._actions.remember_router_ports()
                for loop in (self._pool_loop.run(), self._router_loop.run(), self._keep_routers_informed()):
                    self._tasks.start(loop)
                await self._refresh_hosts()
                self._plan_resize()  # what cannot fit is refused before anything starts
                await self._actions.ensure_redis()
            self._starting = not self._processes.ready(*ROLES)
            try:
                await run_all([self._resize(), self._lock_and_reconcile_routers()])
                await self._replace_outdated()
                await self._actions.wait_for_routers()
                self._actions.retire_unused_redis()
            finally:
                self._starting = False
            await self._inform_routers()
        return [router.facts for router in self._processes.ready("router")]

    async def step_down(self, end_processes: bool = False) -> None:
        await self._tasks.stop()
        await self.reloader.stop()
        self._actions.copies.cancel()
        if end_processes:  # routers first, so that none sees a worker go
            for process in sorted(self._processes.by_id.values(), key=lambda process: process.kind != "router"):
                self._processes.kill(process)
        await self._processes.detach()

    async def _refresh_hosts(self) -> None:
        hosts, first_seen = await probe_hosts(self._machines, self._note), self._desired.free_memory
        if any(host.id not in first_seen for host in hosts):
            self._desired.free_memory = {host.id: first_seen.get(host.id, host.machine.free_memory) for host in hosts}
            self._desired.save(self._settings.cluster)
        free = self._desired.free_memory
        self._actions.hosts = [replace(it, machine=replace(it.machine, free_memory=free[it.id])) for it in hosts]

    # Pools

    async def scale(self, sizes: dict[Role, int | None], workers: int | None = None) -> None:
        """Resizes the pools. Given `workers` in place of sizes, the ratio starts as it is and follows the traffic."""
        async with self._pool_loop.lock:
            before = self._desired.pools
            if workers is not None:
                if difference := self._settings.pool_difference():
                    raise SetupError(f"workers cannot change pools, since {difference}")
                in_proportion = round(workers * before["prefill"] / sum(before.values()))
                sizes = dict(self._settings.divide_workers(workers, in_proportion))
            pools = before | {role: size for role, size in sizes.items() if size is not None}
            if not 0 < max(pools.values()) <= MOST_WORKERS or (workers or 0) > MOST_WORKERS:
                raise SetupError(f"a cluster needs at least one worker, and a pool holds at most {MOST_WORKERS}")
            if self._settings.engine == "vllm":
                check_vllm_settings(self._settings.model_copy(update=dict(pools.items())))
            await self._refresh_hosts()
            self._desired.pools = pools
            try:
                await self._resize()
                await self._actions.wait_for_routers()
            except SetupError:
                self._desired.pools = before
                raise
            roles_moved, self._desired.roles_move = self._desired.roles_move, workers is not None
            self._desired.save(self._settings.cluster)
            then = ", and follow the traffic" if workers else ", and stay so" if roles_moved else ""
            self._note(f"The pools are {pools['prefill']} prefill and {pools['decode']} decode{then}")
            await self._inform_routers()

    async def drain(self, worker_id: str, replace: bool) -> None:
        async with self._pool_loop.lock:
            workers = {worker.id: worker for worker in self._processes.ready(*ROLES)}
            if not (worker := workers.pop(worker_id, None)):
                raise SetupError(f"there is no worker {worker_id[:100]!r}; the workers are {', '.join(workers)}")
            if not workers and not replace:
                raise SetupError(f"{worker_id} is the last worker, and the cluster cannot serve without one")
            if not replace:
                self._desired.pools[worker.kind] -= 1
                self._desired.save(self._settings.cluster)
            await self._refresh_hosts()
            # If there are others to take its requests, the restart loop can replace it afterwards.
            await self._actions.swap([worker], [] if workers else [worker.kind])
            await self._inform_routers()

    def _rebalance(self) -> None:
        """Sets the desired ratio from the traffic. The caller then moves workers, which keep their requests."""
        prefill, workers = self._desired.pools["prefill"], sum(self._desired.pools.values())
        wanted = self._balancer.advise(time.monotonic(), prefill, workers, self._settings.prefill_bounds(workers))
        if wanted != prefill:
            self._desired.pools = {"prefill": wanted, "decode": workers - wanted}
            self._desired.save(self._settings.cluster)
            prefilling, decoding = self._balancer.busy.prefill, max(0, self._balancer.busy.decode)
            self._note(
                f"The traffic keeps {prefilling:.1f} workers busy with prefill and {decoding:.1f} with decode, "
                f"so the pools become {wanted} prefill and {workers - wanted} decode"
            )

    def _plan_resize(self) -> _Differences:
        """Returns `_differences`, or raises if the new workers would not fit."""
        moves, surplus, missing = self._differences()
        self._actions.assignments(missing, gone=surplus)
        return moves, surplus, missing

    def _differences(self) -> _Differences:
        surplus: list[Process] = []
        missing: list[Role] = []
        for role, size in self._desired.pools.items():
            workers = sorted(self._processes.ready(role), key=self._actions.is_current, reverse=True)
            surplus += workers[size:]
            missing += [role] * (size - len(workers))
        moves = []
        for role in list(missing):
            if movable := next((worker for worker in surplus if self._actions.is_current(worker, role)), None):
                moves.append((movable, role))
                surplus.remove(movable)
                missing.remove(role)
        return moves, surplus, missing

    async def _resize(self) -> None:
        moves, surplus, missing = self._plan_resize()
        for worker, role in moves:
            await self._actions.move(worker, role)
        if len(surplus) == len(self._processes.ready(*ROLES)):  # the old routers may have no use for the new workers
            await self._actions.swap(surplus, missing, self._replace_routers)
        else:
            await self._actions.swap(surplus, missing)

    async def _replace_outdated(self) -> None:
        """Replaces outdated workers one by one, and the routers half-way, so each router has workers of its model."""
        outdated = [worker for worker in self._processes.ready(*ROLES) if not self._actions.is_current(worker)]
        for number, worker in enumerate(outdated):
            if worker.id in self._processes.by_id:
                midway = self._replace_routers if number >= (len(outdated) - 1) // 2 else None
                await self._actions.swap([worker], [worker.kind], midway)
        await self._replace_routers()

    async def _reconcile_pools(self) -> None:
        if self._desired.roles_move and self._settings.placement != "colocated" and not any(self._differences()):
            self._rebalance()
        moves, surplus, missing = self._differences()
        outdated = not all(map(self._actions.is_current, self._processes.ready(*ROLES, "router")))
        if not (moves or surplus or missing or outdated):
            return
        await self._refresh_hosts()
        for worker, role in moves:
            await self._actions.move(worker, role)
        placeable: list[Role] = []
        no_capacity = None
        for role in missing:  # one pool's lack of a host must not hold up the other
            try:
                self._actions.assignments([*placeable, role], gone=surplus)
                placeable.append(role)
            except SetupError as error:
                no_capacity = NoCapacityError(f"the {role} pool is short of a worker: {error}")
        await self._actions.swap(surplus, placeable, finish_all=True)
        if no_capacity:
            raise no_capacity
        await self._replace_outdated()

    # Routers and Redis

    async def _reconcile_routers(self) -> None:
        routers = sorted(self._processes.ready("router"), key=self._actions.is_current, reverse=True)
        for router in routers[self._settings.routers :]:
            self._processes.retire(router)
        await self._actions.ensure_redis()
        for _ in range(self._settings.routers - len(routers)):
            await self._refresh_hosts()
            await self._actions.start_router()

    async def _lock_and_reconcile_routers(self) -> None:
        async with self._router_loop.lock:
            await self._reconcile_routers()

    async def _replace_routers(self) -> None:
        if all(map(self._actions.is_current, self._processes.ready("router"))):
            return
        async with self._router_loop.lock:
            for router in self._processes.ready("router"):
                if not self._actions.is_current(router):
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
            "pools": self._desired.pools,
            "roles_move": self._desired.roles_move,
            "problems": [loop.problem for loop in (self._pool_loop, self._router_loop) if loop.problem]
            + self.reloader.problems,
            "events": [
                {"time": datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds"), "text": line}
                for at, line in list(self._journal.entries)[-_EVENTS_SHOWN:]
            ],
        }
        myself = ray.get_runtime_context().current_actor
        if routers := self._processes.ready("router"):  # each answers with the demand that it has seen since
            replies = [asyncio.ensure_future(r.actor.inform.remote(supervisor=myself, report=report)) for r in routers]
            for reply in replies:
                reply.add_done_callback(self._add_demand)
            await asyncio.wait(replies, timeout=_INFORM_SECONDS)
        self._balancer.note(time.monotonic(), *self._demand.take())

    def _add_demand(self, reply: "asyncio.Future[tuple[float, float, float] | None]") -> None:
        if not reply.cancelled() and not reply.exception() and (demand := reply.result()):
            self._demand.add(*demand)

    def _on_death(self, process: Process) -> None:
        self._note(f"The {process} died: {process.exit_reason}")
        (self._pool_loop if process.is_worker else self._router_loop).back_off()
