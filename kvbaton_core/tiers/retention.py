"""What a full tier gives up first. It has no I/O and no clock, and the planner's simulator runs it too.

An entry's priority is a time: that of its last use, plus a head start if it is likely to be wanted again. The lowest
is evicted, so with no head starts this is LRU.
"""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", str, int)

REUSED_SECONDS = 180.0  # the best on the Mooncake trace, and about the time between two turns of a chat
PAUSED_SECONDS = 300.0
_HINTS_FROM = max(REUSED_SECONDS, PAUSED_SECONDS)  # so that nothing without a hint outranks one that has not run out
_HINTED_SHARE = 0.5  # of the tier, in equal parts for its tenants
_REUSED_SHARE = 0.25  # of the tier: beyond it reuse earns nothing, or chats that have ended would keep new ones out
_LEAST_RISE = 0.05  # of the age of the oldest entry: each rise is a write to the disk and to the registry
_NOTABLE_RISE_SECONDS = 60.0  # however old that is
_STEP = 0.001


@dataclass(frozen=True, slots=True)
class Use:
    """What one request shows about a part of its prompt."""

    reused: bool = False
    """An earlier request had it too."""
    paused: bool = False
    """The answer called a tool, so the conversation is about to go on."""
    hint_seconds: float = 0
    """For how long the client asked to have it kept."""
    tenant: str = ""


class _Entry(NamedTuple):
    size_bytes: int
    priority: float
    tenant: str


class _Ranking(Generic[K]):
    """Entries by priority, with their total size for each tenant."""

    def __init__(self) -> None:
        self.entries: dict[K, _Entry] = {}
        self.size_bytes = 0
        self.tenant_bytes: Counter[str] = Counter()
        self._heap: list[tuple[float, K]] = []  # its items are brought up to date as they reach the top

    def put(self, key: K, entry: _Entry) -> None:
        if key not in self.entries or entry.priority < self.entries[key].priority:
            heapq.heappush(self._heap, (entry.priority, key))
        self.remove(key)
        self.entries[key] = entry
        self._count(entry.tenant, entry.size_bytes)

    def remove(self, key: K) -> None:
        if entry := self.entries.pop(key, None):
            self._count(entry.tenant, -entry.size_bytes)

    def remove_up_to(self, priority: float) -> None:
        while (lowest := self.lowest()) and lowest[0] <= priority:
            self.remove(lowest[1])

    def lowest(self) -> tuple[float, K] | None:
        while self._heap:
            priority, key = self._heap[0]
            if (entry := self.entries.get(key)) is None:
                heapq.heappop(self._heap)
            elif entry.priority != priority:
                heapq.heapreplace(self._heap, (entry.priority, key))
            else:
                return priority, key
        return None

    def _count(self, tenant: str, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self.tenant_bytes[tenant] += size_bytes
        if not self.tenant_bytes[tenant]:
            del self.tenant_bytes[tenant]


class Retention(Generic[K]):
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._all: _Ranking[K] = _Ranking()
        self._reused: _Ranking[K] = _Ranking()  # those whose head start for reuse has not run out
        self._hinted: _Ranking[K] = _Ranking()  # those whose hint has not
        self.entries: dict[K, _Entry] = self._all.entries

    @property
    def size_bytes(self) -> int:
        return self._all.size_bytes

    def put(self, key: K, size_bytes: int, priority: float, tenant: str, now: float) -> None:
        self._all.put(key, entry := _Entry(size_bytes, priority, tenant))
        is_reused, is_hinted = now < priority <= now + REUSED_SECONDS, priority > now + _HINTS_FROM
        for ranking, belongs in ((self._reused, is_reused), (self._hinted, is_hinted)):
            if belongs:
                ranking.put(key, entry)
            else:
                ranking.remove(key)

    def remove(self, key: K) -> None:
        for ranking in (self._all, self._reused, self._hinted):
            ranking.remove(key)
            ranking.lowest()  # which takes evicted entries off the heap

    def priority_after(self, use: Use, key: K, size_bytes: int, now: float, parent: float = math.inf) -> float:
        """Returns the priority that a use gives an entry, which may be new. It is of no use without its `parent`."""
        priority = min(now + self._head_start(use, key, size_bytes, now), parent - _STEP)
        if (entry := self.entries.get(key)) and (lowest := self._all.lowest()):
            least_rise = min(_LEAST_RISE * max(0, now - lowest[0]), _NOTABLE_RISE_SECONDS)
            return priority if priority - entry.priority > least_rise else entry.priority
        return priority

    def victim(self, below: float = math.inf) -> K | None:
        """Returns the entry to evict next, unless its priority is at least `below`."""
        lowest = self._all.lowest()
        return lowest[1] if lowest and lowest[0] < below else None

    def _head_start(self, use: Use, key: K, size_bytes: int, now: float) -> float:
        self._reused.remove_up_to(now)
        self._hinted.remove_up_to(now + _HINTS_FROM)
        if use.hint_seconds:
            tenants = len(self._all.tenant_bytes) + (use.tenant not in self._all.tenant_bytes)
            share_left = _HINTED_SHARE * self.limit_bytes / tenants - self._hinted.tenant_bytes[use.tenant]
            if key in self._hinted.entries or size_bytes <= share_left:
                return _HINTS_FROM + use.hint_seconds
        if use.paused:
            return PAUSED_SECONDS
        share_left = _REUSED_SHARE * self.limit_bytes - self._reused.size_bytes
        return REUSED_SECONDS if use.reused and (key in self._reused.entries or size_bytes <= share_left) else 0
