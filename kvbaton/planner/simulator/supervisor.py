"""The simulated supervisor, whose one duty is to move workers between pools."""

from collections.abc import Callable

from kvbaton.planner.simulator.clock import Clock
from kvbaton.planner.simulator.view import Member
from kvbaton_core.balance import Balancer, Demand
from kvbaton_core.registry.interface import Role

_TICK_SECONDS = 0.5


class Supervisor:
    def __init__(self, members: list[Member], clock: Clock) -> None:
        self.demand = Demand()
        self.moves = 0
        self._members = members
        self._clock = clock
        self._balancer = Balancer(clock.now)

    def watch(self, more_will_come: Callable[[], bool]) -> None:
        now, members = self._clock.now, self._members
        self._balancer.note(now, *self.demand.take())
        prefill = sum(member.record.role == "prefill" for member in members)
        wanted = self._balancer.advise(now, prefill, len(members), (1, len(members) - 1))
        role: Role = "prefill" if wanted > prefill else "decode"
        for member in [each for each in members if each.record.role != role][: abs(wanted - prefill)]:
            member.set_role(role)
            self.moves += 1
        if more_will_come():
            self._clock.call_at(now + _TICK_SECONDS, self.watch, more_will_come)
