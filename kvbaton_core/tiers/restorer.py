"""Restores a prefix from the tiers into a worker's cache, while other streams run.

It reserves pages as a hand-off does, and fills and commits them. The job then finds them in the prefix cache.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.loop import Command
from kvbaton_core.engine.pages import may_reserve
from kvbaton_core.jobs import Job, Priority
from kvbaton_core.kv.link_meter import LinkMeter
from kvbaton_core.kv.memory import PageTable
from kvbaton_core.kv.page_files import THREADS, BadFileError, DiskError
from kvbaton_core.rates import restore_pays
from kvbaton_core.registry.interface import TierKind
from kvbaton_core.tasks import stop_all, uninterrupted
from kvbaton_core.tiers.pages import CachedPages
from kvbaton_core.tiers.segments import Match, block_count
from kvbaton_core.tiers.tier import Tier

logger = logging.getLogger(__name__)
_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.02, 0.1
_QUEUED_SECONDS = 2.0  # the least that a job waits for its restore, where it would wait in the engine otherwise
_ID_SUFFIX = "/restore"


class _Read(NamedTuple):
    tier: Tier
    match: Match


class Restorer:
    def __init__(self, tiers: Sequence[Tier], pages: CachedPages) -> None:
        """The faster tier comes first."""
        self.unclaimed: dict[bytes, TierKind] = {}
        """The cached blocks that were restored, and that no job has started with yet."""
        self._tiers = tiers
        self._pages = pages
        self._loop = pages.loop
        self._block_size = pages.format.block_size
        self._under_way: dict[str, asyncio.Event] = {}  # by segment, until it is committed or given up
        self._reserved: dict[str, bytes] = {}  # the last block of each reservation

    async def restore(self, job: Job, tokens: list[int], hashes: list[bytes], then: Command | None) -> None:
        """Restores as many of these blocks as pays, and submits `then`. A failure leaves the rest to be computed.

        With a command, it then holds the prefix for a while, restored or cached, so that later restores do not evict it
        while the job is in the engine's queue. Cancel it once the job has started.
        """
        cached, is_whole = self._pages.count(hashes), False
        holds = then is not None and job.priority is not Priority.BACKGROUND  # nothing could preempt a hold
        if reads := self._plan(hashes, cached):
            end = reads[-1].match.end
        elif holds and cached and not self._loop.is_idle and hashes[cached - 1] not in self._reserved.values():
            end = cached  # one hold serves all that share a prefix, and each would count against the reservations' cap
        else:
            end = 0
        prefix = job.prefix(job.id + _ID_SUFFIX, tokens[: end * self._block_size], self._block_size, hashes)
        try:
            try:
                is_whole = not reads or await self._restore(prefix, reads, hashes[:end], may_wait=bool(then))
            except Exception:
                logger.exception("request %s computes its prefix, which could not be restored", job.id)
            if end and not reads:
                self._reserved[prefix.id] = hashes[end - 1]
                self._loop.submit(partial(_reserve, prefix))
            if then:
                self._loop.submit(then)
            if holds and end and is_whole:
                await self._hold(max(_QUEUED_SECONDS, self._loop.engine.pace.rates.prefill(0, len(prefix.prompt))))
        finally:
            if end:
                self._reserved.pop(prefix.id, None)
                self._loop.release(prefix.id)

    async def _restore(self, prefix: Job, reads: list[_Read], hashes: list[bytes], may_wait: bool) -> bool:
        """Returns whether all the blocks are in."""
        began, pause, names = time.monotonic(), _POLL_SECONDS, [read.match.name for read in reads]
        start, end = reads[0].match.start, reads[-1].match.end

        def reserve(engine: Engine) -> tuple[PageTable | None, bool]:
            # In one command, since whatever caused a refusal may be gone by the time that the event loop hears of it.
            table = _reserve(prefix, engine)
            return table, table is None and _would_queue(engine, start, end)

        while True:
            async with self._claiming(names):
                table, would_queue = await self._loop.call(reserve)
                if table:
                    self._reserved[prefix.id] = hashes[-1]
                    block = table.tokens // self._block_size
                    for tier in self._tiers:  # where one fails or proves slow, the next carries on
                        block = await self._fill(tier, table, hashes, block)
                    return block == len(hashes)
            computing = self._loop.engine.pace.rates.prefill(start * self._block_size, end * self._block_size)
            if not may_wait or time.monotonic() + pause - began > max(_QUEUED_SECONDS if would_queue else 0, computing):
                return False
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)

    @asynccontextmanager
    async def _claiming(self, names: list[str]) -> AsyncIterator[None]:
        """Waits for whoever is restoring any of these segments, and makes later jobs wait for the others."""
        busy = {name: self._under_way[name] for name in names if name in self._under_way}
        for ended in busy.values():
            await ended.wait()
        own = {name: asyncio.Event() for name in names if name not in busy and name not in self._under_way}
        self._under_way |= own
        try:
            yield
        finally:
            for name, ended in own.items():
                if not ended.is_set():
                    self._under_way.pop(name).set()

    async def _hold(self, seconds: float) -> None:
        """Sleeps for so long, or until the engine is idle, since the held pages may be what its next job lacks."""
        for _ in range(int(seconds / _POLL_SECONDS)):
            await asyncio.sleep(_POLL_SECONDS)
            if self._loop.is_idle:
                return

    def _plan(self, hashes: list[bytes], block: int) -> list[_Read]:
        reads: list[_Read] = []
        for tier in self._tiers:
            matches = tier.index.cover(self._pages.format_id, hashes, block)
            if matches and self._pays(tier, block, matches[-1].end):
                reads += (_Read(tier, match) for match in matches)
                block = matches[-1].end
        return reads

    def _pays(self, tier: Tier, start: int, end: int) -> bool:
        seconds = tier.record(self._pages.format_id).seconds_to_read((end - start) * self._pages.format.page_bytes)
        return restore_pays(seconds, self._loop.engine.pace.rates, start * self._block_size, end * self._block_size)

    async def _fill(self, tier: Tier, table: PageTable, hashes: list[bytes], block: int) -> int:
        """Restores what the tier has from that block on, and returns the block that it reached."""
        matches = tier.index.cover(self._pages.format_id, hashes, block)
        unread, in_flight = iter(matches), deque[asyncio.Task[None]]()
        try:
            for match in matches:
                if self._pays(tier, block, matches[-1].end):
                    for each in islice(unread, THREADS - len(in_flight)):
                        in_flight.append(asyncio.create_task(self._read(tier, each, table, hashes)))
                if not in_flight:
                    break
                await in_flight[0]
                in_flight.popleft()
                self._commit(tier, match, table.job_id, hashes)
                block = match.end
        except BadFileError as error:
            logger.warning("request %s recomputes the KV in %s: %s", table.job_id, tier.folder.path / match.name, error)
            tier.stats.restores_failed += 1
            # What damaged one may have damaged the rest, and they are about to be saved again.
            tier.discard(each.name for each in matches if each.end > block)
        except DiskError:
            tier.stats.restores_failed += 1
        finally:
            await stop_all(in_flight)
        return block

    async def _read(self, tier: Tier, match: Match, table: PageTable, hashes: list[bytes]) -> None:
        name, first, start, end = match
        span = table.span(start * self._block_size, end * self._block_size, self._block_size)
        file = self._pages.file_span(tier, name, hashes[start:end], block_count(name), start - first)
        async with tier.readers:
            if tier.reads.active:
                raise DiskError("an earlier read has failed")
            began = time.monotonic()
            try:
                await uninterrupted(self._pages.memory.restore(span, file))
            except DiskError as error:
                tier.reads.note_failure(error)
                raise
        if tier.speed_is_stale:
            tier.meter, tier.speed_is_stale = LinkMeter(), False
        tier.meter.note(self._pages.format.size_bytes(span.tokens), began, time.monotonic())

    def _commit(self, tier: Tier, match: Match, job_id: str, hashes: list[bytes]) -> None:
        self._loop.submit(lambda engine: engine.commit(job_id, match.end * self._block_size))
        self.unclaimed |= dict.fromkeys(hashes[match.start : match.end], tier.kind)
        tier.stats.tokens_restored += (match.end - match.start) * self._block_size
        tier.reads.note_success()
        if ended := self._under_way.pop(match.name, None):
            ended.set()


def _reserve(prefix: Job, engine: Engine) -> PageTable | None:
    return None if engine.reserve(prefix) is None else engine.page_table(prefix.id)


def _would_queue(engine: Engine, start: int, end: int) -> bool:
    """Returns whether a job whose restore of these blocks was refused would also wait if it computed them instead.

    It would, for pages or behind other restores, unless all that is in its way is the hand-offs' share of the cap.
    """
    handoffs = sum(pages for job_id, pages in engine.reservations().items() if not job_id.endswith(_ID_SUFFIX))
    free_pages = engine.page_count - engine.stats().kv_pages_held
    return free_pages <= end - start or may_reserve(end + 1, handoffs, engine.page_count)
