"""A worker's tiers as its services use them: a job's prefix is restored before it runs, and its pages are saved."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

from kvbaton_core.engine.loop import Command, EngineLoop
from kvbaton_core.errors import SetupError
from kvbaton_core.jobs import Job, JobEvent, Started, Token
from kvbaton_core.registry.announcer import Announcer
from kvbaton_core.registry.interface import Registry, TierRecord
from kvbaton_core.settings import Settings
from kvbaton_core.tasks import Tasks, within
from kvbaton_core.tiers.folder import host_path
from kvbaton_core.tiers.pages import CachedPages
from kvbaton_core.tiers.restorer import Restorer
from kvbaton_core.tiers.saver import Saver, Transcript
from kvbaton_core.tiers.tier import Tier

logger = logging.getLogger(__name__)
_RESTART_SECONDS = 5.0
_SAVE_SECONDS = 2.0  # of a stream's work, which its worker's death may lose
_OPEN_SECONDS = 10.0
_FINISH_SECONDS = 2.0
_PUBLISH_SECONDS = 0.5
_NOTABLE_CHANGE = 0.1
_STALE_SECONDS = 60.0


class WorkerCache:
    """What the services tell a worker's cache about their jobs. With no tier, there is nothing to do but start them."""

    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop

    def start(self, job: Job, command: Command) -> None:
        """Submits the command that starts the job, once its prefix has been restored."""
        self._loop.submit(command)

    def prefetch(self, job: Job) -> None:
        """Restores the prefix of a request that waits in a router's queue."""

    def take_over(self, job: Job, first_tokens: dict[int, int], reused_tokens: int, saved_to: Collection[str]) -> None:
        """Has a hand-off's answer saved, and its prompt too where the prefill worker does not save it."""

    def release(self, job_id: str, paused: bool = False) -> None:
        """Saves the rest of a job that has ended. If it has yet to start, it never will."""


class TieredCache(WorkerCache):
    def __init__(self, loop: EngineLoop, tiers: list[Tier], pages: CachedPages, announcer: Announcer) -> None:
        super().__init__(loop)
        self.tiers = tiers
        self._pages = pages
        self._block_size = pages.format.block_size
        self._announcer = announcer
        self._restorer = Restorer(tiers, pages)
        self._savers = [Saver(tier, pages) for tier in tiers]
        self._transcripts: dict[str, Transcript] = {}
        self._restoring: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        loop.on_cache_changes = self._note_cache_changes
        loop.amend_events = self._note_events

    @classmethod
    def of(cls, settings: Settings, loop: EngineLoop, announcer: Announcer, registry: Registry) -> Self | None:
        """Returns the cache that the settings ask for, or None if they ask for no tier."""
        tiers = []
        if settings.kv_host_cache:
            tiers.append(Tier("host", host_path(settings.cluster), settings.kv_host_cache, registry))
        if settings.kv_store:
            tiers.append(Tier("store", Path(settings.kv_store).expanduser(), settings.kv_store_size, registry))
        if not tiers:
            return None
        if reason := loop.engine.kv_memory.for_tiers.format.immovable:
            raise SetupError(f"this model's KV cannot be kept in a tier: {reason}")
        return cls(loop, tiers, CachedPages(loop, announcer.blocks, settings.precision()), announcer)

    async def open(self) -> None:
        """Starts the background work, and gives the tiers a moment to be listed, so that the worker starts warm."""
        for tier, saver in zip(self.tiers, self._savers, strict=True):
            self._tasks.start(_keep_running(tier.run))
            self._tasks.start(_keep_running(saver.run))
        with suppress(TimeoutError):
            await within(asyncio.gather(*(tier.scanned.wait() for tier in self.tiers)), _OPEN_SECONDS)
        self._publish()
        self._tasks.start(self._keep_saving())
        self._tasks.start(self._keep_publishing())

    async def until_saved(self) -> None:
        """Returns once the savers have nothing left to write."""
        await asyncio.gather(*(saver.idle.wait() for saver in self._savers))

    async def close(self) -> None:
        """Gives the savers a moment to finish, and stops. The engine must still run."""
        for job_id in list(self._transcripts):
            self.release(job_id)
        with suppress(TimeoutError):
            await within(self.until_saved(), _FINISH_SECONDS)
        await self._tasks.stop()
        last_calls = (call() for tier in self.tiers for call in (tier.flush, tier.sync))
        with suppress(TimeoutError):
            await within(asyncio.gather(*last_calls, return_exceptions=True), _FINISH_SECONDS)

    def counters(self) -> dict[str, int]:
        return {f"{tier.kind}_{name}": count for tier in self.tiers for name, count in asdict(tier.stats).items()}

    def start(self, job: Job, command: Command) -> None:
        choice, answer = next(iter(job.choices.items()))
        self._transcripts[job.id] = Transcript(job, choice, list(answer))
        self._restoring[job.id] = self._tasks.start(self._restore(job, command))

    def prefetch(self, job: Job) -> None:
        self._tasks.start(self._restore(job))

    def take_over(self, job: Job, first_tokens: dict[int, int], reused_tokens: int, saved_to: Collection[str]) -> None:
        choice, token = next(iter(first_tokens.items()))
        self._transcripts[job.id] = Transcript(job, choice, [token], reused_tokens, frozenset(saved_to))

    def release(self, job_id: str, paused: bool = False) -> None:
        self._stop_restoring(job_id)
        if (transcript := self._transcripts.pop(job_id, None)) is None:
            return
        transcript.paused = paused
        self._save(transcript, from_start=True)
        if paused and transcript.saved_by_peer:  # after a short answer, the prompt may not be in the index yet
            asyncio.get_running_loop().call_later(_SAVE_SECONDS, self._save, transcript, True)

    async def _restore(self, job: Job, then: Command | None = None) -> None:
        await job.hash_in_slices(self._block_size)
        choice, answer = next(iter(job.choices.items()))
        tokens, hashes = job.prompt + answer, Transcript(job, choice, answer).hashes(self._block_size)
        # The last token's logits are needed, and for the prompt's log probabilities those of every token.
        reusable_tokens = len(tokens) - 1 if job.sampling.prompt_logprobs is None else 0
        await self._restorer.restore(job, tokens, hashes[: reusable_tokens // self._block_size], then)

    def _stop_restoring(self, job_id: str) -> None:
        if restoring := self._restoring.pop(job_id, None):
            restoring.cancel()

    def _save(self, transcript: Transcript, from_start: bool = False) -> None:
        if transcript.reused_tokens is not None:
            for saver in self._savers:
                saver.save(transcript, from_start)

    def _note_events(self, events: list[JobEvent]) -> list[JobEvent]:
        """Follows each job's answer. Returns the events, with each `Started` saying what came from the tiers."""
        for number, event in enumerate(events):
            if (transcript := self._transcripts.get(event.job_id)) is None:
                continue
            if isinstance(event, Token) and event.choice == transcript.choice:
                transcript.answer.append(event.token_id)
                if event.position == 0:
                    self._save(transcript)
            elif isinstance(event, Started):
                self._stop_restoring(event.job_id)
                transcript.reused_tokens = event.cached_tokens
                events[number] = self._with_restored(event, transcript)
        return events

    def _with_restored(self, started: Started, transcript: Transcript) -> Started:
        size, unclaimed = self._block_size, self._restorer.unclaimed
        cached = transcript.hashes(size)[: started.cached_tokens // size] if unclaimed else ()
        blocks = Counter(unclaimed.pop(block_hash, None) for block_hash in cached)
        return replace(started, from_host=size * blocks["host"], from_store=size * blocks["store"])

    def _note_cache_changes(self, changes: dict[bytes, bool]) -> None:
        self._announcer.note(changes)
        for saver in self._savers:
            saver.note_cache_changes(changes)
        if unclaimed := self._restorer.unclaimed:
            for block_hash, stored in changes.items():
                if not stored:
                    unclaimed.pop(block_hash, None)

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            for transcript in self._transcripts.values():
                self._save(transcript)

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(_PUBLISH_SECONDS)
            for tier in self.tiers:
                tier.speed_is_stale = tier.meter.idle_seconds > _STALE_SECONDS and self._is_slow(tier)
            self._publish()

    def _is_slow(self, tier: Tier) -> bool:
        computing = self._block_size * self._loop.engine.pace.rates.per_token
        return 0 < tier.meter.bytes_per_second * computing < self._pages.format.page_bytes

    def _publish(self) -> None:
        records = tuple(tier.record(self._pages.format_id) for tier in self.tiers)
        known = self._announcer.record.tiers
        if len(known) != len(records) or any(map(_differs_notably, known, records)):
            self._announcer.amend(tiers=records)


async def _keep_running(run: Callable[[], Awaitable[None]]) -> None:
    """Starts a tier's work again if it fails. The worker serves on without it, so nothing else would."""
    while True:
        try:
            await run()
        except Exception:
            logger.exception("a KV tier's background work failed, and starts again in %g s", _RESTART_SECONDS)
            await asyncio.sleep(_RESTART_SECONDS)


def _differs_notably(old: TierRecord, new: TierRecord) -> bool:
    has_new_speed = abs(new.bytes_per_second - old.bytes_per_second) > _NOTABLE_CHANGE * old.bytes_per_second
    return has_new_speed or replace(new, bytes_per_second=old.bytes_per_second) != old
