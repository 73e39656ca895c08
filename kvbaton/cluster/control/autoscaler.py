"""Runs the scaling policy on the routers' demand and the workers' start times, and sets the pools to what fits."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from kvbaton.cluster import Progress
from kvbaton.cluster.control.actions import ROLES, Actions
from kvbaton.cluster.control.desired_state import DesiredPools
from kvbaton.cluster.control.host_requests import HostRequests
from kvbaton.cluster.control.processes import Processes
from kvbaton.cluster.release import Release
from kvbaton_core.balance import Demand
from kvbaton_core.registry.interface import Role
from kvbaton_core.scaling import USUAL_START_SECONDS, Decision, Scaler, ScalingRules

_STALE_SECONDS = 15  # a router that has not answered for this long has gathered demand over an unknown time
_STARTS_KEPT = 5  # the longest counts, since only some of them need a new host
_LONGEST_START_SECONDS = 1800  # beyond this, the wait says more of a shortage of hosts than of the next start

Refusal = tuple[Role, str]
"""A worker that does not fit, and why."""


class Autoscaler:
    def __init__(self, release: Release, processes: Processes, actions: Actions, note: Progress) -> None:
        settings = self._settings = release.settings
        least, most = settings.worker_bounds or (0, 0)
        self.rules = ScalingRules(
            min_workers=least,
            max_workers=most,
            ttft=settings.ttft,
            placement=settings.placement,
            min_prefill=settings.min_prefill,
            min_decode=settings.min_decode,
            roles_move=not settings.pool_difference(),
        )
        self.hosts = HostRequests(release)
        self.adding = Counter[Role]()
        """The workers that load because the pools have grown, and so are not missing."""
        self._no_room = ""
        self._note = note
        self._scaler = Scaler(self.rules)
        self._processes = processes
        self._actions = actions
        self._demand, self._waiting = Demand(), dict[str, int]()
        self._answered_at: dict[str, float] = {}
        self._pinned_at = -math.inf
        self._asked_at: deque[float] = deque()  # for each worker that is wanted and not ready
        self._was_ready = 0
        self._hosts_used: set[str] = set()

    def hear(self, router_id: str, reply: tuple[float, ...] | None) -> None:
        """Takes a router's demand, followed by its queue's length. None means that an experiment has pinned it."""
        now = time.monotonic()
        if reply is None:
            self._pinned_at = now
        elif now - self._answered_at.get(router_id, -math.inf) < _STALE_SECONDS:
            *figures, waiting = reply if reply[3:] else (*reply, 0)  # an earlier release's router gives three figures
            self._demand.add(*figures)
            self._waiting[router_id] = int(waiting)
        self._answered_at[router_id] = now

    def sample(self) -> None:
        """Passes on what the routers have said since the last call. Their silence is not a lack of traffic."""
        now, demand, waiting, self._waiting = time.monotonic(), self._demand.take_all(), self._waiting, {}
        self._answered_at = {id_: at for id_, at in self._answered_at.items() if now - at < _STALE_SECONDS}
        if waiting and not self._is_pinned:
            self._scaler.note(now, demand, sum(waiting.values()))

    def is_due(self, desired: DesiredPools) -> bool:
        """Returns whether `resize` has anything to do."""
        return bool(desired.without_room or self._advise(desired))

    def resize(self, desired: DesiredPools, refusals_for: Callable[[dict[Role, int]], list[Refusal]]) -> list[Role]:
        """Sets the pools to as much of what the policy wants as fits, and returns the workers that do not fit."""
        if decision := self._advise(desired):
            self._note(decision.reason)
        pools, without_room = Counter(decision.pools if decision else desired.wanted), Counter[Role]()
        refusals = refusals_for(dict(pools))
        for refused, reason in refusals:
            self._no_room = reason
            # A cluster below its least size, or a pool that has lost its last worker, is short and must say so.
            roles = [role for role in self._alike(refused) if pools[role] > min(1, desired.pools[role])]
            if roles and pools.total() > self.rules.min_workers:
                grown_most = max(roles, key=lambda role: pools[role] - desired.pools[role])
                pools[grown_most] -= 1
                without_room[grown_most] += 1
        if (count := without_room.total()) > sum(desired.without_room.values()):
            then = ", so Ray is asked for hosts" if self._settings.ray_address else ""
            self._note(f"There is no room for {count} of the workers{then}: {self._no_room}")
        if (dict(pools), dict(without_room)) != (desired.pools, desired.without_room):
            self.adding += pools - Counter(desired.pools)
            desired.pools, desired.without_room = dict(pools), dict(without_room)
            self._actions.save()
        return [role for role, _ in refusals]

    def emptied_hosts(self, is_placed: bool) -> set[str]:
        """Returns the hosts that have lost their last worker, once every worker `is_placed` and so none will return."""
        occupied = self._actions.occupied_hosts()
        emptied = self._hosts_used - occupied if is_placed else set()
        self._hosts_used = (self._hosts_used | occupied) - emptied
        return emptied

    def watch_workers(self, desired: DesiredPools) -> None:
        """Records how long each worker took from being wanted to being ready, even while scaling is off."""
        self._advise(desired)  # from which the policy learns how many workers served the demand
        now, ready, asked_at = time.monotonic(), self._ready(), self._asked_at
        self.adding &= Counter(desired.pools) - ready
        asked_at.extendleft([now] * (self._was_ready - ready.total()))  # replacements have room, so they come first
        started = [now - asked_at.popleft() for _ in range(min(ready.total() - self._was_ready, len(asked_at)))]
        pending, self._was_ready = max(0, sum(desired.wanted.values()) - ready.total()), ready.total()
        self._asked_at = deque([*asked_at, *[now] * pending][:pending])
        if seconds := [round(min(each, _LONGEST_START_SECONDS), 1) for each in started]:
            desired.start_seconds = (desired.start_seconds + seconds)[-_STARTS_KEPT:]
            self._actions.save()

    def problem(self) -> str | None:
        if (seconds := self.hosts.waited_seconds) is None or seconds < self._settings.join_seconds:
            return None
        return (
            f"Ray's autoscaler has given no host with room within {self._settings.join_seconds:g} s (join_seconds), "
            f"and is still asked for one; `ray status` may say why"
        ) + (f". So far: {self._no_room}" if self._no_room else "")

    def report(self, desired: DesiredPools) -> dict[str, Any] | None:
        """Returns the status's `scaling`, which is None for a cluster with no `max_workers`."""
        if not self._settings.max_workers:
            return None
        waited = self.hosts.waited_seconds
        return {
            "on": desired.scales,
            "min_workers": self.rules.min_workers,
            "max_workers": self.rules.max_workers,
            "start_seconds": max(desired.start_seconds, default=None),
            "loading": dict(self.adding),
            "without_room": desired.without_room,
            "no_room": self._no_room if desired.without_room else "",
            "host_wait_seconds": None if waited is None else round(waited),
        }

    def _alike(self, role: Role) -> tuple[Role, ...]:
        """Returns the pools whose workers could stand in for one of this pool, which comes first."""
        return (role, *ROLES) if self.rules.roles_move else (role,)

    def _advise(self, desired: DesiredPools) -> Decision | None:
        if self._is_pinned:
            return None
        self._scaler.start_seconds = max(desired.start_seconds, default=USUAL_START_SECONDS)
        return self._scaler.advise(time.monotonic(), desired.wanted, self._ready())

    @property
    def _is_pinned(self) -> bool:
        return time.monotonic() - self._pinned_at < _STALE_SECONDS

    def _ready(self) -> Counter[Role]:
        return Counter(worker.kind for worker in self._processes.ready(*ROLES))
