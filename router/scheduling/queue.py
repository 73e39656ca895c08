"""The queue in front of the workers. A request is let in or refused here, before any of its prompt is computed.

Within a tenant, requests go in order of arrival whatever their size. Among tenants, the next is the one that will then
have been served the fewest tokens, and a tenant earns no credit by staying away. A request that lacks pages keeps one
worker from filling up again, and other tenants may pass it on their way to the rest.
"""

import asyncio
import contextlib
import heapq
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from router.errors import overloaded
from router.scheduling.placement import Room

_POLL_SECONDS = 0.1  # for room that appears without a release, such as a new worker
_TURNS_REMEMBERED = 64
_TURNS_TO_PREDICT = 8
_PACE_KEEPS_SECONDS = 60
_HEADS_TRIED = 4

Look = Callable[[Collection[str]], Room]
"""Takes the workers that are being kept for requests further ahead."""


@dataclass(eq=False, slots=True)
class _Ticket:
    tokens: int
    look: Look
    issued_at: float = field(default_factory=time.monotonic)
    kept_a_worker: bool = False
    stirred: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Line:
    tickets: deque[_Ticket] = field(default_factory=deque)
    tokens: int = 0


class _Pace:
    """How fast the queue moves, over its latest turns. Time in which nobody waited does not count."""

    def __init__(self) -> None:
        self._turns: deque[tuple[int, float]] = deque(maxlen=_TURNS_REMEMBERED)
        self._last_turn_at = 0.0

    def note_turn(self, ticket: _Ticket) -> None:
        now = time.monotonic()
        if ticket.issued_at - self._last_turn_at > _PACE_KEEPS_SECONDS:
            self._turns.clear()
        self._turns.append((ticket.tokens, now - max(self._last_turn_at, ticket.issued_at)))
        self._last_turn_at = now

    def seconds_for(self, tokens: int) -> float:
        if len(self._turns) < _TURNS_TO_PREDICT or time.monotonic() - self._last_turn_at > _PACE_KEEPS_SECONDS:
            return 0
        return tokens * sum(seconds for _, seconds in self._turns) / sum(served for served, _ in self._turns)


class Admission:
    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}  # only tenants that are waiting
        self._served: dict[str, int] = defaultdict(int)
        self._served_at_last_turn = 0
        self._pace = _Pace()

    @property
    def waiting(self) -> int:
        return sum(len(line.tickets) for line in self._lines.values())

    async def wait_for_turn(self, tenant: str, tokens: int, patience: float, look: Look) -> Room:
        """The caller must book its load before it next awaits, or the room would be given out twice."""
        self._served[tenant] = max(self._served[tenant], self._served_at_last_turn)
        if self._lines or not (room := look(())).workers:
            if (seconds := self._expected_wait(tenant)) > patience:
                message = f"the cluster is busy: the queue is about {seconds:.1f} s long"
                raise overloaded(f"{message}, and this request may wait {patience:.3g} s", seconds - patience)
            try:
                room = await self._stand_in_line(tenant, _Ticket(tokens, look), patience)
            except TimeoutError:
                message = f"the cluster is busy: no worker had room in the {patience:.3g} s that this request may wait"
                raise overloaded(message, self._expected_wait(tenant) - patience) from None
        self._served_at_last_turn = max(self._served_at_last_turn, self._served[tenant])
        self._served[tenant] += tokens
        return room

    def wake(self) -> None:
        """Has the request at the front look for room again, for itself and for those behind it."""
        for ticket in self._heads()[:1]:
            ticket.stirred.set()

    async def _stand_in_line(self, tenant: str, ticket: _Ticket, patience: float) -> Room:
        line, room = self._lines.setdefault(tenant, _Line()), None
        line.tickets.append(ticket)
        line.tokens += ticket.tokens
        try:
            async with asyncio.timeout(patience):
                while not (room := self._look_for(ticket)):
                    ticket.stirred.clear()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_POLL_SECONDS if ticket in self._heads() else None):
                            await ticket.stirred.wait()
            self._pace.note_turn(ticket)
            return room
        finally:
            if ticket.kept_a_worker and not room:  # or a request that never fits could keep one for good, for free
                self._served[tenant] += ticket.tokens
            line.tickets.remove(ticket)
            line.tokens -= ticket.tokens
            if not line.tickets:
                del self._lines[tenant]
            asyncio.get_running_loop().call_soon(self.wake)  # by then this turn has been charged and booked

    def _look_for(self, ticket: _Ticket) -> Room | None:
        """If it is another's turn, that one is woken."""
        heads, kept = self._heads(), set[str]()
        for head in heads if ticket in heads else ():
            if (room := head.look(kept)).workers:
                if head is ticket:
                    return room
                head.stirred.set()
                break
            if room.awaited:
                kept.add(room.awaited)
                head.kept_a_worker = True
        return None

    def _heads(self) -> list[_Ticket]:
        def served_after(tenant: str) -> int:
            return self._served[tenant] + self._lines[tenant].tickets[0].tokens

        return [self._lines[tenant].tickets[0] for tenant in heapq.nsmallest(_HEADS_TRIED, self._lines, served_after)]

    def _expected_wait(self, tenant: str) -> float:
        """It is 0 for a tenant with nobody waiting, so a wrong estimate cannot keep anyone out for good."""
        ahead = self._lines[tenant].tokens if tenant in self._lines else 0
        return self._pace.seconds_for(sum(min(line.tokens, ahead) for line in self._lines.values()))
