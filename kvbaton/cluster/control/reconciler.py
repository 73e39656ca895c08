"""Compares the running processes with the desired state, and restarts, moves or replaces them until the two match."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial
from typing import Any

import ray

from kvbaton.cluster.actors.registry import RegistryLocation
from kvbaton.cluster.control.actions import ROLES, Actions, run_all
from kvbaton.cluster.control.assignment import in_order_of_placing
from kvbaton.cluster.control.desired_state import DesiredState
from kvbaton.cluster.control.pools import Pools
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.control.restart_loop import RestartLoop
from kvbaton.cluster.journal import Journal
from kvbaton.cluster.release import Release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role
from kvbaton_core.tasks import Tasks

_INFORM_SECONDS = 0.5
_POLL_SECONDS = 0.25
_EVENTS_SHOWN = 20

Copies = dict[str, dict[str, Checkpoint]]
"""The models' files, by model id and then by host id."""


class Reconciler:
    def __init__(self, release: Release, registry: RegistryLocation, journal: Journal) -> None:
        self._settings = release.settings
        self._journal = journal
        self._note = journal.note
        self._processes = Processes(release.settings, self._note, self._on_death)
        self._actions = Actions(release, self._processes, registry, self._note)
        self._pools = {
            model.settings.model_id: Pools(model, self._processes, self._actions, self._replace_routers, self._note)
            for model in in_order_of_placing(release)
        }
        self._models = release.models
        self.reloader, self.adapters = self._actions.reloader, self._actions.adapters
        self._tasks = Tasks()
        self._rolling_out = False
        # Each kind of process has its own loop, so that none waits for another to start, or to back off.
        self._router_loop = RestartLoop(self._keep_routers, self._note)
        self._redis_loop = RestartLoop(self._actions.ensure_redis, self._note)

    def seed(self, machines: dict[str, Machine], copies: Copies) -> None:
        """Records the probes, by host id, and the model copies that the deploying command already has."""
        self._actions.probes.machines |= machines
        for model_id, checkpoints in copies.items():
            self._actions.copies[model_id].checkpoints |= checkpoints

    async def take_charge(self, desired: DesiredState) -> list[dict[str, Any]]:
        """Returns the routers' facts once every process runs this release. Its loops keep running even if it fails."""
        self._actions.desired = desired
        self.reloader.start()
        self._tasks.start(self._keep_routers_informed())
        self._set_rolling_out(True)
        try:
            async with self.adapters.rolling_out():
                await self._survey()
                await self._roll_out()
                await self._replace_routers()
                await self._actions.wait_for_routers()
                self._actions.retire_unused_redis()
        finally:
            self._set_rolling_out(False)
        await self._inform_routers()
        return [router.facts for router in self._processes.ready("router")]

    async def step_down(self, end_processes: bool) -> None:
        await asyncio.gather(
            self._tasks.stop(), self.reloader.stop(), self.adapters.stop(), *(it.stop() for it in self._pools.values())
        )
        for copies in self._actions.copies.values():
            copies.cancel()
        if end_processes:  # routers first, so that none sees a worker go
            for process in sorted(self._processes.by_id.values(), key=lambda process: process.kind != "router"):
                self._processes.kill(process)
        await self._processes.detach()

    async def scale(self, sizes: dict[Role, int | None], workers: int | None, model_id: str) -> None:
        try:
            await self._pools_of(model_id).scale(sizes, workers)
        finally:
            await self._inform_routers()

    async def scale_with_traffic(self, model_id: str) -> None:
        await self._pools_of(model_id).scale_with_traffic()
        await self._inform_routers()

    async def drain(self, worker_id: str, replace: bool) -> None:
        first = next(iter(self._pools.values()))
        await first.until_surveyed()
        worker = self._processes.by_id.get(worker_id)
        await (self._pools_of(worker.model) if worker and worker.is_worker else first).drain(worker_id, replace)
        await self._inform_routers()

    def _pools_of(self, model_id: str) -> Pools:
        if model_id not in self._pools:
            names = ", ".join(model.settings.names[0] for model in self._models.values())
            raise SetupError(f"that model is no longer in the settings, which have {names}")
        return self._pools[model_id]

    def _set_rolling_out(self, rolling_out: bool) -> None:
        self._rolling_out = rolling_out
        for pools in self._pools.values():
            pools.rolling_out = rolling_out

    async def _survey(self) -> None:
        """Finds the processes and the hosts, starts Redis, and then starts the loops."""
        try:
            await self._processes.adopt()
            self._actions.remember_router_ports()
            await self._actions.refresh_hosts()
            self._make_room()
            await self._actions.ensure_redis()
            await self.adapters.deploy()
        finally:
            for pools in self._pools.values():
                pools.start()
            for loop in (self._router_loop, self._redis_loop):
                self._tasks.start(loop.run())

    def _make_room(self) -> None:
        """Refuses what cannot fit, before anything starts. Workers stop now if another model needs their room."""
        for pools in self._pools.values():
            pools.set_aside_what_does_not_fit()
        differences = {model_id: pools.differences() for model_id, pools in self._pools.items()}
        missing = {model_id: each.missing for model_id, each in differences.items()}
        surplus = [worker for each in differences.values() for worker in each.surplus]
        try:
            self._actions.check_room(missing, gone=surplus)
        except SetupError:
            self._actions.check_room(missing, gone=surplus + self._removed_workers())
            for worker in self._removed_workers():
                self._retire_removed(worker)
        if surplus and self._actions.has_several_models:
            try:
                self._actions.check_room(missing, gone=[])
            except SetupError:
                for pools in self._pools.values():
                    pools.stop_surplus()

    async def _roll_out(self) -> None:
        """Brings all models' pools to this release side by side, and raises if a model fails and none can serve."""
        routers_started, failures = asyncio.Event(), []

        async def roll_out(pools: Pools) -> None:
            failures.append(await pools.roll_out(routers_started))

        async def start_routers() -> None:
            async with self._router_loop.lock:
                await self._reconcile_routers()
            routers_started.set()
            if self._processes.ready(*ROLES) and not self._has_outdated_workers():  # they need wait for none to load
                await self._replace_routers()

        await run_all([*map(roll_out, self._pools.values()), start_routers()])
        if all(failures) and not any(worker.model in self._pools for worker in self._processes.ready(*ROLES)):
            raise SetupError("; ".join(failures))

    def _has_outdated_workers(self) -> bool:
        return any(worker.model in self._pools for worker in self._actions.outdated(*ROLES))

    def _removed_workers(self) -> list[Process]:
        return [worker for worker in self._processes.ready(*ROLES) if worker.model not in self._pools]

    def _retire_removed(self, worker: Process) -> None:
        self._note(f"The {worker} stops, since its model is no longer in the settings")
        self._processes.retire(worker)

    async def _keep_routers(self) -> None:
        """Restarts routers, and after a rollout replaces those that it left, and stops what they alone needed."""
        await self._reconcile_routers()
        if self._rolling_out:
            return
        for worker in self._removed_workers():
            if not any(router.needs(worker.model) for router in self._routers()):
                self._retire_removed(worker)
        if (outdated := self._actions.outdated("router")) and not self._has_outdated_workers():
            await self._actions.refresh_hosts()
            await self._replace_router(outdated[0])

    async def _reconcile_routers(self) -> None:
        routers = sorted(self._processes.ready("router"), key=self._actions.is_current, reverse=True)
        for router in routers[self._settings.routers :]:
            self._processes.retire(router)
        for _ in range(self._settings.routers - len(routers)):
            await self._actions.refresh_hosts()
            await self._actions.start_router(self._inform)
        if self._settings.router_hosts and len({router.host_id for router in routers}) < len(routers):
            await self._actions.refresh_hosts()
            if crowded := self._actions.crowded_router():  # clients expect one on a named host that has come back
                await self._actions.start_router(self._inform)
                self._processes.retire(crowded)

    async def _replace_routers(self) -> None:
        """Replaces the outdated routers, as soon as the new ones would have workers for every model."""
        while self._actions.outdated("router"):
            if self._actions.has_several_models and not all(each.suits_new_routers for each in self._pools.values()):
                await asyncio.sleep(_POLL_SECONDS)
                continue
            async with self._router_loop.lock:  # for one router at a time, so that a dead one is restarted in between
                for router in self._actions.outdated("router")[:1]:
                    await self._replace_router(router)

    async def _replace_router(self, router: Process) -> None:
        await self._actions.start_router(self._inform, replacing=router)
        await self._inform_routers()
        self._note(f"The {router} stops when its answers are complete")
        self._processes.retire(router)

    def _routers(self) -> list[Process]:
        return self._processes.ready("router") + self._processes.draining("router")

    async def _keep_routers_informed(self) -> None:
        while True:
            await self._inform_routers()
            await asyncio.sleep(_INFORM_SECONDS)

    async def _inform_routers(self) -> None:
        report = self._report()
        # Each answers with the demand that it has seen since. One that drains still needs a supervisor for its usage.
        if routers := self._routers():
            replies = [asyncio.ensure_future(self._inform(router, report)) for router in routers]
            for router, reply in zip(routers, replies, strict=True):
                reply.add_done_callback(partial(self._hear, router, router.state == "draining"))
            await asyncio.wait(replies, timeout=_INFORM_SECONDS)
        for pools in self._pools.values():
            pools.sample()

    def _inform(self, router: Process, report: dict[str, Any] | None = None) -> Any:
        myself = ray.get_runtime_context().current_actor
        return router.actor.inform.remote(supervisor=myself, report=report or self._report())

    def _report(self) -> dict[str, Any]:
        """Returns what routers are told. The top level has the first model's part too, as if it were the only one."""
        models = {model_id: self._pools[model_id].report() for model_id in self._models}
        first = models[self._settings.model_id]
        problems = self._problems() if self._actions.has_several_models else first["problems"] + self._problems()
        events = [self._event(*entry) for entry in list(self._journal.entries)[-_EVENTS_SHOWN:]]
        shared = {name: first[name] for name in ("starting", "pools", "roles_move", "scaling")}
        return shared | {"problems": problems, "events": events, "models": models, "adapters": self.adapters.report()}

    def _event(self, at: float, line: str) -> dict[str, str]:
        event = {"time": datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds"), "text": line}
        for model_id, model in self._models.items():
            if self._actions.has_several_models and line.startswith(f"{model.settings.names[0]}: "):
                event["model"] = model_id
        return event

    def _problems(self) -> list[str]:
        """Returns the problems that are no one model's."""
        problems = []
        ready, wanted = len(self._processes.ready("router")), self._settings.routers
        if ready < wanted and self._pools[self._settings.model_id].surveyed.is_set():
            problems.append(f"the cluster has {ready} of {wanted} routers")
        problems += (loop.problem for loop in (self._router_loop, self._redis_loop) if loop.problem)
        return problems + self.reloader.problems + self.adapters.problems

    def _hear(self, router: Process, was_draining: bool, reply: "asyncio.Future[Any]") -> None:
        if reply.cancelled() or reply.exception():
            return
        answers, router.answered_at = reply.result(), time.monotonic()
        if not isinstance(answers, dict):  # an earlier release's router has one model, and gives only its demand
            answers = {"": {"demand": answers, "in_use": True}}
        if was_draining:
            router.still_needs = {model_id for model_id, answer in answers.items() if answer["in_use"]}
        for model_id in answers.keys() & self._pools.keys():
            self._pools[model_id].hear(router.id, answers[model_id]["demand"], answers[model_id]["in_use"])

    def _on_death(self, process: Process) -> None:
        pools = self._pools.get(process.model) if process.is_worker else None
        (pools.note if pools else self._note)(f"The {process} died: {process.exit_reason}")
        if loop := pools.loop if pools else {"router": self._router_loop, "redis": self._redis_loop}.get(process.kind):
            loop.back_off()
