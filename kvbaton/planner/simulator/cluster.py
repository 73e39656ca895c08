"""The simulated router and links: a request's life, from the queue to its last token."""

import gc
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.clock import Clock
from kvbaton.planner.simulator.page_names import PageNamer
from kvbaton.planner.simulator.scheduler import BlankJob, blank_tokens
from kvbaton.planner.simulator.supervisor import Supervisor
from kvbaton.planner.simulator.view import Member, View
from kvbaton.planner.simulator.worker import Worker
from kvbaton.workloads.outcome import Outcome
from kvbaton.workloads.workload import Request, Targets
from kvbaton_core.jobs import Sampling
from kvbaton_core.registry.interface import Role, WorkerRecord
from kvbaton_core.settings import Settings
from router.scheduling.booking import Booking
from router.scheduling.least_loaded import Candidate, place
from router.scheduling.placement import find_room

TOO_LONG = "longer than a worker's context"
_SPLIT_TRIES = 2
_FETCH_STEPS = 2  # on each side: one to wait for, and one to take part in
_PAGES_IN_A_REQUEST = 16  # at least, on average
_USUAL_TARGETS = Targets(Settings.model_fields["ttft"].default, Settings.model_fields["tpot"].default)


@dataclass(frozen=True, slots=True)
class Options:
    block_tokens: float | None = None
    """As the workload has it."""
    concurrency: int | None = None
    """If set, that many clients each send their next request when their last one ends."""
    queue_seconds: float | None = 60
    """The longest wait in the router's queue. With None there is no such queue, as in front of a bare engine."""
    exact_pages: bool = False
    """Otherwise long requests get larger pages than the engine's, since each page takes time to simulate."""
    targets: Targets = _USUAL_TARGETS
    """Those in the cluster's settings."""
    round_robin: bool = False
    """A baseline: the workers of each pool take requests in turn, whatever their caches and queues hold."""


@dataclass(frozen=True, slots=True)
class PoolUse:
    """Shares of the time in which requests came, or of the pages, averaged over a pool's workers."""

    busy: float
    link_busy: float
    most_pages: float


@dataclass(frozen=True, slots=True)
class Run:
    outcomes: list[Outcome]
    pools: dict[Role, PoolUse]
    preemptions: int
    most_streams: int
    """On one worker."""
    most_open: int
    moves: int = 0
    """Of workers from one pool to the other."""


@dataclass(eq=False, slots=True)
class _Flight:
    """Its first three fields are the request's `Shape`."""

    prompt: list[int]
    sampling: Sampling
    choice_count: int
    outcome: Outcome
    page_names: list[Any]
    job: BlankJob = field(init=False)
    booking: Booking[Member] = field(init=False)
    source: Member = field(init=False)
    target: Member = field(init=False)
    refused_by: tuple[str, ...] = ()
    started_at: float | None = None
    first_token_at: float = 0.0
    generated: int = 0
    shipped: int = 0
    kv_arrives_at: float = 0.0


def simulate(layout: Layout, requests: Sequence[Request], options: Options | None = None) -> Run:
    options = options or Options()
    block_size = layout.decode_kind.kv_format.block_size
    if options.exact_pages:
        return _Cluster(layout, requests, options, block_size).run()
    mean_tokens = sum(request.input_tokens + request.output_tokens for request in requests) / len(requests)
    if not options.block_tokens:  # with no cache, the size of a page matters only once pages run short
        with suppress(_ShortOfPagesError):
            return _Cluster(layout, requests, options, _page_tokens(layout, mean_tokens), roomy=True).run()
    return _Cluster(layout, requests, options, _page_tokens(layout, mean_tokens / _PAGES_IN_A_REQUEST)).run()


class _ShortOfPagesError(Exception):
    pass


class _Cluster:
    def __init__(
        self, layout: Layout, requests: Sequence[Request], options: Options, page_tokens: int, roomy: bool = False
    ) -> None:
        self._roomy = roomy
        self._layout = layout
        self._requests = requests
        self._options = options
        self._clock = Clock()
        self._page_tokens = page_tokens
        members = [self._member("prefill", number) for number in range(layout.prefill)]
        members += [self._member("decode", number) for number in range(layout.decode)]
        by_id, targets = {member.record.id: member for member in members}, options.targets
        self._supervisor = Supervisor(members, self._clock)
        self._page_namer = PageNamer(options.block_tokens, page_tokens)
        demand = self._supervisor.demand if layout.moves_roles else None
        self._view = View(by_id, page_tokens, self._on_room, targets.ttft, targets.tpot, demand)
        self._context = members[-1].record.context
        self._crowded = len(members) > 1 and any(layout.prefill_kind.crowding + layout.decode_kind.crowding)
        self.crowd = 0.0
        self._queue: deque[_Flight] = deque()
        self._flights: dict[str, _Flight] = {}
        self._outcomes: list[Outcome] = []
        self._samplings: dict[int, Sampling] = {}
        self._busy_workers = self._job_count = self._open = self._most_open = 0
        self._stirred = False
        self._pools: dict[Role, PoolUse] = {}

    def run(self) -> Run:
        for _ in range(self._options.concurrency or 1):
            self._clock.call_at(0 if self._options.concurrency else self._requests[0].at, self._arrive, None)
        if self._layout.moves_roles:
            self._supervisor.watch(lambda: len(self._outcomes) < len(self._requests))
        collecting = gc.isenabled()
        gc.disable()  # a run leaves no cycles behind as it goes, and looking for them slows it
        try:
            self._clock.run()
        finally:
            if collecting:
                gc.enable()
        assert not self._open, "requests were left unfinished"
        workers = [member.worker for member in self._view.usable()]
        preemptions = sum(worker.scheduler.stats().preemptions for worker in workers)
        most_streams = max(each.most_streams for each in workers)
        return Run(self._outcomes, self._pools, preemptions, most_streams, self._most_open, self._supervisor.moves)

    def _member(self, role: Role, number: int) -> Member:
        kind = self._layout.prefill_kind if role == "prefill" else self._layout.decode_kind
        worker = Worker(kind, self._page_tokens, self._clock, self, self._roomy)
        worker.scheduler.pace.tpot = self._options.targets.tpot
        tokens = kind.kv_tokens if self._roomy else worker.scheduler.pool.size * self._page_tokens
        pages, context = tokens // kind.kv_format.block_size, min(kind.max_context, tokens)
        record = WorkerRecord(
            *(f"{role}-{number}", role, "", "", "", 0, "", kind.kv_format, pages, context, kind.step_tokens),
            link_bytes_per_second=kind.link.bytes_per_second,
            step_cost=worker.scheduler.pace.rates,
            gap_growth=kind.gap_growth,
        )
        return Member(worker, record=record)

    # The router

    def _arrive(self, _: None) -> None:
        if (number := len(self._outcomes)) == len(self._requests):
            return
        request = self._requests[number]
        outcome = Outcome(self._clock.now, request.input_tokens, request.output_tokens)
        self._outcomes.append(outcome)
        self._open += 1
        self._most_open = max(self._most_open, self._open)
        if number + 1 == len(self._requests):
            self._note_pool_use()
        elif not self._options.concurrency:
            self._clock.call_at(self._requests[number + 1].at, self._arrive, None)
        if request.input_tokens + request.output_tokens > self._context:
            self._end(outcome, TOO_LONG)
            return
        if (sampling := self._samplings.get(request.output_tokens)) is None:
            sampling = self._samplings[request.output_tokens] = Sampling(request.output_tokens)
        page_names = self._page_namer.names(request)
        self._queue.append(_Flight(blank_tokens(request.input_tokens), sampling, 1, outcome, page_names))
        if len(self._queue) == 1:
            self._admit(None)

    def _on_room(self) -> None:
        if self._queue and not self._stirred:
            self._stirred = True
            self._clock.call_at(self._clock.now, self._admit, None)

    def _admit(self, _: None) -> None:
        self._stirred, patience = False, self._options.queue_seconds
        while self._queue:
            flight = self._queue[0]
            if patience is not None and self._clock.now - flight.outcome.at > patience:
                self._end(self._queue.popleft().outcome, "refused after waiting in the router's queue")
            elif self._options.round_robin:
                self._start(self._queue.popleft(), *self._next_in_turn(flight))
            elif patience is None:
                self._place(self._queue.popleft())
            elif (room := find_room(self._view, self._layout.placement, flight, self._candidates(flight))).workers:
                self._start(self._queue.popleft(), *room.booked_as, holder=room.holder)
            else:
                return

    def _candidates(self, flight: _Flight) -> list[Candidate]:
        return self._view.candidates(len(flight.prompt), flight.sampling.max_tokens, flight.page_names)

    def _next_in_turn(self, flight: _Flight) -> tuple[Candidate, Candidate]:
        candidates, turn = self._candidates(flight), self._job_count
        writers = [each for each in candidates if each.role == "decode"]
        readers = [each for each in candidates if each.role == "prefill"] or writers
        reader = readers[turn % len(readers)]
        return reader, writers[turn % len(writers)] if flight.sampling.max_tokens > 1 else reader

    def _place(self, flight: _Flight) -> None:
        """Without asking for room, as after a refusal."""
        candidates = self._candidates(flight)
        untried = [candidate for candidate in candidates if candidate.id not in flight.refused_by]
        candidates = untried if any(candidate.fits_answer for candidate in untried) else candidates
        mode = self._layout.placement if len(flight.refused_by) < _SPLIT_TRIES else "colocated"
        placement, members = place(flight.sampling.max_tokens, candidates, mode), self._view.workers
        self._start(flight, members[placement.prefill].candidate, members[placement.decode].candidate)

    def _start(self, flight: _Flight, reader: Candidate, writer: Candidate, holder: Candidate | None = None) -> None:
        flight.booking = Booking(self._view, flight, reader, writer)
        flight.source, flight.target = self._view.workers[reader.id], self._view.workers[writer.id]
        flight.outcome.split = reader.id != writer.id
        self._job_count += 1
        flight.job = BlankJob(str(self._job_count), flight.prompt, flight.sampling, page_names=flight.page_names)
        self._flights[flight.job.id] = flight
        if holder:
            self._fetch_prefix(flight, self._view.workers[holder.id], len(flight.prompt) - holder.uncached_tokens)
        else:
            flight.source.worker.add(flight.job, prefill_only=flight.outcome.split)

    def _fetch_prefix(self, flight: _Flight, holder: Member, tokens: int) -> None:
        reader, now = flight.source, self._clock.now
        fetch = BlankJob(f"{flight.job.id}.fetch", blank_tokens(tokens), flight.sampling, page_names=flight.page_names)

        def start(fetched: bool) -> None:
            if fetched:
                reader.worker.keep(fetch.id)
            reader.worker.add(flight.job, prefill_only=flight.outcome.split)

        if (held := reader.worker.reserve(fetch)) is None:
            start(fetched=False)
        else:
            steps = _FETCH_STEPS * (holder.worker.step_seconds + reader.worker.step_seconds)
            self._clock.call_at(steps + max(each.carry(tokens - held, now) for each in (holder, reader)), start, True)

    def _end(self, outcome: Outcome, error: str = "") -> None:
        outcome.error = error
        self._open -= 1
        if self._options.concurrency:
            self._clock.call_at(self._clock.now, self._arrive, None)

    def _note_pool_use(self) -> None:
        seconds = max(self._clock.now - self._outcomes[0].at, 1e-9)
        for role in {member.record.role for member in self._view.usable()}:
            pool = [member for member in self._view.usable() if member.record.role == role]
            self._pools[role] = PoolUse(
                busy=min(1.0, sum(member.worker.busy_seconds for member in pool) / len(pool) / seconds),
                link_busy=min(1.0, sum(member.link_seconds for member in pool) / len(pool) / seconds),
                most_pages=sum(each.worker.most_tokens / each.worker.kind.kv_tokens for each in pool) / len(pool),
            )

    # What workers report

    def on_busy(self, worker: Worker) -> None:
        self._busy_workers += 1 if worker.busy else -1
        if self._crowded:
            self.crowd = (self._busy_workers - 1) / (len(self._view.workers) - 1)
            for member in self._view.usable():
                if member.worker.busy and member.worker is not worker:
                    member.worker.interrupt()

    def on_shortage(self) -> None:
        if self._roomy:
            raise _ShortOfPagesError

    def on_started(self, job_id: str, cached_tokens: int) -> None:
        flight = self._flights[job_id]
        if flight.started_at is None:
            flight.started_at, flight.outcome.cached_tokens = self._clock.now, cached_tokens
        if not flight.outcome.split:
            return
        if (held := flight.target.worker.reserve(flight.job)) is None:
            del self._flights[job_id]
            flight.source.worker.release(job_id)
            flight.booking.release()
            flight.refused_by += (flight.target.record.id,)
            self._place(flight)
        else:
            flight.shipped = held
            self.on_chunk(job_id, cached_tokens)

    def on_chunk(self, job_id: str, computed: int) -> None:
        flight = self._flights[job_id]
        waits_for_whole_prompt = flight.source.record.kv_format.direct and computed < len(flight.prompt)
        if computed <= flight.shipped or waits_for_whole_prompt:
            return
        tokens, flight.shipped = computed - flight.shipped, computed
        for member in (flight.source, flight.target):
            flight.kv_arrives_at = max(flight.kv_arrives_at, member.carry(tokens, self._clock.now))

    def on_tokens(self, job_id: str, generated: int, held_up: float) -> None:
        flight, now = self._flights[job_id], self._clock.now
        outcome = flight.outcome
        flight.booking.note_token(generated - 1, generated - flight.generated)
        flight.generated = generated
        outcome.held_up += held_up
        if generated == 1:
            flight.first_token_at = now
            outcome.ttft = now - outcome.at + flight.source.worker.kind.request_seconds
            outcome.prefill = now - (flight.started_at or 0.0)
            if outcome.split:
                self._clock.call_at(max(now, flight.kv_arrives_at), self._hand_over, flight)
        if generated == outcome.output_tokens:
            outcome.streaming = now - flight.first_token_at
            del self._flights[job_id]
            flight.booking.release()
            self._end(outcome)

    def _hand_over(self, flight: _Flight) -> None:
        flight.source.worker.release(flight.job.id)
        flight.outcome.transfer = self._clock.now - flight.first_token_at
        flight.target.worker.resume(flight.job.id)


def _page_tokens(layout: Layout, most: float) -> int:
    size = layout.decode_kind.kv_format.block_size
    smallest_pool = min(layout.prefill_kind.kv_tokens, layout.decode_kind.kv_tokens)
    while 2 * size <= min(most, smallest_pool / _PAGES_IN_A_REQUEST):
        size *= 2
    return size
