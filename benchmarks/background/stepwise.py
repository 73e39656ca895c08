"""A simulated cluster that plans every step with the real scheduler, behind the real queues and placement.

The planner's simulator skips over runs of steps that are alike, and so cannot pause a stream. Here the pools are fixed,
requests share no prefix, and links have no queue.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from kvbaton.planner.cost import attention_pairs
from kvbaton.planner.layout import WorkerKind
from kvbaton.planner.simulator.clock import Clock
from kvbaton.planner.simulator.worker import metered_rates
from kvbaton.workloads.outcome import Outcome
from kvbaton.workloads.shapes import Lengths
from kvbaton.workloads.workload import Request, Targets
from kvbaton_core.engine.scheduler import Sample, Scheduler, StepPlan
from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Job, Priority, Sampling, Token
from kvbaton_core.rates import Pace
from kvbaton_core.registry.interface import Role, WorkerRecord
from router.scheduling.background import try_place_background
from router.scheduling.interface import Candidate, Placement
from router.scheduling.load import Booking, ClusterLoad, WorkerLoad
from router.scheduling.queue import QueueEntry, RequestQueue

_GAP_GROWTH, _QUEUE_SECONDS = 2, 60  # the defaults
_PAGE_TOKENS = 64  # larger than an engine's, since each page takes time to simulate
_RETRY_SECONDS = 1
_TOKEN = Sample(0)


class Batch(NamedTuple):
    """An endless supply of work: each client asks again as soon as it is answered."""

    prompt: Lengths
    answer: Lengths
    clients: int
    priority: Priority = Priority.BACKGROUND


@dataclass(eq=False, slots=True)
class _Worker(WorkerLoad):
    scheduler: Scheduler
    commands: list[Callable[[], object]] = field(default_factory=list)
    busy: bool = False


@dataclass(eq=False, slots=True)
class _Flight:
    prompt: list[int]
    sampling: Sampling
    priority: Priority
    outcome: Outcome | None
    """None for one of the batch."""
    choice_count: int = 1
    job: Job = field(init=False)
    booking: Booking[_Worker] = field(init=False)


class StepwiseCluster:
    def __init__(self, kind: WorkerKind, roles: Sequence[Role], targets: Targets, batch: Batch, seconds: float) -> None:
        """The batch goes on for `seconds`."""
        self.outcomes: list[Outcome] = []
        self.batch_tokens = 0
        self._kind = kind
        self._clock = Clock()
        workers = [self._worker(f"{role}-{number}", role, targets) for number, role in enumerate(roles)]
        self._load = ClusterLoad({each.record.id: each for each in workers}, "auto", targets.ttft, targets.tpot)
        self._queue = RequestQueue(self._load, self._clock)
        self._background_queue = RequestQueue(self._load, self._clock, try_place_background)
        self._load.on_release = self._wake_queues
        self._flights: dict[str, _Flight] = {}
        self._job_ids = map(str, count())
        self._batch, self._batch_ends_at = batch, seconds
        self._random = random.Random(0)

    def run(self, requests: Sequence[Request]) -> None:
        for _ in range(self._batch.clients):
            self._ask_for_batch()
        for request in requests:
            self._clock.call_at(request.at, self._arrive, request)
        self._clock.run()

    def _worker(self, name: str, role: Role, targets: Targets) -> _Worker:
        kind, rates = self._kind, metered_rates(self._kind)
        scheduler = Scheduler(kind.kv_tokens // _PAGE_TOKENS, _PAGE_TOKENS, kind.step_tokens, lambda *pages: None)
        scheduler.pace = Pace(rates, _GAP_GROWTH, targets.tpot)
        pages = kind.kv_tokens // kind.kv_format.block_size
        record = WorkerRecord(
            *(name, role, "", "", "", 0, "", kind.kv_format, pages, kind.context, kind.step_tokens),
            link_bytes_per_second=kind.link.bytes_per_second,
            step_cost=rates,
            gap_growth=_GAP_GROWTH,
        )
        return _Worker(scheduler, record=record)

    # The router

    def _wake_queues(self) -> None:
        self._queue.wake()
        self._background_queue.wake()

    def _arrive(self, request: Request) -> None:
        self.outcomes.append(outcome := Outcome(request.at, request.input_tokens, request.output_tokens))
        self._submit(_Flight([0] * request.input_tokens, Sampling(request.output_tokens), Priority.NORMAL, outcome))

    def _ask_for_batch(self) -> None:
        if self._clock.now < self._batch_ends_at:
            prompt, answer = self._batch.prompt.draw(self._random), self._batch.answer.draw(self._random)
            self._submit(_Flight([0] * prompt, Sampling(answer), self._batch.priority, None))

    def _submit(self, flight: _Flight) -> None:
        queue = self._background_queue if flight.priority is Priority.BACKGROUND else self._queue
        tenant, candidates = "interactive" if flight.outcome else "batch", partial(self._candidates, len(flight.prompt))
        queue.submit(QueueEntry(flight, tenant, _QUEUE_SECONDS, candidates, partial(self._start, flight)))

    def _candidates(self, length: int) -> list[Candidate]:
        return [
            Candidate(name, each.record.role, self._kind.kv_format, length, each.prefill_load, each.decode_load)
            for name, each in self._load.workers.items()
        ]

    def _start(self, flight: _Flight, booking: Booking[_Worker] | Exception) -> None:
        if isinstance(booking, Exception):
            if not isinstance(booking, KvbatonError):
                raise booking
            if flight.outcome:
                flight.outcome.error = str(booking)
            else:
                self._clock.call_later(_RETRY_SECONDS, self._ask_for_batch)
            return
        job_id, worker = next(self._job_ids), booking.prefill
        flight.booking, self._flights[job_id] = booking, flight
        flight.job = Job(job_id, flight.prompt, flight.sampling, job_id.encode(), priority=flight.priority)
        self._command(worker, partial(worker.scheduler.add, flight.job, prefill_only=booking.placement.is_split))

    def _reserve(self, flight: _Flight) -> None:
        """Reserves the pages for a hand-off. One that is refused runs colocated on its decode worker."""
        booking = flight.booking
        if booking.decode.scheduler.reserve(flight.job) is None:
            del self._flights[flight.job.id]
            self._command(booking.prefill, partial(booking.prefill.scheduler.abort, flight.job.id))
            booking.release()
            self._start(
                flight, Booking(self._load, flight, Placement(booking.placement.decode, booking.placement.decode))
            )

    def _on_token(self, flight: _Flight, token: Token) -> None:
        now, kind = self._clock.now, self._kind
        flight.booking.note_token(token.position)
        if not flight.outcome:
            self.batch_tokens += (1 if token.position else 1 + len(flight.prompt)) * (now < self._batch_ends_at)
        elif token.position:
            flight.outcome.streaming = now - flight.outcome.at - flight.outcome.ttft
        else:
            flight.outcome.ttft = now - flight.outcome.at
        if token.finish_reason:
            del self._flights[token.job_id]
            flight.booking.release()
            if not flight.outcome:
                self._ask_for_batch()
        elif flight.booking.placement.is_split and not token.position:
            last_chunk = min(len(flight.prompt), kind.step_tokens) * kind.kv_bytes_per_token
            handed_over = partial(self._command, flight.booking.decode, partial(self._resume, flight, flight.job))
            self._clock.call_later(kind.link.latency + last_chunk / kind.link.bytes_per_second, handed_over)

    def _resume(self, flight: _Flight, job: Job) -> None:
        source, scheduler = flight.booking.prefill, flight.booking.decode.scheduler
        if reservation := scheduler.reservation(job.id):
            scheduler.advance(reservation, len(job.prompt))
            scheduler.resume(job.id, {0: 0})
            self._command(source, partial(source.scheduler.abort, job.id))

    # The workers

    def _command(self, worker: _Worker, command: Callable[[], object]) -> None:
        """Runs the command between the worker's steps."""
        worker.commands.append(command)
        if not worker.busy:
            worker.busy = True
            self._clock.call_at(self._clock.now, self._begin_step, worker)

    def _begin_step(self, worker: _Worker) -> None:
        while worker.commands:
            worker.commands.pop(0)()
        plan = worker.scheduler.schedule()
        worker.busy = bool(plan.work)
        if plan.work:
            self._clock.call_at(self._clock.now + self._seconds(plan), partial(self._end_step, worker), plan)
        for started in plan.started:
            if (flight := self._flights[started.job_id]).booking.placement.is_split:
                self._command(flight.booking.decode, partial(self._reserve, flight))

    def _end_step(self, worker: _Worker, plan: StepPlan) -> None:
        for event in worker.scheduler.update(plan, {work.sequence: _TOKEN for work in plan.work}):
            if isinstance(event, Token) and (flight := self._flights.get(event.job_id)):
                self._on_token(flight, event)
        worker.scheduler.pool.take_changes()
        self._begin_step(worker)

    def _seconds(self, plan: StepPlan) -> float:
        chunks = [work for work in plan.work if work.sequence.pending > 1]
        contexts = [work.sequence.computed for work in plan.work if work.sequence.pending == 1]
        pairs = sum(attention_pairs(work.sequence.computed, work.count) for work in chunks)
        return self._kind.cost.seconds(sum(work.count for work in chunks), pairs, len(contexts), sum(contexts))
