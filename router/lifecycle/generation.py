"""The life of one request: queue it, turn its tokens into chunks, and place it again if a worker drops it."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from itertools import islice

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.jobs import Job, JobEvent, Priority, PromptLogprobs, Sampling, Token
from kvbaton_core.results import Chunk, Usage
from kvbaton_core.rpc.wire import pack_job
from kvbaton_core.stubs.worker_pb2 import Command
from router.insight.history import History
from router.insight.record import Outcome, Record, name_prefixes
from router.lifecycle.attempt import Attempt
from router.lifecycle.outbox import Outbox
from router.lifecycle.prefix_fetch import fetch_prefix
from router.lifecycle.resume import Resumable, characters_in, model_changed
from router.lifecycle.served_model import ServedModel
from router.lifecycle.timeline import Timeline
from router.processing.output import OutputProcessor
from router.processing.request import Request, Resume
from router.scheduling.adapters import prefer_warm
from router.scheduling.interface import Candidate
from router.scheduling.least_loaded import least_loaded
from router.scheduling.load import Booking
from router.scheduling.queue import QueueEntry
from router.scheduling.retries import RetryState, WorkerError, WorkerLostError
from router.workers.state import PromptBlocks, WorkerState, candidates_for, scoring_candidates

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_REPLAYED_AT_ONCE = 128  # tokens, in one turn of the event loop
_PROGRESS_TOKENS = 4  # for each choice; more than 1, since even a request that kills workers gets one per prefill


class Generation:
    def __init__(
        self, request: Request, model: ServedModel, history: History, outbox: Outbox, adapter_name: str = ""
    ) -> None:
        self.request = request
        self._adapter_name = adapter_name
        self._model = model
        self._history = history
        self._outbox = outbox
        self._output = OutputProcessor(request, model.validator.tokenizer.backend)
        self._blocks = PromptBlocks(request.prompt, request.cache_root, request.images)
        self._timeline = Timeline(request)
        self._retries = RetryState(model.settings.max_tries, model.settings.recovery_seconds, model.clock)
        self._job_count = 0
        self._is_resumed = False
        self._carry_on_at = ""
        """The worker that has the request's KV, if the router ended its job only to start another."""

    def note_load(self, seconds: float) -> None:
        self._timeline.note_load(seconds)

    async def replay(self, resume: Resume, signed: Resumable) -> None:
        """Rebuilds what an earlier router knew, from the tokens that it sent: text held back, open calls and all."""
        output, characters = self._output, 0
        self._is_resumed = True
        self._timeline.resumed(len(resume.token_ids), signed.cached_tokens)
        output.unscored -= signed.scored_tokens
        unsent: list[Chunk] = []  # a call may break within the end of thinking, which the router writes
        received = zip(resume.choices, resume.token_ids, strict=True)
        while part := list(islice(received, _REPLAYED_AT_ONCE)):
            async with self._model.replaying:
                for choice, token_id in part:
                    if not (unsent := unsent or output.replay(choice, token_id)):
                        raise model_changed()
                    characters += characters_in(unsent.pop(0))
                await asyncio.sleep(0)
        if characters != signed.characters:
            raise model_changed()
        if output.finished and not unsent:
            raise invalid("the answer is complete: its last chunk, which has usage, leaves nothing to resume", "resume")
        self._send(unsent)

    async def run(self, tenant: str, queue_timeout: float, was_admitted: bool = False) -> None:
        """Makes attempts until the answer is complete, or its client has fallen too far behind.

        A resumed answer is placed as a moved one is. Unless it `was_admitted`, it first waits for its turn.
        """
        if self.request.priority is not Priority.BACKGROUND:
            waiting = self._timeline.seconds_without_token
            self._history.note_start(self.request.job_prefix, tenant, self._model.load.ttft, waiting, self._model.name)
        if self._output.unscored:
            self._check_scoring()
        if not was_admitted:
            with await self.admit(tenant, queue_timeout) as booking:
                if not self._is_resumed:
                    await self._attempt(booking)
        while not self._ended:
            async with AsyncExitStack() as last_try_lock:
                if self._retries.on_last_try:
                    await self._wait_for_workers()  # before the lock, so that those behind it wait for one together
                    await last_try_lock.enter_async_context(self._model.last_tries[self.request.priority])
                candidates = await self._wait_for_workers()
                candidates = [
                    each for each in candidates if each.id == self._carry_on_at and each.fits_answer
                ] or candidates
                unfinished = self._output.unfinished().values()
                generated = [len(tokens) for tokens in unfinished] if self._output.token_count else []
                with self._retries.place_again(self._model.load, self.request, candidates, generated) as booking:
                    await self._attempt(booking, last_try_lock)

    async def admit(self, tenant: str, queue_timeout: float) -> Booking[WorkerState]:
        """Waits in the queue, and returns the request's booking. Raises `KvbatonError` if it is refused."""
        result: asyncio.Future[Booking[WorkerState] | Exception] = asyncio.Future()
        priority = self.request.priority
        queue, weight = self._model.queue_for(priority), self._model.weight_of(tenant, priority)
        prefetch = None if priority is Priority.BACKGROUND else self._prefetch  # it would evict others' prefixes
        entry = QueueEntry(self.request, tenant, queue_timeout, self._candidates, result.set_result, prefetch, weight)
        if self.request.adapter:
            entry.prefer = partial(prefer_warm, self._model.load, self.request.adapter)
        if self.request.adapter or self.request.images:
            entry.is_stranded = self._is_stranded
        queue.submit(entry)
        try:
            outcome = await asyncio.shield(result)  # so that a booking made as this is cancelled can be released
        except asyncio.CancelledError:
            if not result.done():
                queue.cancel(entry)
            elif isinstance(unused := result.result(), Booking):
                unused.release()
            raise
        finally:
            self._timeline.admission_ms, self._timeline.waited_for = entry.waited_seconds * 1000, entry.waited_for
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def usage(self, is_decision: bool) -> Usage:
        """Returns the whole answer's usage so far. A decision's token is no output."""
        return self._timeline.usage(0 if is_decision else self._output.token_count)

    def record(self, error: KvbatonError | None) -> Record:
        """Returns what is kept of the request, which has ended."""
        seconds = time.monotonic() - self.request.arrived_at
        could_use_cache = self.request.sampling.prompt_logprobs is None  # or the doctor would see lost hits
        prefixes, later_prefixes = name_prefixes(self._blocks) if could_use_cache else ("", "")
        return Record(
            id=self.request.id,
            arrived_at=time.time() - seconds,
            router=self._history.router_id,
            outcome=self._outcome(error),
            error=error.code.name.lower() if error else "",
            choices=self.request.choice_count,
            total_ms=seconds * 1000,
            admission_ms=self._timeline.admission_ms,
            waited_for=self._timeline.waited_for,
            timings=self._timeline.timings(self._output.token_count),
            prefixes=prefixes,
            later_prefixes=later_prefixes,
            priority=self.request.priority,
            model=self._model.name,
            adapter=self._adapter_name,
        )

    def _outcome(self, error: KvbatonError | None) -> Outcome:
        if not error:  # unless it finished, the client left or read too slowly
            return "ok" if self._output.finished else "cancelled"
        is_refusal = error.code in (StatusCode.RESOURCE_EXHAUSTED, StatusCode.INVALID_ARGUMENT)
        return "refused" if is_refusal and not (self._job_count and self._output.token_count) else "failed"

    @property
    def _ended(self) -> bool:
        return self._output.finished or self._outbox.closed

    def _candidates(self) -> list[Candidate]:
        find = scoring_candidates if self._output.unscored else candidates_for
        workers = self._able_workers()
        if self.request.priority is Priority.BACKGROUND:
            workers = [worker for worker in workers if worker.connection.pauses_background] or workers
        return find(self._blocks, self.request.sampling.max_tokens, workers)

    def _able_workers(self) -> list[WorkerState]:
        """Returns the workers that have the request's adapter and take its images. Raises if the adapter has gone."""
        workers = self._model.directory.usable()
        if self.request.adapter:
            workers = self._model.directory.adapters.holders(self._adapter_name, self.request.adapter, workers)
        if self.request.images:
            workers = [worker for worker in workers if worker.connection.takes_images]
        return workers

    def _is_stranded(self) -> bool:
        tokens = len(self.request.prompt) + self.request.sampling.max_tokens
        try:
            return all(worker.record.context < tokens for worker in self._able_workers())
        except KvbatonError:  # which the queue gives to the request, when it tries to place it
            return False

    def _prefetch(self) -> None:
        """Has the worker that is likeliest to get the request restore its prefix, while it waits in the queue."""
        request, directory = self.request, self._model.directory
        candidates = self._candidates() if directory.tiers else []
        if any(each.fits_answer for each in candidates):
            if request.adapter:
                candidates = prefer_warm(self._model.load, request.adapter, candidates)
            likeliest = least_loaded(request.sampling.max_tokens, candidates, self._model.load.mode).prefill
            if likeliest.saved_tokens:
                job = Job(f"{request.job_prefix}.prefetch", request.prompt, Sampling(1), request.cache_root)
                images = tuple(replace(image, data=b"") for image in request.images)  # a restore needs only hashes
                job = replace(job, adapter=request.adapter, images=images)
                directory.workers[likeliest.id].connection.send(Command(prefetch=pack_job(job)))

    def _check_scoring(self) -> None:
        workers = self._model.directory.usable()
        if workers and not any(worker.connection.scores_prompts for worker in workers):
            message = "the workers run an older release, which gives no prompt log probabilities; finish the rollout"
            raise KvbatonError(StatusCode.UNAVAILABLE, message)

    async def _wait_for_workers(self) -> list[Candidate]:
        """Returns the candidates once one fits the request. If the last worker has gone, that is its replacement."""
        while True:
            if self._model.on_demand and not self._model.directory.usable():  # it went idle just as the request came
                self.note_load(await self._model.wait_until_loaded())
            if self._retries.check_workers(candidates := self._candidates()):
                return candidates
            await asyncio.sleep(_POLL_SECONDS)

    async def _attempt(self, booking: Booking[WorkerState], last_try_lock: AsyncExitStack | None = None) -> None:
        """Runs the request on the booked workers, until it ends or one of them drops it."""
        request, unfinished = self.request, self._output.unfinished()
        unstarted = {choice: tokens for choice, tokens in unfinished.items() if not tokens}
        # A job starts all of its choices or none, so those that a broken call left behind first get one of their own.
        catches_up = 0 < len(unstarted) < len(unfinished)
        unfinished = unstarted if catches_up else unfinished
        job_id, self._job_count = f"{request.job_prefix}.{self._job_count}", self._job_count + 1
        sampling = request.sampling
        if sampling.prompt_logprobs is not None and not self._output.unscored:  # it may use the cache again
            sampling = replace(sampling, prompt_logprobs=None)
        job = Job(
            job_id,
            request.prompt,
            sampling,
            request.cache_root,
            unfinished,
            request.priority,
            request.keep_seconds,
            request.adapter,
            request.images,
        )
        progress_at = self._output.token_count + _PROGRESS_TOKENS * len(unfinished)
        has_moved, self._carry_on_at = booking.placement.decode.id != self._carry_on_at, ""
        with Attempt(job, booking) as attempt:
            await fetch_prefix(self._model.load, request, booking.placement, self._timeline)
            try:
                if isinstance(self._retries.last_error, WorkerLostError):
                    await attempt.check_workers()
                attempt.start()
                if has_moved:
                    self._timeline.placed(attempt.placement)
                    self._history.note_placement(request.id, attempt.placement)
                    self._model.directory.note_placement(self._blocks, {booking.prefill, booking.decode})
                async for events in attempt.events:
                    self._handle(attempt, events)
                    if catches_up and all(self._output.unfinished().values()):
                        self._carry_on_at = attempt.placement.decode.id
                    if self._ended or self._carry_on_at:
                        return
                    if self._retries.last_error and self._output.token_count >= progress_at:
                        self._retries.note_progress()
                        if last_try_lock and not self._retries.on_last_try:
                            await last_try_lock.aclose()
            except WorkerError as error:
                if isinstance(error, WorkerLostError):  # a refusal's reason may quote the client
                    logger.warning("request %s: %s", request.id, error)
                self._retries.note_failure(error, had_job=attempt.started)

    def _handle(self, attempt: Attempt, events: list[JobEvent]) -> None:
        for event in events:
            attempt.react(event)
            self._timeline.note(event)
            if isinstance(event, PromptLogprobs):
                for part in self._output.add_prompt_logprobs(event):
                    self._outbox.put(replace(part, priority=self._timeline.named_priority))
            elif isinstance(event, Token) and (chunk := self._output.add(event)):
                if chunk.finish_reason and not (event.finish_reason or self._output.finished):
                    attempt.end_choice(event.choice)  # at a stop string, which only the router sees
                attempt.called_a_tool |= chunk.finish_reason == "tool_calls"
                if self._output.token_count == 1:
                    chunk = self._timeline.add_to_first(chunk)
                chunks = [chunk]
                if self.request.markup.thinking_budget and (written := self._output.end_thinking(event.choice)):
                    # A new job from these tokens costs one step, where a grammar that counted would slow every step.
                    chunks, self._carry_on_at = [chunk, *written], attempt.placement.decode.id
                self._send(chunks)
                if self._output.finished or self._carry_on_at:
                    return
        if attempt.awaiting_resume and self._output.token_count:
            attempt.resume({choice: tokens[0] for choice, tokens in self._output.unfinished().items()})

    def _send(self, chunks: list[Chunk]) -> None:
        if self._output.finished:
            chunks[-1] = self._timeline.add_to(chunks[-1], self._output.token_count)
        for chunk in chunks:
            self._outbox.put(chunk)
