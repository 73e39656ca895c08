"""Cuts recent requests into stretches that fared alike, so that the past does not hide the present."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from router.insight.record import Record

_LEAST_REQUESTS = 3  # that arrive after a change, for it to count as one
_DOUBT = 2.2  # in log likelihood, beyond the information criterion, which alone is too eager for a few requests


@dataclass(frozen=True, slots=True)
class Ending:
    """How one request ended, or several that were refused together and left no record."""

    arrived_at: float
    ended_at: float
    cause: str | None
    """The name of the finding that explains its miss, or None if it met its targets."""
    record: Record | None = None
    count: int = 1
    behind: str | None = None
    """If its client gave up, the cause of the wait. None if that was within the target."""

    @property
    def was_refused(self) -> bool:
        return self.record is None or self.record.outcome == "refused"

    @property
    def got_an_error(self) -> bool:
        return self.record is None or bool(self.record.error)


def total(endings: Iterable[Ending]) -> int:
    return sum(ending.count for ending in endings)


def stretches(endings: Iterable[Ending]) -> Iterator[list[Ending]]:
    """Yields the stretches, the latest first. Each is in the order of its ends."""
    earlier = sorted(endings, key=lambda ending: ending.ended_at)
    while earlier:
        start = 0
        while change := _likeliest_change(earlier[start:]):
            start += change
        yield earlier[start:]
        del earlier[start:]


def _likeliest_change(endings: Sequence[Ending]) -> int:
    """Returns the index at which the mix of causes changes most, or 0 if chance explains every difference.

    Requests must have arrived after it. Within one burst, the refused end first and the admitted last.
    """
    before, after = Counter[str | None](), Counter[str | None]()
    for ending in endings:
        before[ending.cause] += ending.count
    if len(before) < 2:
        return 0
    best, most = 0, _log_likelihood(before) + len(before) / 2 * math.log(before.total()) + _DOUBT
    last_arrivals = [-math.inf] * _LEAST_REQUESTS
    for index in range(len(endings) - 1, 0, -1):
        ending = endings[index]
        before[ending.cause] -= ending.count
        after[ending.cause] += ending.count
        for _ in range(min(ending.count, _LEAST_REQUESTS)):
            heapq.heappushpop(last_arrivals, ending.arrived_at)
        is_followed = last_arrivals[0] > endings[index - 1].ended_at
        if is_followed and (likelihood := _log_likelihood(before) + _log_likelihood(after)) > most:
            best, most = index, likelihood
    return best


def _log_likelihood(causes: Counter[str | None]) -> float:
    requests = causes.total()
    return sum(count * math.log(count / requests) for count in causes.values() if count)
