"""The life of one request: place it, turn its tokens into chunks, and place it again if a worker drops it."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Job, JobEvent, Token
from kvbaton_core.results import Chunk
from kvbaton_core.settings import PlacementMode, Settings
from router.insight.ledger import Ledger
from router.lifecycle.attempt import Attempt
from router.lifecycle.outbox import Outbox
from router.lifecycle.prefix_fetch import fetch_prefix
from router.lifecycle.timeline import Timeline
from router.processing.output import OutputProcessor
from router.processing.request import Request
from router.scheduling.booking import Booking
from router.scheduling.least_loaded import Candidate, Placement, place
from router.scheduling.placement import Room, find_room
from router.scheduling.retries import RetryState
from router.workers.connection import WorkerError, WorkerLostError
from router.workers.directory import PromptBlocks, WorkerDirectory

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_PROOF_STEPS = 4  # a request that kills workers as they decode still gains a token from each prefill


@dataclass(frozen=True, slots=True)
class RouterContext:
    """What all of a router's requests share."""

    settings: Settings
    directory: WorkerDirectory
    ledger: Ledger
    last_tries: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Last tries start one at a time, so that a request that kills workers does not take its neighbours with it."""


class Generation:
    def __init__(self, request: Request, answer: OutputProcessor, outbox: Outbox, surroundings: RouterContext) -> None:
        self.request = request
        self.answer = answer
        self._outbox = outbox
        self._surroundings = surroundings
        self._settings = surroundings.settings
        self._directory = surroundings.directory
        self.blocks = PromptBlocks(request.prompt, request.cache_root)
        self.timeline = Timeline(request)
        self._setbacks = RetryState(self._settings.max_tries)
        self._job_count = 0
        self._give_up_at: float | None = None

    def look_for_room(self, kept: Collection[str], overtakes: bool = False) -> Room:
        return find_room(self._directory, self._mode, self.request, self._candidates(), kept, overtakes)

    async def run(self, room: Room) -> None:
        """Returns when the answer is complete, or its reader has fallen too far behind."""
        while not self._ended:
            async with AsyncExitStack() as until_progress:
                if self._setbacks.on_last_try:
                    await self._wait_for_workers()  # so that those in line for the lock wait for a worker together
                    await until_progress.enter_async_context(self._surroundings.last_tries)
                if self._job_count:
                    room = await self._place_again()
                with self._attempt_on(room) as attempt:
                    if room.holder:
                        fetched = await fetch_prefix(self._directory, self.request, room.holder, room.workers[0])
                        self.timeline.fetched(fetched)
                    try:
                        await self._follow(attempt, until_progress)
                    except WorkerError as error:
                        if isinstance(error, WorkerLostError):  # a refusal's reason may quote the client
                            logger.warning("request %s: %s", self.request.id, error)
                        self._setbacks.note(error, had_job=attempt.started)

    @property
    def _ended(self) -> bool:
        return self.answer.finished or self._outbox.closed

    @property
    def _mode(self) -> PlacementMode:
        wanted = self._directory.pinned_mode or self._settings.placement
        return wanted if self._setbacks.may_split and not self.answer.token_count else "colocated"

    def _candidates(self) -> list[Candidate]:
        return self._directory.candidates(self.blocks, self.request.sampling.max_tokens)

    async def _wait_for_workers(self) -> list[Candidate]:
        """If the last worker has gone, it waits for a replacement."""
        limit = self._settings.recovery_seconds
        self._give_up_at = self._give_up_at or time.monotonic() + limit
        while True:
            found = self._candidates()
            if any(candidate.fits_answer for candidate in found):
                untried = [candidate for candidate in found if candidate.id not in self._setbacks.workers]
                return untried if any(candidate.fits_answer for candidate in untried) else found
            if time.monotonic() >= self._give_up_at:
                cause = f"; {self._setbacks.last}" if self._setbacks.last else ""
                message = f"no worker could take the request for {limit:g} s (recovery_seconds){cause}"
                raise KvbatonError(StatusCode.UNAVAILABLE, message)
            await asyncio.sleep(_POLL_SECONDS)

    async def _place_again(self) -> Room:
        """Having been admitted, it does not queue for room a second time."""
        request, candidates = self.request, await self._wait_for_workers()
        placement = place(request.sampling.max_tokens, candidates, self._mode)
        by_id = {candidate.id: candidate for candidate in candidates}
        return Room((by_id[placement.prefill], by_id[placement.decode]), reason="recovery")

    def _attempt_on(self, room: Room) -> Attempt:
        request, (prefill, decode) = self.request, room.booked_as
        job_id, self._job_count = f"{request.id}.{self._job_count}", self._job_count + 1
        job = Job(
            job_id, request.prompt, request.sampling, request.cache_root, self.answer.unfinished(), request.priority
        )
        return Attempt(
            job, Placement(prefill.id, decode.id, room.reason), Booking(self._directory, request, prefill, decode)
        )

    async def _follow(self, attempt: Attempt, until_progress: AsyncExitStack) -> None:
        if isinstance(self._setbacks.last, WorkerLostError):
            await attempt.check_workers()
        attempt.start()
        self._give_up_at = None
        self.timeline.placed(attempt.placement)
        self._surroundings.ledger.placed(self.request.id, attempt.placement)
        proven_at = self.answer.token_count + _PROOF_STEPS * len(self.answer.unfinished())
        async for events in attempt.events:
            self._handle(attempt, events)
            if self._ended:
                return
            if self._setbacks.last and self.answer.token_count >= proven_at:
                self._setbacks.note_progress()
                if not self._setbacks.on_last_try:
                    await until_progress.aclose()

    def _handle(self, attempt: Attempt, events: list[JobEvent]) -> None:
        for event in events:
            attempt.react(event)
            self.timeline.note(event)
            if isinstance(event, Token) and (chunk := self.answer.add(event)):
                if chunk.finish_reason and self.answer.finished:
                    self._finish(chunk)
                    return
                if chunk.finish_reason and not event.finish_reason:  # a stop string, which only the router sees
                    attempt.end_choice(event.choice)
                self._outbox.put(chunk)
        if attempt.awaiting_resume and self.answer.token_count:
            attempt.resume({choice: tokens[0] for choice, tokens in self.answer.unfinished().items()})

    def _finish(self, last: Chunk) -> None:
        usage = self.timeline.usage(self.answer.token_count)
        timings = self.timeline.timings(self.answer.token_count)
        self._surroundings.ledger.finished(usage, timings)
        self._outbox.put(replace(last, usage=usage, timings=timings))
