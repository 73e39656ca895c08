"""A simulated request's life. The queue, placement and retry rules are the router's own classes."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from kvbaton.planner.layout import Layout
from kvbaton.planner.simulator.clock import Clock
from kvbaton.planner.simulator.directory import SimulatedState, candidates_for
from kvbaton.planner.simulator.pages import PageNamer, choose_page_tokens, request_sized_page
from kvbaton.planner.simulator.scheduler import BlankJob, blank_tokens
from kvbaton.planner.simulator.supervisor import Census, Scaling, SimulatedSupervisor
from kvbaton.planner.simulator.tiers import Hosts, WorkerTiers
from kvbaton.planner.simulator.worker import Worker
from kvbaton.workloads.outcome import Outcome
from kvbaton.workloads.workload import Request, Targets
from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Priority, Refused, Sampling
from kvbaton_core.registry.interface import Role, WorkerRecord
from kvbaton_core.settings import Settings
from router.scheduling.interface import Candidate, Placement
from router.scheduling.least_loaded import least_loaded
from router.scheduling.load import Booking, ClusterLoad
from router.scheduling.queue import QueueEntry, RequestQueue
from router.scheduling.retries import RetryState, WorkerRefusedError

TOO_LONG = "longer than a worker's context"
_FETCH_STEPS = 2  # on each side: one to wait for, and one to take part in
_DEFAULTS = {name: setting.default for name, setting in Settings.model_fields.items()}
_USUAL_TARGETS = Targets(_DEFAULTS["ttft"], _DEFAULTS["tpot"])


class MissLimit(NamedTuple):
    """How many requests may miss the targets, from the one numbered `first` on, before no more are sent."""

    first: int
    most: float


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
    miss_limit: MissLimit | None = None
    scaling: Scaling | None = None
    """The rules by which the supervisor resizes the pools, which start at the layout's sizes. None fixes them."""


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
    censuses: Sequence[Census] = ()
    decisions: Sequence[tuple[float, str]] = ()
    """Under scaling, the time and the reason of each change of size."""


@dataclass(eq=False, slots=True)
class _Flight:
    """A request in flight, which is also its `RequestShape`."""

    prompt: list[int]
    sampling: Sampling
    outcome: Outcome
    page_names: list[Any]
    choice_count: int = 1
    priority: Priority = Priority.NORMAL
    job: BlankJob = field(init=False)
    booking: Booking[SimulatedState] = field(init=False)
    retries: RetryState | None = None
    started_at: float | None = None
    first_token_at: float = 0.0
    generated: int = 0
    restored: int = 0
    """By the worker that its prefix was fetched from."""
    shipped: int = 0
    kv_arrives_at: float = 0.0


def simulate(layout: Layout, requests: Sequence[Request], options: Options | None = None) -> Run:
    options = options or Options()
    if options.exact_pages:
        return _Cluster(layout, requests, options, layout.decode_kind.kv_format.block_size).run()
    if not options.block_tokens:  # with no cache, the size of a page matters only once pages run short
        with suppress(_ShortOfPagesError):
            return _Cluster(layout, requests, options, request_sized_page(layout, requests), unbounded=True).run()
    return _Cluster(layout, requests, options, choose_page_tokens(layout, requests, options.block_tokens)).run()


class _ShortOfPagesError(Exception):
    pass


class _Cluster:
    def __init__(
        self, layout: Layout, requests: Sequence[Request], options: Options, page_tokens: int, unbounded: bool = False
    ) -> None:
        self._unbounded = unbounded
        self._layout = layout
        self._requests = requests
        self._options = options
        self._clock = Clock()
        self._page_tokens = page_tokens
        self._hosts = Hosts(layout.tiers, page_tokens) if layout.tiers and options.block_tokens else None
        self._started: Counter[Role] = Counter()
        states = self._states = [self._state("prefill") for _ in range(layout.prefill)]
        states += [self._state("decode") for _ in range(layout.decode)]
        self._by_id, targets = {state.record.id: state for state in states}, options.targets
        self._supervisor = SimulatedSupervisor(self, states, self._clock, layout.moves_roles, options.scaling)
        self._page_namer = PageNamer(options.block_tokens, page_tokens)
        demand = self._supervisor.demand if layout.moves_roles or options.scaling else None
        self._load = ClusterLoad(self._by_id, layout.placement, targets.ttft, targets.tpot, demand)
        self._context = states[-1].record.context
        self._crowded = any(layout.prefill_kind.crowding + layout.decode_kind.crowding)
        self.crowd = 0.0
        self._queue = RequestQueue(self._load, self._clock)
        self._flights: dict[str, _Flight] = {}
        self._outcomes: list[Outcome] = []
        self._samplings: dict[int, Sampling] = {}
        self._busy_workers = self._job_count = self._open = self._most_open = 0
        self._pools: dict[Role, PoolUse] = {}
        self._misses = self._preemptions = self._most_streams = 0

    def run(self) -> Run:
        for _ in range(self._options.concurrency or 1):
            self._clock.call_at(0 if self._options.concurrency else self._requests[0].at, self._arrive, None)
        if self._load.demand:
            self._supervisor.watch(lambda: len(self._outcomes) < len(self._requests))
        collecting = gc.isenabled()
        gc.disable()  # a run leaves no cycles behind as it goes, and looking for them slows it
        try:
            self._clock.run()
        finally:
            if collecting:
                gc.enable()
        assert not self._open, "requests were left unfinished"
        for state in list(self._states):
            self.stop_worker(state)
        changes = self._supervisor.moves, self._supervisor.censuses, self._supervisor.decisions
        return Run(self._outcomes, self._pools, self._preemptions, self._most_streams, self._most_open, *changes)

    def _state(self, role: Role) -> SimulatedState:
        number = self._started[role]
        self._started[role] += 1
        kind = self._layout.prefill_kind if role == "prefill" else self._layout.decode_kind
        worker = Worker(kind, self._page_tokens, self._clock, self, self._unbounded)
        worker.scheduler.pace.tpot = self._options.targets.tpot
        tokens = kind.kv_tokens if self._unbounded else worker.scheduler.pool.size * self._page_tokens
        pages, context = tokens // kind.kv_format.block_size, min(kind.max_context, tokens)
        tiers = WorkerTiers(worker, self._hosts.place(kind), self._clock) if self._hosts else None
        record = WorkerRecord(
            *(f"{role}-{number}", role, "", "", "", 0, "", kind.kv_format, pages, context, kind.step_tokens),
            link_bytes_per_second=kind.link.bytes_per_second,
            step_cost=worker.scheduler.pace.rates,
            gap_growth=kind.gap_growth,
            tiers=tiers.records if tiers else (),
        )
        return SimulatedState(worker, tiers, record=record)

    # What the supervisor asks for

    @property
    def waiting(self) -> int:
        return self._queue.waiting

    def start_worker(self, role: Role) -> SimulatedState:
        self._states.append(state := self._state(role))
        self._by_id[state.record.id] = state
        self._queue.wake()
        return state

    def stop_worker(self, state: SimulatedState) -> None:
        self._states.remove(state)
        del self._by_id[state.record.id]
        self._preemptions += state.worker.scheduler.stats().preemptions
        self._most_streams = max(self._most_streams, state.worker.most_streams)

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
        self._admit(_Flight(blank_tokens(request.input_tokens), sampling, outcome, self._page_namer.names(request)))

    def _admit(self, flight: _Flight) -> None:
        timeout, candidates = self._options.queue_seconds, partial(self._candidates, flight)
        if self._options.round_robin:
            self._start(flight, Booking(self._load, flight, self._next_in_turn(flight)))
        elif timeout is None:
            placement = least_loaded(flight.sampling.max_tokens, candidates(), self._layout.placement)
            self._start(flight, Booking(self._load, flight, placement))
        else:
            prefetch = partial(self._prefetch, flight) if self._hosts else None
            self._queue.submit(QueueEntry(flight, "", timeout, candidates, partial(self._start, flight), prefetch))

    def _candidates(self, flight: _Flight) -> list[Candidate]:
        serving = self._supervisor.serving
        return candidates_for(len(flight.prompt), flight.sampling.max_tokens, self._reusable(flight), serving)

    def _reusable(self, flight: _Flight) -> list[Any]:
        return flight.page_names[: (len(flight.prompt) - 1) // self._page_tokens]

    def _prefetch(self, flight: _Flight) -> None:
        likeliest = least_loaded(flight.sampling.max_tokens, self._candidates(flight), self._layout.placement).prefill
        if likeliest.saved_tokens:
            self._restore(flight, self._load.workers[likeliest.id], lambda: None)

    def _restore(self, flight: _Flight, state: SimulatedState, then: Callable[[], None], job_id: str = "") -> None:
        if state.tiers:
            state.tiers.restore(self._reusable(flight), then, job_id)
        else:
            then()

    def _prefill(self, flight: _Flight) -> None:
        state, job = flight.booking.prefill, flight.job
        self._restore(flight, state, partial(state.worker.add, job, prefill_only=flight.outcome.split), job.id)

    def _next_in_turn(self, flight: _Flight) -> Placement:
        candidates, turn = self._candidates(flight), self._job_count
        decode_pool = [each for each in candidates if each.role == "decode"]
        prefill_pool = [each for each in candidates if each.role == "prefill"] or decode_pool
        prefill = prefill_pool[turn % len(prefill_pool)]
        return Placement(prefill, decode_pool[turn % len(decode_pool)] if flight.sampling.max_tokens > 1 else prefill)

    def _start(self, flight: _Flight, booking: Booking[SimulatedState] | Exception) -> None:
        if isinstance(booking, KvbatonError):
            self._end(flight.outcome, "refused by the router's queue")
            return
        if isinstance(booking, Exception):
            raise booking
        flight.booking = booking
        flight.outcome.split = booking.placement.is_split
        self._job_count += 1
        flight.job = BlankJob(str(self._job_count), flight.prompt, flight.sampling, page_names=flight.page_names)
        self._flights[flight.job.id] = flight
        if source := booking.placement.prefix_source:
            state = self._load.workers[source.id]
            self._restore(flight, state, partial(self._fetch_prefix, flight, state))
        else:
            self._prefill(flight)

    def _retry(self, flight: _Flight) -> None:
        """Places a request again after its decode worker has refused to reserve pages."""
        del self._flights[flight.job.id]
        flight.booking.prefill.worker.release(flight.job.id)
        flight.booking.release()
        if not flight.retries:
            flight.retries = RetryState(_DEFAULTS["max_tries"], _DEFAULTS["recovery_seconds"], self._clock)
        refusal = WorkerRefusedError(flight.booking.decode.record, Refused(flight.job.id, ""))
        flight.retries.note_failure(refusal, had_job=True)
        self._start(flight, flight.retries.place_again(self._load, flight, self._candidates(flight), generated=[]))

    def _fetch_prefix(self, flight: _Flight, source: SimulatedState) -> None:
        target, now = flight.booking.prefill, self._clock.now
        tokens = source.worker.scheduler.pool.prefix_length(self._reusable(flight)) * self._page_tokens
        flight.restored += source.tiers.claim(flight.page_names, tokens) if source.tiers else 0
        fetch = BlankJob(f"{flight.job.id}.fetch", blank_tokens(tokens), flight.sampling, page_names=flight.page_names)

        def start(fetched: bool) -> None:
            if fetched:
                target.worker.keep(fetch.id)
            self._prefill(flight)

        if not tokens or (held := target.worker.reserve(fetch)) is None:
            start(fetched=False)
        else:
            steps = _FETCH_STEPS * (source.worker.step_seconds + target.worker.step_seconds)
            self._clock.call_at(steps + max(each.carry(tokens - held, now) for each in (source, target)), start, True)

    def _end(self, outcome: Outcome, error: str = "") -> None:
        outcome.error = error
        self._open -= 1
        if self._options.scaling and not (error or outcome.meets(self._options.targets)):
            self._supervisor.demand.missed += 1
        limit, sent = self._options.miss_limit, len(self._outcomes)
        if limit and not outcome.meets(self._options.targets):
            self._misses += sent > limit.first and outcome.at >= self._outcomes[limit.first].at
            if self._misses > limit.most:  # the next arrival is on the clock already
                self._requests = self._requests[: sent + 1]
        if self._options.concurrency:
            self._clock.call_at(self._clock.now, self._arrive, None)

    def _note_pool_use(self) -> None:
        seconds = max(self._clock.now - self._outcomes[0].at, 1e-9)
        for role in {state.record.role for state in self._states}:
            pool = [state for state in self._states if state.record.role == role]
            self._pools[role] = PoolUse(
                busy=min(1.0, sum(state.worker.busy_seconds for state in pool) / len(pool) / seconds),
                link_busy=min(1.0, sum(state.link_seconds for state in pool) / len(pool) / seconds),
                most_pages=sum(each.worker.most_tokens / each.worker.kind.kv_tokens for each in pool) / len(pool),
            )

    # What workers report

    def on_busy(self, worker: Worker) -> None:
        self._busy_workers += 1 if worker.busy else -1
        if self._hosts and not worker.busy and worker.scheduler.has_waiting:  # perhaps for pages that a restore holds
            tiers = next(state.tiers for state in self._states if state.worker is worker)
            assert tiers
            self._clock.call_at(self._clock.now, tiers.let_go, None)
        if self._crowded and len(self._states) > 1:
            self.crowd = (self._busy_workers - 1) / (len(self._states) - 1)
            for state in self._states:
                if state.worker.busy and state.worker is not worker:
                    state.worker.follow_crowd()

    def on_shortage(self) -> None:
        if self._unbounded:
            raise _ShortOfPagesError

    def on_started(self, job_id: str, cached_tokens: int) -> None:
        flight = self._flights[job_id]
        if tiers := flight.booking.prefill.tiers:
            tiers.let_go(job_id)
        if flight.started_at is None:
            flight.started_at, flight.outcome.cached_tokens = self._clock.now, cached_tokens
            if tiers:
                restored = flight.restored + tiers.claim(flight.page_names, cached_tokens)
                flight.outcome.restored_tokens = min(restored, cached_tokens)
        if not flight.outcome.split:
            return
        if (held := flight.booking.decode.worker.reserve(flight.job)) is None:
            self._retry(flight)
        else:
            flight.shipped = held
            self.on_chunk(job_id, cached_tokens)

    def on_chunk(self, job_id: str, computed: int) -> None:
        flight = self._flights[job_id]
        waits_for_whole_prompt = flight.booking.prefill.record.kv_format.direct and computed < len(flight.prompt)
        if computed <= flight.shipped or waits_for_whole_prompt:
            return
        tokens, flight.shipped = computed - flight.shipped, computed
        for state in (flight.booking.prefill, flight.booking.decode):
            flight.kv_arrives_at = max(flight.kv_arrives_at, state.carry(tokens, self._clock.now))

    def on_tokens(self, job_id: str, generated: int, held_up: float) -> None:
        flight, now = self._flights[job_id], self._clock.now
        outcome = flight.outcome
        flight.booking.note_token(generated - 1, generated - flight.generated)
        flight.generated = generated
        outcome.held_up += held_up
        if generated == 1:
            flight.first_token_at = now
            outcome.ttft = now - outcome.at + flight.booking.prefill.worker.kind.request_seconds
            outcome.prefill = now - (flight.started_at or 0.0)
            if tiers := flight.booking.prefill.tiers:
                tiers.save(flight.page_names, outcome.input_tokens, outcome.cached_tokens or 0)
            if outcome.split:
                self._clock.call_at(max(now, flight.kv_arrives_at), self._hand_over, flight)
        if generated == outcome.output_tokens:
            outcome.streaming = now - flight.first_token_at
            if tiers := flight.booking.decode.tiers:  # the last token has no KV
                tiers.save(flight.page_names, outcome.input_tokens + generated - 1, outcome.cached_tokens or 0)
            del self._flights[job_id]
            flight.booking.release()
            self._end(outcome)

    def _hand_over(self, flight: _Flight) -> None:
        flight.booking.prefill.worker.release(flight.job.id)
        flight.outcome.transfer = self._clock.now - flight.first_token_at
        flight.booking.decode.worker.resume(flight.job.id)
