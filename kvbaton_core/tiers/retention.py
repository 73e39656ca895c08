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
_AHEAD_SHARE = 0.25  # of the tier: beyond it reuse earns nothing, or chats that have ended would keep new ones out
_LEAST_RISE = 0.05  # of the age of the oldest entry: each rise is a write to the disk and to the registry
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


class Retention(Generic[K]):
    def __init__(self, limit_bytes: int) -> None:
        self.size_bytes = 0
        self.entries: dict[K, _Entry] = {}
        self.limit_bytes = limit_bytes
        self._by_priority: list[tuple[float, K]] = []  # a heap, whose items are brought up to date at its top
        self._tenants: Counter[str] = Counter()  # their numbers of entries
        self._hinted: set[K] = set()
        self._hinted_by_priority: list[tuple[float, K]] = []
        self._hinted_bytes: Counter[str] = Counter()
        self._ahead: set[K] = set()  # the entries whose head start for reuse has not run out
        self._ahead_by_priority: list[tuple[float, K]] = []
        self._ahead_bytes = 0

    def put(self, key: K, size_bytes: int, priority: float, tenant: str, now: float) -> None:
        is_in_heap = key in self.entries and self.entries[key].priority <= priority
        was_hinted, was_ahead = key in self._hinted, key in self._ahead
        self.remove(key)
        self.entries[key] = _Entry(size_bytes, priority, tenant)
        self.size_bytes += size_bytes
        self._tenants[tenant] += 1
        if not is_in_heap:
            heapq.heappush(self._by_priority, (priority, key))
        if now < priority <= now + REUSED_SECONDS:
            self._ahead.add(key)
            self._ahead_bytes += size_bytes
            if not (is_in_heap and was_ahead):
                heapq.heappush(self._ahead_by_priority, (priority, key))
        if priority > now + _HINTS_FROM:
            self._hinted.add(key)
            self._hinted_bytes[tenant] += size_bytes
            if not (is_in_heap and was_hinted):
                heapq.heappush(self._hinted_by_priority, (priority, key))

    def remove(self, key: K) -> None:
        if key in self.entries:
            self._end_hint(key)
            self._end_head_start(key)
            size_bytes, _, tenant = self.entries.pop(key)
            self.size_bytes -= size_bytes
            self._tenants[tenant] -= 1
            if not self._tenants[tenant]:
                del self._tenants[tenant]

    def priority_after(self, use: Use, key: K, size_bytes: int, now: float, parent: float = math.inf) -> float:
        """Returns the priority that a use gives an entry, which may be new. It is of no use without its `parent`."""
        while self._top(self._ahead_by_priority)[0] <= now:
            self._end_head_start(heapq.heappop(self._ahead_by_priority)[1])
        may_get_ahead = key in self._ahead or self._ahead_bytes + size_bytes <= _AHEAD_SHARE * self.limit_bytes
        priority = now + max(REUSED_SECONDS * (use.reused and may_get_ahead), PAUSED_SECONDS * use.paused)
        while self._top(self._hinted_by_priority)[0] <= now + _HINTS_FROM:
            self._end_hint(heapq.heappop(self._hinted_by_priority)[1])
        if use.hint_seconds and (key in self._hinted or self._has_share_left(use.tenant, size_bytes)):
            priority = now + _HINTS_FROM + use.hint_seconds
        priority = min(priority, parent - _STEP)
        if entry := self.entries.get(key):
            lowest, _ = self._top(self._by_priority)
            if priority - entry.priority <= _LEAST_RISE * max(0, now - lowest):
                return entry.priority
        return priority

    def victim(self, below: float = math.inf) -> K | None:
        """Returns the entry to evict next, unless its priority is at least `below`."""
        priority, key = self._top(self._by_priority)
        return key if priority < below else None

    def _has_share_left(self, tenant: str, size_bytes: int) -> bool:
        tenants = len(self._tenants) + (tenant not in self._tenants)
        return self._hinted_bytes[tenant] + size_bytes <= _HINTED_SHARE * self.limit_bytes / tenants

    def _end_head_start(self, key: K) -> None:
        if key in self._ahead:
            self._ahead.remove(key)
            self._ahead_bytes -= self.entries[key].size_bytes

    def _end_hint(self, key: K) -> None:
        if key in self._hinted:
            self._hinted.remove(key)
            self._hinted_bytes[self.entries[key].tenant] -= self.entries[key].size_bytes

    def _top(self, heap: list[tuple[float, K]]) -> tuple[float, K | None]:
        while heap:
            priority, key = heap[0]
            if (entry := self.entries.get(key)) is None:
                heapq.heappop(heap)
            elif entry.priority != priority:
                heapq.heapreplace(heap, (entry.priority, key))
            else:
                return priority, key
        return math.inf, None
