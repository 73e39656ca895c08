"""Restores a prefix from the tiers into a worker's cache, while other streams run.

It reserves pages as a hand-off does, and fills and commits them. The job then finds them in the prefix cache.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.loop import Command
from kvbaton_core.jobs import Job
from kvbaton_core.kv.memory import PageTable
from kvbaton_core.kv.page_files import READ_SECONDS, THREADS, BadFileError, DiskError
from kvbaton_core.rates import restore_pays
from kvbaton_core.registry.interface import TierKind
from kvbaton_core.tasks import stop_all, uninterrupted
from kvbaton_core.tiers.pages import CachedPages
from kvbaton_core.tiers.segments import Match, block_count
from kvbaton_core.tiers.tier import Tier

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.02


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

    async def restore(self, job: Job, tokens: list[int], hashes: list[bytes], then: Command | None) -> None:
        """Restores as many of these blocks as pays, and submits `then`. A failure leaves the rest to be computed.

        With a command, it then holds the pages for a while, so that the job does not lose them in the engine's queue.
        Cancel it once the job has started.
        """
        reads = self._plan(hashes, self._pages.count(hashes))
        start, end = (reads[0].match.start, reads[-1].match.end) if reads else (0, 0)
        computing = self._loop.engine.pace.rates.prefill(start * self._block_size, end * self._block_size)
        seconds = max(READ_SECONDS, computing)
        prefix = job.prefix(f"{job.id}/restore", tokens[: end * self._block_size], self._block_size, hashes)
        try:
            is_whole = bool(reads) and await self._restore(prefix, reads, hashes[:end], seconds)
            if then:
                self._loop.submit(then)
                await self._hold(seconds if is_whole else 0)
        finally:
            if reads:
                self._loop.release(prefix.id)

    async def _restore(self, prefix: Job, reads: list[_Read], hashes: list[bytes], wait_seconds: float) -> bool:
        """Returns whether all the blocks are in. It waits for pages, and for others that restore the same segments."""
        own: dict[str, asyncio.Event] = {}
        try:
            async with asyncio.timeout(wait_seconds):
                for other in [self._under_way[name] for _, (name, *_) in reads if name in self._under_way]:
                    await other.wait()
                self._under_way |= (own := {read.match.name: asyncio.Event() for read in reads})
                table = await self._reserve(prefix)
            block = table.tokens // self._block_size
            for tier in self._tiers:  # where one fails or proves slow, the next carries on
                block = await self._fill(tier, table, hashes, block)
            return block == len(hashes)
        except TimeoutError:
            return False
        except Exception:
            logger.exception("request %s computes its prefix, which could not be restored", prefix.id)
            return False
        finally:
            for name, ended in own.items():
                ended.set()
                if self._under_way.get(name) is ended:
                    del self._under_way[name]

    async def _hold(self, seconds: float) -> None:
        """Waits, but not while the engine is idle: it may be that these very pages keep a job from starting."""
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

    async def _reserve(self, prefix: Job) -> PageTable:
        def reserve(engine: Engine) -> PageTable | None:
            return None if engine.reserve(prefix) is None else engine.page_table(prefix.id)

        while (table := await self._loop.call(reserve)) is None:  # noqa: ASYNC110 - the engine's thread frees them
            await asyncio.sleep(_POLL_SECONDS)
        return table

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
        except DiskError as error:
            tier.stats.restores_failed += 1
            tier.reads.note_failure(error)
        finally:
            await stop_all(in_flight)
        return block

    async def _read(self, tier: Tier, match: Match, table: PageTable, hashes: list[bytes]) -> None:
        name, first, start, end = match
        span = table.span(start * self._block_size, end * self._block_size, self._block_size)
        file = self._pages.file_span(tier, name, hashes[start:end], block_count(name), start - first)
        began = time.monotonic()
        await uninterrupted(self._pages.memory.restore(span, file))
        tier.meter.note(self._pages.format.size_bytes(span.tokens), began, time.monotonic())

    def _commit(self, tier: Tier, match: Match, job_id: str, hashes: list[bytes]) -> None:
        self._loop.submit(lambda engine: engine.commit(job_id, match.end * self._block_size))
        self.unclaimed |= dict.fromkeys(hashes[match.start : match.end], tier.kind)
        tier.stats.tokens_restored += (match.end - match.start) * self._block_size
        tier.reads.note_success()
        if ended := self._under_way.get(match.name):
            ended.set()
