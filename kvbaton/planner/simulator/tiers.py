"""Simulated KV tiers, and a worker's saves to them and restores from them. What is evicted is up to `Retention`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, groupby, takewhile
from typing import Any

from kvbaton.planner.layout import Tiers, WorkerKind
from kvbaton.planner.simulator.clock import Clock
from kvbaton.planner.simulator.scheduler import BlankJob, blank_tokens
from kvbaton.planner.simulator.worker import Worker
from kvbaton_core.jobs import Sampling
from kvbaton_core.rates import restore_pays
from kvbaton_core.registry.interface import TierKind, TierRecord
from kvbaton_core.tiers.retention import Retention, Use

_SEGMENT_TOKENS = 512  # about those of a real segment
_LEAST_SEGMENT_PAGES = 32  # large pages make larger segments, since each takes time to simulate
_WRITE_BACKLOG_SECONDS = 30.0  # pages that wait longer for their turn are taken to be evicted by then
_RESERVE_AGAIN_SECONDS = 0.02
_LEAST_WAIT_SECONDS = 2.0
_NEW, _REUSED = Use(), Use(reused=True)
_ONE_TOKEN = Sampling(1)


class Disk:
    """Bandwidth that its readers share. It writes as fast as it reads, and neither slows the other."""

    def __init__(self, bytes_per_second: float) -> None:
        self.bytes_per_second = bytes_per_second
        self._reading_until: dict[object, float] = {}
        self._read_at = self._written_at = 0.0

    def seconds_to_read(self, size_bytes: int, reader: object, now: float) -> float:
        """Returns the time that a worker's meter would predict, which sees its share of the bandwidth."""
        others = sum(until > now for each, until in self._reading_until.items() if each is not reader)
        return size_bytes * (1 + others) / self.bytes_per_second

    def read(self, size_bytes: int, reader: object, start: float) -> float:
        """Returns the time at which the read ends."""
        self._read_at = self._reading_until[reader] = max(self._read_at, start) + size_bytes / self.bytes_per_second
        return self._read_at

    def can_write(self, now: float) -> bool:
        return self._written_at - now < _WRITE_BACKLOG_SECONDS

    def write(self, size_bytes: int, now: float) -> None:
        self._written_at = max(self._written_at, now) + size_bytes / self.bytes_per_second


class Tier:
    """The pages in one tier, which come and go in segments. Workers of different sizes cannot read each other's."""

    def __init__(self, kind: TierKind, limit_bytes: int, page_tokens: int) -> None:
        self.kind = kind
        self.limit_bytes = limit_bytes
        self._segment_pages = max(_LEAST_SEGMENT_PAGES, _SEGMENT_TOKENS // page_tokens)
        self._retention = Retention[int](limit_bytes)
        self._segment_of: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by a worker's ranks, and then by page
        self._segments: dict[int, tuple[int, list[int]]] = {}  # the ranks and the pages of each
        self._names = count()

    def reach(self, ranks: int, pages: list[int], start: int) -> int:
        """Returns the page at which its copy of these ends, from `start` on."""
        return start + len(list(takewhile(self._segment_of[ranks].__contains__, pages[start:])))

    def save(self, ranks: int, pages: list[int], reused: int, page_bytes: int, disk: Disk, now: float) -> None:
        """Renews the segments that it has, and adds the others while they outrank what they would evict."""
        retention, segment_of, priority, start = self._retention, self._segment_of[ranks], math.inf, 0
        for segment, end in [(name, len(list(run))) for name, run in groupby(pages, segment_of.get)]:
            end += start
            if segment in self._segments:
                entry, use = retention.entries[segment], _REUSED if start < reused else _NEW
                priority = retention.priority_after(use, segment, entry.size_bytes, now, priority)
                if priority != entry.priority:
                    retention.put(segment, entry.size_bytes, priority, "", now)
            else:
                for first in range(start, end, self._segment_pages):
                    new, use = pages[first : min(end, first + self._segment_pages)], _REUSED if first < reused else _NEW
                    name, size_bytes = next(self._names), len(new) * page_bytes
                    priority = retention.priority_after(use, name, size_bytes, now, priority)
                    if not (disk.can_write(now) and self._make_room(size_bytes, priority)):
                        return
                    disk.write(size_bytes, now)
                    retention.put(name, size_bytes, priority, "", now)
                    self._segments[name] = ranks, new
                    segment_of |= dict.fromkeys(new, name)
            start = end

    def _make_room(self, size_bytes: int, priority: float) -> bool:
        while self._retention.size_bytes + size_bytes > self.limit_bytes:
            if (victim := self._retention.victim(below=priority)) is None:
                return False
            self._retention.remove(victim)
            ranks, pages = self._segments.pop(victim)
            for page in pages:
                del self._segment_of[ranks][page]
        return True


class Hosts:
    """Puts workers on hosts, filling one after another, and gives each its host's tier and the store."""

    def __init__(self, tiers: Tiers, page_tokens: int) -> None:
        self._tiers = tiers
        self._page_tokens = page_tokens
        self._store = Tier("store", tiers.store_bytes, page_tokens), Disk(tiers.store_bytes_per_second)
        self._host: Tier
        self._free_devices = 0

    def place(self, kind: WorkerKind) -> list[tuple[Tier, Disk]]:
        tiers = self._tiers
        if self._free_devices < kind.devices:
            self._host, self._free_devices = Tier("host", tiers.host_bytes, self._page_tokens), tiers.devices_per_host
        self._free_devices -= kind.devices
        host = self._host, Disk(tiers.host_bytes_per_second * kind.kv_format.shards)
        return [(tier, disk) for tier, disk in (host, self._store) if tier.limit_bytes]


class WorkerTiers:
    """A worker's tiers, the faster first."""

    def __init__(self, worker: Worker, tiers: Sequence[tuple[Tier, Disk]], clock: Clock) -> None:
        self.records = tuple(
            TierRecord(tier.kind, tier.kind, "", tier.limit_bytes, disk.bytes_per_second) for tier, disk in tiers
        )
        self._worker = worker
        self._tiers = {tier.kind: (tier, disk) for tier, disk in tiers}
        self._clock = clock
        self._ranks = worker.kind.devices
        self._page_tokens = worker.page_tokens
        self._page_bytes = round(worker.page_tokens * worker.kind.kv_bytes_per_token)
        self._numbers = count()
        self._under_way: dict[int, list[Callable[[], None]]] = {}  # what waits for each restore, by its first page
        self._held: dict[str, str] = {}  # the reservation that holds each job's restored pages, until it starts
        self._unclaimed: set[int] = set()  # the restored pages that no request has started with yet

    def reach(self, pages: list[int], record: TierRecord, start: int) -> int:
        """Returns the token at which a tier's copy of these pages ends, from the token `start` on."""
        return self._tiers[record.kind][0].reach(self._ranks, pages, start // self._page_tokens) * self._page_tokens

    def save(self, pages: list[int], tokens: int, reused_tokens: int) -> None:
        full, reused = pages[: tokens // self._page_tokens], reused_tokens // self._page_tokens
        for tier, disk in self._tiers.values():
            tier.save(self._ranks, full, reused, self._page_bytes, disk, self._clock.now)

    def claim(self, pages: list[int], cached_tokens: int) -> int:
        """Returns how many of a request's cached tokens were restored for it."""
        restored = len(self._unclaimed.intersection(pages[: cached_tokens // self._page_tokens]))
        self._unclaimed.difference_update(pages)
        return restored * self._page_tokens

    def restore(self, pages: list[int], then: Callable[[], None], job_id: str = "", waited: float = 0.0) -> None:
        """Brings as many of these pages into the worker's cache as pays, and calls `then`.

        For a job that `then` starts here, it waits for free pages, and holds them afterwards.
        """
        worker, clock, size = self._worker, self._clock, self._page_tokens
        start, end, reads = self._plan(pages)
        if not reads:
            held = BlankJob(f"hold {job_id}", blank_tokens(start * size), _ONE_TOKEN, page_names=pages)
            if job_id and start and worker.reserve(held) is not None:  # or a later restore could evict them
                self._held[job_id] = held.id
                clock.call_at(clock.now + _LEAST_WAIT_SECONDS, self.let_go, job_id)
            then()
            return
        if (waiting := self._under_way.get(pages[start])) is not None:
            waiting.append(partial(self.restore, pages, then, job_id, waited))
            return
        job = BlankJob(f"restore {next(self._numbers)}", blank_tokens(end * size), _ONE_TOKEN, page_names=pages)
        most_wait = max(_LEAST_WAIT_SECONDS, worker.scheduler.pace.rates.prefill(start * size, end * size))
        if worker.reserve(job) is None:
            if job_id and waited < most_wait:
                pause = max(_RESERVE_AGAIN_SECONDS, worker.step_seconds, waited / 4)
                clock.call_later(pause, partial(self.restore, pages, then, job_id, waited + pause))
            else:
                then()
            return
        self._under_way[pages[start]] = [then]
        done_at = clock.now + worker.busy * worker.step_seconds / 2  # the reservation waits for the step under way
        for disk, size_bytes in reads:
            done_at = disk.read(size_bytes, self, done_at)
        clock.call_at(done_at, partial(self._commit, job.id, job_id), pages[start:end])
        clock.call_at(done_at + most_wait, self.let_go, job_id)

    def let_go(self, job_id: str | None = None) -> None:
        """Stops holding the pages that were restored for a job, or for all jobs."""
        for each in list(self._held) if job_id is None else self._held.keys() & {job_id}:
            self._worker.release(self._held.pop(each))

    def _plan(self, pages: list[Any]) -> tuple[int, int, list[tuple[Disk, int]]]:
        """Returns the range of pages to restore, and the bytes to read from each disk."""
        scheduler, size, reads = self._worker.scheduler, self._page_tokens, []
        cached = start = scheduler.pool.prefix_length(pages)
        for tier, disk in self._tiers.values():
            if (end := tier.reach(self._ranks, pages, start)) > start:
                size_bytes = (end - start) * self._page_bytes
                seconds = disk.seconds_to_read(size_bytes, self, self._clock.now)
                if restore_pays(seconds, scheduler.pace.rates, start * size, end * size):
                    reads.append((disk, size_bytes))
                    start = end
        return cached, start, reads

    def _commit(self, reservation: str, job_id: str, restored: list[int]) -> None:
        if job_id:
            self._worker.commit(reservation)
            self._held[job_id] = reservation
        else:
            self._worker.keep(reservation)
        self._unclaimed.update(restored)
        for then in self._under_way.pop(restored[0]):
            then()
