"""The life of one request: place it, turn its tokens into chunks, and place it again if a worker drops it."""

import logging
from dataclasses import replace

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.jobs import Job, JobEvent, Token
from kvbaton_core.mailbox import Mailbox
from kvbaton_core.results import Chunk
from kvbaton_core.settings import PlacementMode
from router.answer import Answer
from router.attempt import Attempt
from router.ledger import Ledger
from router.link import WorkerError
from router.placement import place
from router.request import Request
from router.timeline import Timeline
from router.view import ClusterView

logger = logging.getLogger(__name__)
_MAX_ATTEMPTS = 5
_SPLIT_ATTEMPTS = 2  # a whole request can wait in a queue for pages, which a split one cannot
_UNREAD_CHUNKS = 16_384


class Generation:
    def __init__(self, request: Request, answer: Answer, view: ClusterView, ledger: Ledger) -> None:
        self.chunks: Mailbox[Chunk] = Mailbox(_UNREAD_CHUNKS)
        self._request = request
        self._answer = answer
        self._view = view
        self._ledger = ledger
        self._timeline = Timeline(request)
        self._dropped_by: set[str] = set()

    async def run(self, mode: PlacementMode) -> None:
        """Returns when the answer is complete, or its reader has fallen too far behind."""
        for number in range(_MAX_ATTEMPTS):
            may_split = number < _SPLIT_ATTEMPTS and self._answer.token_count == 0
            try:
                with self._place(number, mode if may_split else "colocated") as attempt:
                    async for events in attempt.events:
                        self._handle(attempt, events)
                        if self._answer.finished or self.chunks.closed:
                            return
            except WorkerError as error:
                logger.info("request %s: %s", self._request.id, error)
                self._dropped_by.add(error.worker_id)
                last_error = error
        if last_error.unsupported:
            raise invalid(last_error.reason)
        raise KvbatonError(StatusCode.UNAVAILABLE, f"gave up after {_MAX_ATTEMPTS} placements; {last_error}")

    def _place(self, number: int, mode: PlacementMode) -> Attempt:
        request, max_tokens = self._request, self._request.sampling.max_tokens
        candidates = self._view.candidates(request.prompt, request.cache_root, max_tokens)
        untried = [candidate for candidate in candidates if candidate.id not in self._dropped_by]
        eligible = untried if any(candidate.fits_answer for candidate in untried) else candidates
        placement = place(len(request.prompt), max_tokens, eligible, mode)
        self._timeline.placed(placement)
        self._ledger.placed(request.id, placement)
        job = Job(
            f"{request.id}.{number}", request.prompt, request.sampling, request.cache_root, self._answer.unfinished()
        )
        uncached = next(candidate.uncached_tokens for candidate in candidates if candidate.id == placement.prefill)
        return Attempt(job, self._view.members[placement.prefill], self._view.members[placement.decode], uncached)

    def _handle(self, attempt: Attempt, events: list[JobEvent]) -> None:
        for event in events:
            attempt.react(event)
            self._timeline.note(event)
            if isinstance(event, Token) and (chunk := self._answer.add(event)):
                if chunk.finish_reason and self._answer.finished:
                    self._finish(chunk)
                    return
                if chunk.finish_reason and not event.finish_reason:  # a stop string, which only the router sees
                    attempt.end_choice(event.choice)
                self.chunks.put([chunk])
        if attempt.awaiting_resume and self._answer.token_count:
            attempt.resume({choice: tokens[0] for choice, tokens in self._answer.unfinished().items()})

    def _finish(self, last: Chunk) -> None:
        usage = self._timeline.usage(self._answer.token_count)
        timings = self._timeline.timings(self._answer.token_count)
        self._ledger.finished(usage, timings)
        self.chunks.put([replace(last, usage=usage, timings=timings)])
