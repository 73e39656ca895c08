"""Saves a worker's cached pages to one tier, in the background.

It holds no page, so a slow disk costs the engine nothing. It asks where the blocks are, copies them to temporary
files, and asks again. A file gets its name only if its pages were not evicted meanwhile.
"""

import asyncio
import errno
import math
import os
import time
from dataclasses import dataclass, field
from functools import partial

from kvbaton_core.engine.interface import Engine
from kvbaton_core.jobs import Job
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.page_files import DiskError
from kvbaton_core.mailbox import Mailbox
from kvbaton_core.registry.interface import SegmentEntry
from kvbaton_core.tasks import discard
from kvbaton_core.tiers.folder import temporary_name
from kvbaton_core.tiers.pages import CachedPages
from kvbaton_core.tiers.retention import Use
from kvbaton_core.tiers.segments import SegmentIndex, segment_name, tenant_folder
from kvbaton_core.tiers.tier import Tier

# A round waits for the engine twice, and a step of prefill may take half a second. So it takes in several steps' KV.
_ROUND_BLOCKS = 2048
_ROUND_SHARE = 1 / 16  # of the tier, since a round begins by making room for all of itself
_KEPT_ON_A_FULL_DISK = 0.9
_WRITES_IN_FLIGHT = 2
_WAIT_SECONDS = 60  # for a round; a job that waits keeps its prompt in memory


@dataclass(eq=False, slots=True)
class Transcript:
    """One job's prompt, and the answer of its first choice so far."""

    job: Job
    choice: int
    answer: list[int]
    reused_tokens: int | None = None
    """The part of the prompt that a cache had, once the job has started."""
    saved_by_peer: frozenset[str] = frozenset()
    """The ids of the tiers to which the prefill worker saves the prompt."""
    paused: bool = False
    progress: dict["Saver", tuple[int, float]] = field(default_factory=dict)
    """The blocks that each saver has dealt with, and the priority of the last."""
    _hashes: list[bytes] = field(default_factory=list)

    def hashes(self, block_size: int) -> list[bytes]:
        hashes = self._hashes = self._hashes or list(self.job.prompt_hashes(block_size))
        hashed, prompt = len(hashes) * block_size, self.job.prompt
        rest = prompt[hashed:] + self.answer[max(0, hashed - len(prompt)) :]
        hashes += self.job.hashes_after(hashes, rest, block_size)
        return hashes


@dataclass(slots=True)
class _Draft:
    """A segment that is about to be written."""

    name: str
    hashes: list[bytes]
    entry: SegmentEntry
    temporary: str = ""
    pages: list[int] = field(default_factory=list)


@dataclass(slots=True)
class _Round:
    drafts: list[_Draft] = field(default_factory=list)
    index: SegmentIndex = field(default_factory=SegmentIndex)
    """Of the drafts, so that a prefix that several jobs share is written once."""


class Saver:
    def __init__(self, tier: Tier, pages: CachedPages) -> None:
        self.idle = asyncio.Event()
        self._tier = tier
        self._pages = pages
        self._waiting: dict[Transcript, float] = {}  # since when
        self._woken = asyncio.Event()
        self._unchanged: set[bytes] = set()  # of the blocks in this round

    @property
    def _round_bytes(self) -> float:
        return min(self._pages.file_bytes(_ROUND_BLOCKS), _ROUND_SHARE * self._tier.limit_bytes)

    def save(self, transcript: Transcript, from_start: bool = False) -> None:
        """Has the blocks saved that are new. `from_start` also fills gaps, and renews every segment's priority."""
        if from_start:
            transcript.progress.pop(self, None)
        self._waiting[transcript] = time.monotonic()
        self.idle.clear()
        self._woken.set()

    def note_cache_changes(self, changes: dict[bytes, bool]) -> None:
        """Any change counts: vLLM may hold a block twice, and says that it is cached when it evicts one copy."""
        if self._unchanged:
            self._unchanged.difference_update(changes)

    async def run(self) -> None:
        while True:
            if not self._waiting:
                self.idle.set()
                self._woken.clear()
                await self._woken.wait()
            if drafts := await self._plan_round():
                await self._save(drafts)

    async def _plan_round(self) -> list[_Draft]:
        """Takes the newest jobs first. Were a slow disk to take the oldest, it would find each of them just evicted."""
        planned, oldest = _Round(), time.monotonic() - _WAIT_SECONDS
        self._waiting = {transcript: since for transcript, since in self._waiting.items() if since > oldest}
        for transcript in reversed(list(self._waiting)):
            if self._plan(transcript, planned):
                self._waiting.pop(transcript, None)
            else:
                self._waiting[transcript] = time.monotonic()
            if planned.index.size_bytes >= self._round_bytes:
                break
            await asyncio.sleep(0)
        return planned.drafts

    def _plan(self, transcript: Transcript, planned: _Round) -> bool:
        """Renews the job's segments that the tier has, and drafts the others. Returns False if the round is full."""
        tier, pages, job = self._tier, self._pages, transcript.job
        size, format_id, now = pages.format.block_size, pages.format_id, time.time()
        hashes = transcript.hashes(size)
        left_to_peer = len(job.prompt) // size if tier.id in transcript.saved_by_peer else 0
        block, priority = transcript.progress.get(self, (0, math.inf))
        while block < len(hashes) and planned.index.size_bytes < self._round_bytes:
            is_reused = block * size < (transcript.reused_tokens or 0)
            use = Use(is_reused, transcript.paused, job.keep_seconds, tenant_folder(job.cache_root))
            if match := tier.index.find(format_id, hashes, block):
                priority = tier.retention.priority_after(use, match.name, tier.index.sizes[match.name], now, priority)
                tier.set_priority(match.name, priority)
                block = match.end
            elif match := planned.index.find(format_id, hashes, block):
                block = match.end
            elif block < left_to_peer:
                block = left_to_peer
            elif new := self._unsaved(hashes, block):
                name, size_bytes = segment_name(format_id, job.cache_root, new), pages.file_bytes(len(new))
                priority = tier.retention.priority_after(use, name, size_bytes, now, priority)
                planned.drafts.append(_Draft(name, new, SegmentEntry(size_bytes, priority), temporary_name(name)))
                planned.index.add(name, size_bytes)
                block += len(new)
            else:
                break
        transcript.progress[self] = block, priority
        return block == len(hashes) or planned.index.size_bytes < self._round_bytes

    def _unsaved(self, hashes: list[bytes], start: int) -> list[bytes]:
        """Returns the blocks for one segment: those that are cached, up to the next that the tier has."""
        pages, blocks = self._pages, list[bytes]()
        that_fit = max(0, self._tier.limit_bytes - pages.file_bytes(0)) // pages.format.page_bytes
        for block_hash in hashes[start : start + min(pages.segment_blocks, that_fit)]:
            if block_hash not in pages.blocks or self._tier.index.begins_with(pages.format_id, block_hash):
                break
            blocks.append(block_hash)
        return blocks

    async def _save(self, drafts: list[_Draft]) -> None:
        tier = self._tier
        if tier.writes.active or not tier.id:
            tier.stats.saves_failed += 1
            return
        try:
            drafts = await self._make_room(drafts)
            self._unchanged = {block_hash for draft in drafts for block_hash in draft.hashes}
            found = await self._pages.loop.call(partial(_look_up, drafts), settled=True)
            for draft, pages in zip(drafts, found, strict=True):
                draft.pages = pages
            await self._write_and_publish(drafts)
            tier.writes.note_success()
        except DiskError as error:
            tier.stats.saves_failed += 1
            tier.writes.note_failure(error)
            if str(error) in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):  # the free space gave no warning of it
                tier.shrink_to(int(_KEPT_ON_A_FULL_DISK * tier.index.size_bytes))
        finally:
            self._unchanged = set()
            tier.discard(draft.temporary for draft in drafts if draft.temporary)

    async def _make_room(self, drafts: list[_Draft]) -> list[_Draft]:
        """Evicts what has a lower priority than the drafts, and returns those that then fit."""
        tier, pages = self._tier, self._pages
        await tier.flush()
        folders = {draft.name.rpartition("/")[0] for draft in drafts}
        spare_bytes = await tier.call(tier.folder.prepare, pages.format_id, pages.description, folders)
        room, fitting = min(tier.limit_bytes, tier.index.size_bytes + spare_bytes), []
        if room < drafts[0].entry.size_bytes <= tier.limit_bytes:
            raise DiskError(os.strerror(errno.ENOSPC))
        for draft in sorted(drafts, key=lambda draft: -draft.entry.priority):
            room -= draft.entry.size_bytes
            if room < 0 or not tier.shrink_to(room, below=draft.entry.priority):
                break
            fitting.append(draft)
        await tier.flush()
        return fitting

    async def _write_and_publish(self, drafts: list[_Draft]) -> None:
        """Publishes files while it writes the next, since until then they count toward no worker's total."""
        unwritten, written = iter(drafts), Mailbox[_Draft](len(drafts))

        async def write() -> None:
            for draft in unwritten:
                if self._is_intact(draft):
                    span = PageSpan("", 0, len(draft.pages) * self._pages.format.block_size, draft.pages)
                    file = self._pages.file_span(self._tier, draft.temporary, draft.hashes, len(draft.pages), 0)
                    await self._pages.memory.save(span, file)
                written.put([draft])

        writing = asyncio.gather(*(write() for _ in range(_WRITES_IN_FLIGHT)), return_exceptions=True)
        writing.add_done_callback(lambda _: written.close())
        try:
            async for batch in written:
                for draft, pages in zip(batch, await self._pages.loop.call(partial(_look_up, batch)), strict=True):
                    await self._publish(draft, pages)
            for error in filter(None, await writing):
                raise error
        finally:
            discard(writing)

    def _is_intact(self, draft: _Draft) -> bool:
        return len(draft.pages) == len(draft.hashes) and self._unchanged.issuperset(draft.hashes)

    async def _publish(self, draft: _Draft, pages_now: list[int]) -> None:
        tier, tokens = self._tier, len(draft.hashes) * self._pages.format.block_size
        is_sound = self._is_intact(draft) and pages_now == draft.pages
        if not (is_sound and await tier.call(tier.folder.publish, draft.temporary, draft.name, draft.entry.priority)):
            tier.stats.tokens_dropped += tokens
            return
        draft.temporary = ""
        tier.note_saved(draft.name, draft.entry)
        tier.stats.tokens_saved += tokens


def _look_up(drafts: list[_Draft], engine: Engine) -> list[list[int]]:
    return [engine.cached_pages(draft.hashes) for draft in drafts]
