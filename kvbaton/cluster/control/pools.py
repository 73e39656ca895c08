"""Keeps one model's pools at their desired sizes and on this release, and carries out scaling, `scale` and `drain`.

No change waits for another's model to load. Each is planned in one go, with no `await` in it, and leaves its mark on
the processes: a worker that loads counts as in its pool, and one that is being replaced does not. So the next change
plans around it.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple

from kvbaton.cluster import Progress
from kvbaton.cluster.control.actions import ROLES, Actions, run_all
from kvbaton.cluster.control.autoscaler import Autoscaler, Refusal
from kvbaton.cluster.control.desired_state import DesiredPools
from kvbaton.cluster.control.hosts import live_nodes, remove_host_tiers
from kvbaton.cluster.control.idling import Idling
from kvbaton.cluster.control.processes import Process, Processes
from kvbaton.cluster.control.restart_loop import NoCapacityError, RestartLoop
from kvbaton.cluster.control.worker_actions import WorkerActions
from kvbaton.cluster.release import Release, naming, naming_errors
from kvbaton.cluster.sizing.vllm import check_vllm_settings
from kvbaton_core.balance import Balancer, Demand
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import MOST_WORKERS
from kvbaton_core.tasks import Tasks

_LOADS_SHOWN = 4
_POLL_SECONDS = 0.25


class Differences(NamedTuple):
    moves: list[tuple[Process, Role]]
    surplus: list[Process]
    missing: list[Role]


class Pools:
    def __init__(
        self,
        release: Release,
        processes: Processes,
        actions: Actions,
        replace_routers: Callable[[], Awaitable[None]],
        note: Progress,
    ) -> None:
        self._release = release
        self._settings = release.settings
        self.note = note = naming(release.settings, note, actions.has_several_models)
        self._processes = processes = processes.of(release.settings.model_id, note)
        self.balancer = Balancer(time.monotonic())
        self.autoscaler = Autoscaler(release, processes, actions, note)
        self.loop = RestartLoop(self._reconcile, note)
        self.surveyed = asyncio.Event()
        """Set once the running processes and the hosts are known."""
        self.rolling_out = False
        """While it is set, outdated workers and the ratio are left to the rollout. The dead are still replaced."""
        self.is_starting = False
        """Whether a rollout is loading the model's first workers."""
        self._actions = actions
        self._workers = WorkerActions(release, processes, actions, note)
        self._replace_routers = replace_routers
        self._tasks = Tasks()
        self._failure = ""
        self._idling = Idling(release, processes, actions, note)
        self._demand = Demand()

    @property
    def desired(self) -> DesiredPools:
        return self._actions.desired.models[self._settings.model_id]

    @property
    def _lost(self) -> list[Process]:
        return self._processes.lost[self._settings.model_id]

    @property
    def problems(self) -> list[str]:
        shortages = map(self._shortage, ROLES) if self.surveyed.is_set() else ()
        failure = self._failure and f"the last change of workers failed: {self._failure}"
        problems = [*shortages, self.loop.problem, failure, self.autoscaler.problem(), *self._router_errors]
        return list(filter(None, problems))

    @property
    def _router_errors(self) -> list[str]:
        reasons = {router: router.refusals.get(self._settings.model_id) for router in self._processes.ready("router")}
        return [f"the {router} cannot serve it: {reason}" for router, reason in reasons.items() if reason]

    @property
    def suits_new_routers(self) -> bool:
        """Whether this release's routers would have a worker for the model, or there is none to wait for."""
        ready, version = self._processes.ready(*ROLES), self._release.model_version
        return not self.is_starting and (not ready or any(worker.facts.get("model") == version for worker in ready))

    def report(self) -> dict[str, Any]:
        """Returns the model's part of what the supervisor tells the routers."""
        may_get_room = self._settings.ray_address  # from Ray's autoscaler
        error = self._failure or ("" if may_get_room else self.loop.problem)
        return {
            "name": self._settings.names[0],
            "starting": self.is_starting,
            "idle": self.desired.idle,
            "load_error": "" if self._processes.ready(*ROLES) or self._processes.loading(*ROLES) else error,
            "router_error": next(iter(self._router_errors), ""),
            "pools": self.desired.running,
            "roles_move": self.desired.roles_move,
            "scaling": self.autoscaler.report(self.desired),
            "problems": self.problems,
        }

    def hear(self, router_id: str, demand: tuple[float, ...] | None, in_use: bool) -> None:
        """Takes a router's answer: the demand since its last one, and whether it has had a request for the model."""
        if demand:
            self._demand.add(*demand[:3])
        if self._settings.max_workers:
            self.autoscaler.hear(router_id, demand)
        if in_use:
            self._idling.note_use(self.desired)

    def sample(self) -> None:
        """Passes on what the routers have said since the last call."""
        self.balancer.note(time.monotonic(), *self._demand.take())
        self.autoscaler.sample()

    def start(self) -> None:
        self.surveyed.set()
        self._tasks.start(self.loop.run())

    async def stop(self) -> None:
        self.surveyed.clear()
        await self._tasks.stop()
        self.autoscaler.hosts.withdraw()

    async def scale(self, sizes: dict[Role, int | None], workers: int | None = None) -> None:
        """Resizes the pools, and turns scaling off. Given `workers` and no sizes, the ratio follows the traffic."""
        await self._get_ready_to_plan()
        desired = self.desired
        pools, before = self._scaled(sizes, workers), replace(desired)
        desired.pools, desired.roles_move = pools, workers is not None and not self._settings.pool_difference()
        desired.scales, desired.without_room, desired.idle = False, {}, False
        try:
            resizing = self.resize()
            self._actions.save()
            await resizing
            await self._actions.wait_for_routers(self._settings.model_id)
        except SetupError:
            if desired.pools is pools:  # or a later command has set them
                desired.pools, desired.roles_move = before.pools, before.roles_move
                desired.scales, desired.without_room, desired.idle = before.scales, before.without_room, before.idle
                self._actions.save()
            raise
        now = f"{desired.pools['prefill']} prefill and {desired.pools['decode']} decode"
        was_overruled = any(size not in (None, desired.pools[role]) for role, size in sizes.items())
        if was_overruled or workers not in (None, sum(desired.pools.values())):
            raise SetupError(f"a later command has changed the pools to {now}")
        then = ", and follow the traffic" if desired.roles_move else ", and stay so" if before.roles_move else ""
        loading = len(self._processes.loading(*ROLES))
        self.note(f"The pools are {now}{then}" + (f"; {loading} of the workers still to load" if loading else ""))
        if before.scales and not desired.scales:
            self.note("Scaling is off until `kvbaton scale --auto`")

    async def scale_with_traffic(self) -> None:
        await self._get_ready_to_plan()
        if not (bounds := self._settings.worker_bounds):
            raise SetupError("the cluster has no max_workers to scale up to; set it, and serve again")
        self.desired.scales, self.desired.roles_move = True, self.autoscaler.rules.roles_move
        self._actions.save()
        self.note(f"Scaling is on, between {bounds[0]} and {bounds[1]} workers")

    async def drain(self, worker_id: str, replace: bool) -> None:
        await self._get_ready_to_plan()
        if any(worker.id == worker_id for worker in self._processes.loading(*ROLES)):
            raise SetupError(f"{worker_id} is still loading, and has no requests to drain")
        workers = {worker.id: worker for worker in self._processes.ready(*ROLES)}
        if not (worker := workers.pop(worker_id, None)):
            known = ", ".join(each.id for each in self._actions.ready_workers())
            raise SetupError(f"there is no worker {worker_id[:100]!r}; the workers are {known}")
        if not replace:
            pools = self.desired.pools | {worker.kind: max(0, self.desired.pools[worker.kind] - 1)}
            if not workers or not any(pools.values()):
                whole = self._settings.names[0] if self._actions.has_several_models else "the cluster"
                raise SetupError(f"{worker_id} is the last worker, and {whole} cannot serve without one")
            if self.desired.scales and sum(pools.values()) < (least := self.autoscaler.rules.min_workers):
                raise SetupError(f"{worker_id} would be replaced, since min_workers is {least}")
            self.desired.pools = pools
            self._actions.save()
        if replace and workers and not worker.leaving:  # the others take its requests, and the restart loop replaces it
            self._lost.append(worker)
        await self._workers.swap([worker], [] if workers or worker.leaving else [worker.kind])

    def set_aside_what_does_not_fit(self) -> None:
        """Has workers beyond `min_workers` wait for room, so that a size which scaling chose blocks no rollout."""
        desired = self.desired
        for role, _ in self._what_fits(self.differences())[1] if desired.scales else ():
            if sum(desired.pools.values()) > self.autoscaler.rules.min_workers and desired.pools[role] > 1:
                desired.pools = desired.pools | {role: desired.pools[role] - 1}
                desired.without_room = desired.without_room | {role: desired.without_room.get(role, 0) + 1}
                self._actions.save()

    def stop_surplus(self) -> None:
        """Starts draining the workers beyond the pools' sizes, ahead of the rollout, unless no other would serve."""
        if set(surplus := self.differences().surplus) < set(self._processes.ready(*ROLES)):
            for worker in surplus:
                self.note(f"The {worker} stops, since its pool shrinks and its room is needed")
                self._processes.retire(worker)

    def resize(self) -> Coroutine[Any, Any, None]:
        """Plans the pools' change to their desired sizes at once, and returns the rest of the work.

        It raises if the new workers would not fit.
        """
        differences = self.differences()
        gone = differences.surplus + self._actions.draining_workers()
        self._actions.assignments(self._release, differences.missing, gone=gone)
        return self._change(differences)

    async def roll_out(self, routers_started: asyncio.Event) -> str:
        """Brings the pools to this release, and returns what has failed, if the rollout can go on in spite of it.

        It can beside other models, unless this one has earlier workers to go back to. Its loop then tries again.
        """
        must_succeed = self._outdated() or not self._actions.has_several_models
        self.is_starting = not (self._processes.ready(*ROLES) or self.desired.idle)
        try:
            with naming_errors(self._settings, self._actions.has_several_models and bool(must_succeed)):
                await self.resize()
                self.is_starting = False
                await routers_started.wait()
                await self._replace_outdated()
        except SetupError as error:
            if must_succeed:
                raise
            self._on_failure(error)
            return f"{self._settings.names[0]}: {error}"
        finally:
            self.is_starting = self.rolling_out = False
        return ""

    def _outdated(self) -> list[Process]:
        return [worker for worker in self._processes.ready(*ROLES) if not self._actions.is_current(worker)]

    async def _replace_outdated(self) -> None:
        """Replaces outdated workers one by one, and the routers half-way, so each router has workers of its model."""
        outdated = self._outdated()
        for number, worker in enumerate(outdated):
            while self._had_better_wait(worker):  # noqa: ASYNC110 - any of many changes may end the wait
                await asyncio.sleep(_POLL_SECONDS)
            if worker in self._processes.ready(*ROLES) and not worker.leaving:
                midway = self._replace_routers if number >= (len(outdated) - 1) // 2 else None
                await self._workers.swap([worker], [worker.kind], midway)

    def _had_better_wait(self, worker: Process) -> bool:
        """Returns whether another model's replacement has the room that would spare this worker stopping first.

        The other may be waiting half-way for this model to suit the new routers, and then this one goes ahead.
        """
        if not (self._actions.others_are_swapping(self._settings.model_id) and self.suits_new_routers):
            return False
        try:
            self._actions.assignments(self._release, [worker.kind], leaving=[worker])
        except SetupError:
            return True
        return False

    def _scaled(self, sizes: dict[Role, int | None], workers: int | None) -> dict[Role, int]:
        """Returns the pools that `scale` asks for, or raises if no cluster could have them."""
        before = self.desired.pools
        if workers is not None and self._settings.task == "embed":
            sizes = {"prefill": workers}
        elif workers is not None:
            if difference := self._settings.pool_difference():
                raise SetupError(f"workers cannot change pools, since {difference}")
            in_proportion = round(workers * before["prefill"] / sum(before.values()))
            sizes = dict(self._settings.divide_workers(workers, in_proportion))
        pools = before | {role: size for role, size in sizes.items() if size is not None}
        if not 0 < max(pools.values()) <= MOST_WORKERS or (workers or 0) > MOST_WORKERS:
            raise SetupError(f"a cluster needs at least one worker, and a pool holds at most {MOST_WORKERS}")
        if self._settings.task == "embed" and pools["decode"]:
            raise SetupError(f"decode cannot be {pools['decode']}, since {self._settings.pool_difference()}")
        if self._settings.engine == "vllm":
            check_vllm_settings(self._settings.model_copy(update=dict(pools.items())))
        return pools

    async def until_surveyed(self) -> None:
        if not self.surveyed.is_set():
            self.note("Waiting for the supervisor to find the cluster's processes and hosts")
            await self.surveyed.wait()  # each step of which has a deadline

    async def _get_ready_to_plan(self) -> None:
        await self.until_surveyed()
        await self._actions.refresh_hosts()

    def differences(self, pools: dict[Role, int] | None = None) -> Differences:
        """Returns how the workers differ from these pools, or else from the desired ones."""
        pools, staying, spare = pools or self.desired.running, self._in_order_of_keeping(), list[Process]()
        if self.desired.scales and self.desired.roles_move:  # whichever empty a host go, and others change pools
            staying, spare = staying[: sum(pools.values())], staying[sum(pools.values()) :]
        surplus: list[Process] = []
        missing: list[Role] = []
        for role, size in pools.items():
            workers = [worker for worker in staying if worker.kind == role]
            surplus += workers[size:]
            missing += [role] * (size - len(workers))
        moves = []
        for role in list(missing):
            if movable := next((worker for worker in surplus if self._actions.is_current(worker, role)), None):
                moves.append((movable, role))
                surplus.remove(movable)
                missing.remove(role)
        return Differences(moves, surplus + spare, missing)

    def _in_order_of_keeping(self) -> list[Process]:
        """Returns the pools' workers. Under scaling, those on the hosts that are soonest emptied come last."""
        workers = [each for each in self._processes.ready(*ROLES) + self._processes.loading(*ROLES) if not each.leaving]
        if self.desired.scales:
            kept = {host.id for host in self._actions.hosts if host.is_head}
            kept |= {router.host_id for router in self._processes.ready("router")}
            count = Counter(worker.host_id for worker in workers)
            workers.sort(key=lambda worker: (worker.host_id not in kept, -count[worker.host_id], worker.host_id))
        return sorted(workers, key=lambda worker: (worker.is_loading, not self._actions.is_current(worker)))

    def _change(
        self, differences: Differences, on_failure: Callable[[Exception], None] | None = None
    ) -> Coroutine[Any, Any, None]:
        moves, surplus, missing = differences
        if self.desired.idle:
            return self._workers.stop(surplus)
        # If every worker goes, the old routers may have no use for the new ones.
        midway = self._replace_routers if surplus and set(surplus) >= set(self._processes.ready(*ROLES)) else None
        swapping = self._workers.swap(surplus, missing, midway, on_failure)
        return run_all([*(self._workers.move(worker, role) for worker, role in moves), swapping])

    async def _reconcile(self) -> None:
        if self._settings.max_workers and not self.desired.idle:
            self.autoscaler.watch_workers(self.desired)
        is_changing = any(worker.state != "ready" or worker.leaving for worker in self._processes.workers())
        is_at_rest, differences = not (is_changing or self.rolling_out), self.differences()
        is_settled = is_at_rest and not any(differences)
        if not differences.missing:
            self._lost.clear()
        if self._settings.loads_on_demand:  # one that has found no room need not wait for it, once nobody asks
            self._idling.check(self.desired, is_settled or (is_at_rest and bool(self.loop.problem)))
        if is_settled and self._outdated() and not self.desired.idle:  # after a rollout that failed
            await self._actions.refresh_hosts()
            self._in_background(self._finish_rollout())
        elif is_settled:
            self._failure = ""
            if self.desired.roles_move and self._settings.placement != "colocated" and not self.desired.idle:
                self._rebalance()
        if self._settings.max_workers:
            is_placed = not (self.rolling_out or self.differences().missing)
            if emptied := self.autoscaler.emptied_hosts(is_placed):
                self._tasks.start(self._free_hosts(emptied))
        if any(self.differences()) or (self._is_scaling and self.autoscaler.is_due(self.desired)):
            await self._actions.refresh_hosts()
            self._ask_for_hosts(self._scale_or_find_lack())
            self._repair()
        else:
            self._ask_for_hosts([])

    def _scale_or_find_lack(self) -> list[Role]:
        """Lets scaling set the pools, and returns the workers for which Ray should add hosts."""
        if self._is_scaling:
            return self.autoscaler.resize(self.desired, self._refusals)
        lack = self._what_fits(self.differences())[1] if self._settings.loads_on_demand else []
        return [role for role, _ in lack]  # Ray may have released an idle model's hosts

    @property
    def _is_scaling(self) -> bool:
        return self.desired.scales and not (self.rolling_out or self.desired.idle)

    def _refusals(self, pools: dict[Role, int]) -> list[Refusal]:
        return self._what_fits(self.differences(pools), own_cores=bool(self._settings.ray_address))[1]

    def _ask_for_hosts(self, roles: list[Role]) -> None:
        self.autoscaler.hosts.ask(roles, self._actions.hosts, self._actions.occupied_hosts())

    async def _free_hosts(self, ids: set[str]) -> None:
        """Removes these hosts' KV tiers, since a listed host keeps its memory when Ray releases it."""
        if nodes := [node for node in live_nodes() if node["NodeID"] in ids]:
            if self._settings.kv_host_cache:
                await remove_host_tiers(self._settings.cluster, nodes, self.note)
            self.note(f"No worker is left on {', '.join(node['NodeManagerAddress'] for node in nodes)}")

    async def _finish_rollout(self) -> None:
        self.rolling_out = True
        try:
            await self._replace_outdated()
        finally:
            self.rolling_out = False

    def _repair(self) -> None:
        """Starts as much of the change to the desired sizes as fits, and raises if that is not all of it."""
        fitting, refusals = self._what_fits(self.differences())
        if any(fitting):
            self._in_background(self._change(fitting, self._on_failure))
        if refusals:
            role, reason = refusals[-1]
            raise NoCapacityError(f"the {role} pool is short of a worker: {reason}")

    def _what_fits(self, differences: Differences, own_cores: bool = False) -> tuple[Differences, list[Refusal]]:
        """Returns the change without the new workers that do not fit, and the reason for each of those."""
        gone = differences.surplus + self._actions.draining_workers()
        placeable: list[Role] = []
        refusals = []
        for role in differences.missing:  # one pool's lack of a host must not hold up the other
            try:
                self._actions.assignments(self._release, [*placeable, role], gone=gone, own_cores=own_cores)
                placeable.append(role)
            except SetupError as error:
                refusals.append((role, str(error)))
        return differences._replace(missing=placeable), refusals

    def _in_background(self, change: Awaitable[None]) -> None:
        async def run() -> None:
            try:
                await change
            except Exception as error:
                self._on_failure(error)
                if not isinstance(error, SetupError):
                    raise

        self._tasks.start(run())

    def _on_failure(self, error: Exception) -> None:
        self.loop.back_off()
        if str(error) != self._failure:
            self.note(f"Will try again: {error}")
        self._failure = str(error)

    def _rebalance(self) -> None:
        """Sets the desired ratio from the traffic. The caller then moves workers, which keep their requests."""
        prefill, workers = self.desired.pools["prefill"], sum(self.desired.pools.values())
        wanted = self.balancer.advise(time.monotonic(), prefill, workers, self._settings.prefill_bounds(workers))
        if wanted != prefill:
            self.desired.pools = {"prefill": wanted, "decode": workers - wanted}
            self._actions.save()
            prefilling, decoding = self.balancer.busy.prefill, max(0, self.balancer.busy.decode)
            self.note(
                f"The traffic keeps {prefilling:.1f} workers busy with prefill and {decoding:.1f} with decode, "
                f"so the pools become {wanted} prefill and {workers - wanted} decode"
            )

    def _shortage(self, role: Role) -> str | None:
        """Returns what the pool lacks and what is being done about it, or None if it is whole."""
        ready, wanted = len(self._processes.ready(role)), self.desired.running.get(role, 0)
        is_expected = self._idling.is_waking and not (self._failure or self.loop.problem)
        if is_expected or ready + self.autoscaler.adding[role] >= wanted:
            return None
        loading = self._processes.loading(role)
        remedies = [worker.describe_load() for worker in loading[:_LOADS_SHOWN]]
        if loading[_LOADS_SHOWN:]:
            remedies.append(f"{len(loading) - _LOADS_SHOWN} more are on their way")
        if ready + len(loading) < wanted and (seconds := self.loop.seconds_until_due) >= 1:
            remedies.append(f"the next try is in {seconds:.0f} s")
        shortage = f"the {role} pool has {ready} of {wanted} worker{'s' * (wanted > 1)}"
        return f"{shortage}: {', '.join(remedies)}" if remedies else shortage
