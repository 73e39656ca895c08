"""The simulated supervisor, whose one duty is to move workers between pools."""

from collections.abc import Callable

from kvbaton.planner.simulator.clock import Clock
from kvbaton.planner.simulator.directory import SimulatedState
from kvbaton_core.balance import Balancer, Demand
from kvbaton_core.registry.interface import Role

_TICK_SECONDS = 0.5


class SimulatedSupervisor:
    def __init__(self, states: list[SimulatedState], clock: Clock) -> None:
        self.demand = Demand()
        self.moves = 0
        self._states = states
        self._clock = clock
        self._balancer = Balancer(clock.now)

    def watch(self, more_will_come: Callable[[], bool]) -> None:
        now, states = self._clock.now, self._states
        self._balancer.note(now, *self.demand.take())
        prefill = sum(state.record.role == "prefill" for state in states)
        wanted = self._balancer.advise(now, prefill, len(states), (1, len(states) - 1))
        role: Role = "prefill" if wanted > prefill else "decode"
        for state in [each for each in states if each.record.role != role][: abs(wanted - prefill)]:
            state.set_role(role)
            self.moves += 1
        if more_will_come():
            self._clock.call_at(now + _TICK_SECONDS, self.watch, more_will_come)
