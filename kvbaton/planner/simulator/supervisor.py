"""The simulated supervisor, which moves, adds and drains workers by the real one's rules."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from kvbaton.planner.simulator.clock import Clock
from kvbaton.planner.simulator.directory import SimulatedState
from kvbaton_core.balance import Balancer, Demand
from kvbaton_core.registry.interface import Role
from kvbaton_core.scaling import Scaler, ScalingRules

_TICK_SECONDS = 0.5
_ROLES: tuple[Role, Role] = ("prefill", "decode")


class Scaling(NamedTuple):
    rules: ScalingRules
    start_seconds: float
    """From asking for a worker until it serves."""


class Census(NamedTuple):
    """The workers from one moment until the next census."""

    at: float
    prefill: int
    decode: int
    """These two count the workers that load or drain, which hold their devices."""
    serving: int
    busy: float
    """The workers' worth of demand, as the policy measures it."""


class Cluster(Protocol):
    @property
    def waiting(self) -> int:
        """The requests in the router's queue."""

    def start_worker(self, role: Role) -> SimulatedState: ...

    def stop_worker(self, state: SimulatedState) -> None: ...


class SimulatedSupervisor:
    def __init__(
        self, cluster: Cluster, states: list[SimulatedState], clock: Clock, moves_roles: bool, scaling: Scaling | None
    ) -> None:
        self.serving = list(states)
        """The workers that take new requests, oldest first."""
        self.demand = Demand()
        self.moves = 0
        self.censuses: list[Census] = []
        self.decisions: list[tuple[float, str]] = []
        self._cluster = cluster
        self._clock = clock
        self._balancer = Balancer(clock.now) if moves_roles else None
        self._scaler = Scaler(*scaling) if scaling else None
        self._loading: list[tuple[float, Role]] = []  # with the time at which each is ready
        self._draining: list[SimulatedState] = []

    def watch(self, more_will_come: Callable[[], bool]) -> None:
        now, demand = self._clock.now, self.demand.take_all()
        if self._balancer:
            self._balancer.note(now, demand.prefill, demand.decode, demand.requests)
            self._rebalance(self._balancer)
        if self._scaler:
            self._scaler.note(now, demand, self._cluster.waiting)
            self._scale(self._scaler)
        if more_will_come():
            self._clock.call_at(now + _TICK_SECONDS, self.watch, more_will_come)

    def _rebalance(self, balancer: Balancer) -> None:
        states = self.serving
        prefill = sum(state.record.role == "prefill" for state in states)
        wanted = balancer.advise(self._clock.now, prefill, len(states), (1, len(states) - 1))
        role: Role = "prefill" if wanted > prefill else "decode"
        for state in [each for each in states if each.record.role != role][: abs(wanted - prefill)]:
            state.set_role(role)
            self.moves += 1

    def _scale(self, scaler: Scaler) -> None:
        now = self._clock.now
        while self._loading and self._loading[0][0] <= now:
            self.serving.append(self._cluster.start_worker(self._loading.pop(0)[1]))
        for state in [each for each in self._draining if not (each.prompts or each.decode_load or each.worker.busy)]:
            self._draining.remove(state)
            self._cluster.stop_worker(state)
        ready = Counter(state.record.role for state in self.serving)
        pools = ready + Counter(role for _, role in self._loading)
        if decision := scaler.advise(now, pools, ready):
            self.decisions.append((now, decision.reason))
            for role in _ROLES:
                self._loading += [(now + scaler.start_seconds, role)] * (decision.pools[role] - pools[role])
                for _ in range(pools[role] - decision.pools[role]):
                    self._remove_newest(role)
        self._take_census(scaler.need.busy if scaler.need else 0.0)

    def _remove_newest(self, role: Role) -> None:
        if loading := [each for each in self._loading if each[1] == role]:
            self._loading.remove(loading[-1])
        else:
            self._draining.append([state for state in self.serving if state.record.role == role][-1])
            self.serving.remove(self._draining[-1])

    def _take_census(self, busy: float) -> None:
        held = [state.record.role for state in self.serving + self._draining] + [role for _, role in self._loading]
        census = Census(self._clock.now, held.count("prefill"), held.count("decode"), len(self.serving), busy)
        if not self.censuses or census[1:] != self.censuses[-1][1:]:
            self.censuses.append(census)
