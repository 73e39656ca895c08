"""The queue in front of the workers. A request is let in or refused here, before any of its prompt is computed.

Within a tenant, requests go in order of arrival whatever their size. Among tenants, the one that has been served the
fewest tokens goes next, and a tenant earns no credit by staying away.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError

_POLL_SECONDS = 0.1  # for room that appears without a release, such as a new worker
_TURNS_REMEMBERED = 64
_TURNS_TO_PREDICT = 8
_RETRY_SECONDS = (1, 60)


def overloaded(message: str, retry_after_seconds: float = 0) -> KvbatonError:
    least, most = _RETRY_SECONDS
    seconds = min(max(math.ceil(retry_after_seconds), least), most)
    return KvbatonError(StatusCode.RESOURCE_EXHAUSTED, f"{message}; try again in {seconds} s", seconds)


@dataclass(eq=False, slots=True)
class _Ticket:
    tokens: int
    stirred: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Line:
    tickets: deque[_Ticket] = field(default_factory=deque)
    tokens: int = 0


class _Pace:
    """How fast the queue moves, over its latest turns. Time in which nobody waited does not count."""

    def __init__(self) -> None:
        self._turns: deque[tuple[int, float]] = deque(maxlen=_TURNS_REMEMBERED)
        self._since = 0.0

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def note_turn(self, tokens: int) -> None:
        self._turns.append((tokens, time.monotonic() - self._since))
        self.restart_clock()

    def seconds_for(self, tokens: int) -> float:
        if len(self._turns) < _TURNS_TO_PREDICT:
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

    async def wait_for_turn(self, tenant: str, tokens: int, patience: float, has_room: Callable[[], bool]) -> None:
        """The caller must book its load before it next awaits, or the room would be given out twice."""
        self._served[tenant] = max(self._served[tenant], self._served_at_last_turn)
        if self._lines or not has_room():
            if (seconds := self._expected_wait(tenant)) > patience:
                message = f"the cluster is busy: the queue is about {seconds:.1f} s long"
                raise overloaded(f"{message}, and this request may wait {patience:.3g} s", seconds - patience)
            try:
                await self._stand_in_line(tenant, _Ticket(tokens), patience, has_room)
            except TimeoutError:
                message = f"the cluster is busy: no worker had room in the {patience:.3g} s that this request may wait"
                raise overloaded(message, self._expected_wait(tenant) - patience) from None
            self._pace.note_turn(tokens)
        self._served_at_last_turn = self._served[tenant]
        self._served[tenant] += tokens

    def stir(self) -> None:
        """Has the request that is next look for room again."""
        if ticket := self._next():
            ticket.stirred.set()

    async def _stand_in_line(self, tenant: str, ticket: _Ticket, patience: float, has_room: Callable[[], bool]) -> None:
        if not self._lines:
            self._pace.restart_clock()
        line = self._lines.setdefault(tenant, _Line())
        line.tickets.append(ticket)
        line.tokens += ticket.tokens
        try:
            async with asyncio.timeout(patience):
                while not ((is_next := self._next() is ticket) and has_room()):
                    ticket.stirred.clear()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_POLL_SECONDS if is_next else None):
                            await ticket.stirred.wait()
        finally:
            line.tickets.remove(ticket)
            line.tokens -= ticket.tokens
            if not line.tickets:
                del self._lines[tenant]
            asyncio.get_running_loop().call_soon(self.stir)  # by then this turn has been charged and booked

    def _next(self) -> _Ticket | None:
        return self._lines[min(self._lines, key=self._served.__getitem__)].tickets[0] if self._lines else None

    def _expected_wait(self, tenant: str) -> float:
        """It is 0 for a tenant with nobody waiting, so a wrong estimate cannot keep anyone out for good."""
        ahead = self._lines[tenant].tokens if tenant in self._lines else 0
        return self._pace.seconds_for(sum(min(line.tokens, ahead) for line in self._lines.values()))
