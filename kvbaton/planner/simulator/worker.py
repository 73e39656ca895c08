"""A simulated worker.

An hour of traffic is millions of steps, and in nearly all of them every stream just gets one more token. So a stream
is touched only at the step where it ends or needs a page, and the steps between such moments are timed as one run.
The steps in which one long prompt gets chunk after chunk are a run too.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from heapq import heappop, heappush
from itertools import count
from typing import Protocol, cast

from kvbaton.planner.cost import Curve, StepCost, attention_pairs
from kvbaton.planner.layout import WorkerKind
from kvbaton.planner.simulator.clock import Clock
from kvbaton.planner.simulator.scheduler import BlankScheduler
from kvbaton_core.engine.scheduler import StepPlan
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.jobs import Job
from kvbaton_core.rates import Pace, StepRates

_ENDS, _GROWS = 0, 1  # within a step, pages are freed before any are asked for
_SPARE_PAGES = 8
_PACED_DRIFT = 0.03  # how much longer the steps of a run may get, before its paced chunk is sized again


class Listener(Protocol):
    crowd: float
    """The share of the other workers that are busy, as a busy worker sees it."""

    def on_busy(self, worker: "Worker") -> None:
        """Called when `worker.busy` has changed."""

    def on_shortage(self) -> None:
        """Called when a sequence is preempted, or has to wait for pages."""

    def on_started(self, job_id: str, cached_tokens: int) -> None: ...

    def on_chunk(self, job_id: str, computed: int) -> None:
        """Called when more of a prompt's KV is ready for another worker."""

    def on_tokens(self, job_id: str, generated: int, held_up: float) -> None:
        """Called with an answer's new length, and the time that it has lost since to prefill and preemption."""


@dataclass(eq=False, slots=True)
class _Stream:
    sequence: Sequence
    rank: int
    """Its place among the scheduler's running sequences."""
    step: int
    """The step as of which `sequence` is up to date."""
    held_up: float
    """The worker's own total at that step."""


class Worker:
    def __init__(self, kind: WorkerKind, page_tokens: int, clock: Clock, listener: Listener, unbounded: bool) -> None:
        """An `unbounded` worker has spare pages, and reports a shortage when their tokens near its real limit."""
        self.kind = kind
        pages = kind.kv_tokens // page_tokens * (_SPARE_PAGES if unbounded else 1)
        self._cost = _memoized(kind.cost)
        self._unbounded = unbounded
        self._prompts: dict[str, int] = {}  # the length of each that is here but not yet a stream
        self.scheduler = BlankScheduler(pages, page_tokens, kind.step_tokens, kind.max_running)
        self.scheduler.pace = Pace(metered_rates(kind), kind.gap_growth)
        self.busy = False
        self.busy_seconds = 0.0
        self.most_streams = self.most_tokens = 0
        self.page_tokens = page_tokens
        self._clock = clock
        self._listener = listener
        self._ranks = count()
        self._prefilling: dict[Sequence, int] = {}  # with their ranks
        self._joining: list[tuple[Sequence, int]] = []
        self._streams: dict[Sequence, _Stream] = {}
        self._due: list[tuple[int, int, int, _Stream]] = []
        self._preempted_at: dict[Sequence, float] = {}
        self._step = self._context = 0
        self._held_up = 0.0
        self._prefilled_tokens = self._prefilled_pairs = 0.0  # counted only for attention replicas
        # The run in progress: steps with the same work, each longer than the last by as much.
        self._plan: StepPlan | None = None
        self._run_steps = self._ticket = 0
        self._run_began = self._first_step = self._step_growth = 0.0
        self._slowdown = 1.0
        self._first_delay = self._delay_growth = 0.0  # the parts of those that prefill adds

    @property
    def step_seconds(self) -> float:
        return self._first_step if self.busy else self.scheduler.pace.rates.base

    def add(self, job: Job, prefill_only: bool) -> None:
        self.scheduler.add(job, prefill_only=prefill_only)
        self._prompts[job.id] = len(job.prompt)
        self.interrupt()

    def reserve(self, job: Job) -> int | None:
        if (cached := self.scheduler.reserve(job)) is None:
            self._listener.on_shortage()
        else:
            self._prompts[job.id] = len(job.prompt)
            if self._unbounded and 2 * sum(self._prompts.values()) > self.kind.kv_tokens:  # the share for reservations
                self._listener.on_shortage()
        return cached

    def resume(self, job_id: str) -> None:
        """Starts the stream of a job whose KV and first token have come."""
        sequence = self.scheduler.reservation(job_id)
        assert sequence is not None
        self.scheduler.advance(sequence, len(sequence.job.prompt))
        self.scheduler.resume(job_id, {0: 0})
        self._joining.append((sequence, next(self._ranks)))
        del self._prompts[job_id]
        self.interrupt()

    def keep(self, job_id: str) -> None:
        """Caches the KV of a prefix fetch, and ends its job."""
        self.commit(job_id)
        self.release(job_id)

    def commit(self, job_id: str) -> None:
        """Caches the KV of a reservation, which goes on holding its pages."""
        sequence = self.scheduler.reservation(job_id)
        assert sequence is not None
        self.scheduler.advance(sequence, len(sequence.job.prompt))

    def release(self, job_id: str) -> None:
        """Ends a job that is not a stream here."""
        sequence = self.scheduler.lead(job_id)
        self.scheduler.abort(job_id)
        del self._prompts[job_id]
        was_prefilling = sequence is not None and self._prefilling.pop(sequence, None) is not None
        if was_prefilling or self.scheduler.has_waiting:
            self.interrupt()

    def interrupt(self) -> None:
        """Ends the run at the end of the step that is under way."""
        if not self.busy:
            self._set_busy(True)
            self._start_run(0, 0.0, 0.0)
        elif self._run_steps > 1:
            elapsed, linear = self._clock.now - self._run_began, self._first_step - self._step_growth / 2
            steps = math.ceil(2 * elapsed / (linear + math.sqrt(linear**2 + 2 * self._step_growth * elapsed)) - 1e-9)
            if steps < self._run_steps:
                self._end_run_after(max(steps, 1) if self._plan else steps)

    def follow_crowd(self) -> None:
        """Times the rest of the run for the workers that are busy now. One step of prefill can outlast many answers."""
        if not self._run_steps:
            return
        slowdown, elapsed = self._slowdown_for(prefills=bool(self._plan)), self._clock.now - self._run_began
        stretch, self._slowdown = slowdown / self._slowdown, slowdown
        # As if the whole run had been at this speed, and had begun so much earlier or later.
        self._run_began = self._clock.now - elapsed * stretch
        self.busy_seconds += elapsed * (1 - stretch)
        self._first_step, self._step_growth = self._first_step * stretch, self._step_growth * stretch
        self._end_run_after(self._run_steps)

    def _slowdown_for(self, prefills: bool) -> float:
        prefill, decode = self.kind.crowding
        return 1 + self._listener.crowd * (prefill if prefills else decode)

    def _start_run(self, steps: int, first_step: float, step_growth: float) -> None:
        self._run_began, self._first_step, self._step_growth = self._clock.now, first_step, step_growth
        self._end_run_after(steps)

    def _end_run_after(self, steps: int) -> None:
        self._run_steps, self._ticket = steps, self._ticket + 1
        end = self._run_began + steps * (self._first_step + self._step_growth * (steps - 1) / 2)
        self._clock.call_at(max(end, self._clock.now), self._between_runs, self._ticket)

    def _between_runs(self, ticket: int) -> None:
        if ticket != self._ticket:
            return
        self.busy_seconds += self._clock.now - self._run_began
        steps, self._run_steps = self._run_steps, 0
        self._step += steps
        self._context += steps * len(self._streams)
        if self._plan:
            self._held_up += steps * (self._first_delay + self._delay_growth * (steps - 1) / 2)
        self._note_use()
        growing = self._take_due() if self._due and self._due[0][0] <= self._step else []
        if self._plan:
            self._record(self._plan, steps)
        if self._joining:
            for sequence, rank in self._joining:
                self._begin_stream(sequence, rank)
            self._joining.clear()
            self.most_streams = max(self.most_streams, len(self._streams))
            if self._due[0][0] <= self._step:
                growing = sorted(growing + self._take_due(), key=lambda stream: stream.rank)
        for stream in growing:
            self._grow(stream)
        self._begin_next_run()

    def _note_use(self) -> None:
        if self._unbounded:  # each stream has a page that is partly empty, and another kept spare
            waste = 2 * self.kind.kv_format.block_size * (len(self._streams) + len(self._prompts))
            tokens = self._context + sum(self._prompts.values()) + waste
        else:
            tokens = self.scheduler.pool.held * self.page_tokens
        if tokens > self.most_tokens:
            self.most_tokens = tokens
            if tokens > self.kind.kv_tokens:
                self._listener.on_shortage()

    def _take_due(self) -> list[_Stream]:
        """Ends the streams that have all their tokens. Returns those that need a page."""
        due, growing = self._due, []
        while due and due[0][0] <= self._step:
            _, what, _, stream = heappop(due)
            if self._streams.get(stream.sequence) is not stream:
                continue
            self._catch_up(stream)
            if what == _GROWS:
                growing.append(stream)
            else:
                self._end_stream(stream)
                self.scheduler.abort(stream.sequence.job.id)
                self.scheduler.pool.take_changes()
        return growing

    def _catch_up(self, stream: _Stream) -> None:
        sequence = stream.sequence
        if steps := self._step - stream.step:
            sequence.tokens += bytes(steps)
            if sequence.pages:
                self.scheduler.advance(sequence, sequence.computed + steps)
            self._listener.on_tokens(sequence.job.id, sequence.generated_count, self._held_up - stream.held_up)
            stream.step, stream.held_up = self._step, self._held_up

    def _begin_stream(self, sequence: Sequence, rank: int) -> None:
        stream = self._streams[sequence] = _Stream(sequence, rank, self._step, self._held_up)
        self._context += len(sequence.tokens)
        self._await_next_moment(stream)

    def _end_stream(self, stream: _Stream) -> None:
        del self._streams[stream.sequence]
        self._context -= len(stream.sequence.tokens)

    def _await_next_moment(self, stream: _Stream) -> None:
        sequence = stream.sequence
        to_end = sequence.job.sampling.max_tokens - sequence.generated_count
        to_page = len(sequence.pages) * self.page_tokens - len(sequence.tokens) + 1
        steps, what = (to_end, _ENDS) if to_end <= to_page else (to_page, _GROWS)
        heappush(self._due, (self._step + steps, what, stream.rank, stream))

    def _grow(self, stream: _Stream) -> None:
        for sequence in self.scheduler.grow(stream.sequence):
            self._listener.on_shortage()
            if victim := self._streams.get(sequence):
                self._catch_up(victim)
                self._end_stream(victim)
                self._preempted_at[sequence] = self._clock.now
            else:
                del self._prefilling[sequence]
        if stream.sequence.pages:
            self._await_next_moment(stream)

    def _record(self, plan: StepPlan, steps: int) -> None:
        for work in plan.work:
            if (sequence := work.sequence) not in self._prefilling:
                continue
            is_done = self.scheduler.record(sequence, steps * work.count)
            if sequence.prefill_only:
                self._listener.on_chunk(sequence.job.id, sequence.computed)
            if is_done:
                rank = self._prefilling.pop(sequence)
                if not sequence.prefill_only:
                    self._prompts.pop(sequence.job.id, None)
                if not sequence.prefill_only and not sequence.finish_reason():
                    self._joining.append((sequence, rank))
                lost = self._clock.now - self._preempted_at.pop(sequence, self._clock.now)
                self._listener.on_tokens(sequence.job.id, sequence.generated_count, lost)
        self.scheduler.pool.take_changes()

    def _begin_next_run(self) -> None:
        streams, cost = len(self._streams), self._cost
        slowdown = self._slowdown = self._slowdown_for(prefills=False)
        alone = cost.seconds(0, 0, streams, self._context) * slowdown if streams else 0.0
        growth = streams * cost.per_context_token * slowdown
        self._plan = self._plan_prompts(streams) if self._prefilling or self.scheduler.has_waiting else None
        if self._plan:
            self._begin_prefill(self._plan, alone, growth)
        elif streams:
            self._start_run(self._due[0][0] - self._step, alone, growth)
        else:
            self._set_busy(False)

    def _begin_prefill(self, plan: StepPlan, alone: float, growth_alone: float) -> None:
        """Starts a run with prompts in it. The other arguments are the step's time and growth without them."""
        streams, cost, tokens, pairs = len(self._streams), self._cost, 0, 0.0
        for work in plan.work:
            tokens += work.count
            pairs += attention_pairs(work.sequence.computed, work.count)
        if self.kind.replicas > 1:
            pairs += self._pairs_waited_for(plan, tokens, pairs)
        slowdown = self._slowdown = self._slowdown_for(prefills=True)
        seconds = cost.seconds(tokens, pairs, streams, self._context) * slowdown
        growth = (tokens * tokens * cost.per_pair + streams * cost.per_context_token) * slowdown
        self._first_delay, self._delay_growth = max(0.0, seconds - alone), max(0.0, growth - growth_alone)
        self._start_run(self._like_steps(plan, seconds, growth), seconds, growth)
        for started in plan.started:
            self._listener.on_started(started.job_id, started.cached_tokens)

    def _like_steps(self, plan: StepPlan, seconds: float, growth: float) -> int:
        """Returns how many steps in a row give a prompt a chunk of this size, unless something happens meanwhile."""
        work, kind = plan.work[0], self.kind
        steps = (work.sequence.pending - 1) // work.count
        ships_each_chunk = work.sequence.prefill_only and not kind.kv_format.direct
        if steps <= 1 or len(plan.work) > 1 or ships_each_chunk or kind.replicas > 1:
            return 1
        if not self._streams:
            return steps
        if kind.gap_growth and plan.started:  # a first chunk is sized before its depth is known
            return 1
        if kind.gap_growth and growth:
            steps = min(steps, 1 + int(_PACED_DRIFT * seconds / growth))
        return min(steps, self._due[0][0] - self._step)

    def _pairs_waited_for(self, plan: StepPlan, tokens: int, pairs: float) -> float:
        """Returns what the other attention replicas lose to the deepest chunk. The costs are for the mean depth."""
        self._prefilled_tokens += tokens
        self._prefilled_pairs += pairs
        depth = self._prefilled_pairs / self._prefilled_tokens
        excess = max(attention_pairs(work.sequence.computed, work.count) - work.count * depth for work in plan.work)
        return (self.kind.replicas - 1) * max(0.0, excess)

    def _plan_prompts(self, streams: int) -> StepPlan | None:
        kind, running = self.kind, list(self._prefilling)
        budget = kind.step_tokens - streams if kind.streams_use_budget else kind.step_tokens
        if kind.gap_growth and streams:
            budget = self.scheduler.budget(budget, streams, self._context, running)
        if kind.replicas > 1:
            plan = self.scheduler.plan_for_replicas(running, max(0, budget), kind.step_tokens // kind.replicas)
        else:
            plan = self.scheduler.plan(running, max(0, budget))
        if self.scheduler.is_short:
            self._listener.on_shortage()
        for work in plan.work:
            if work.sequence not in self._prefilling:
                self._prefilling[work.sequence] = next(self._ranks)
        return plan if plan.work else None

    def _set_busy(self, busy: bool) -> None:
        self.busy = busy
        self._listener.on_busy(self)


@lru_cache(maxsize=16)
def _memoized(cost: StepCost) -> StepCost:
    """Returns the same costs with curves that remember their values, since steps come in few sizes."""
    return replace(cost, prompts=cast("Curve", cache(cost.prompts)), streams=cast("Curve", cache(cost.streams)))


def metered_rates(kind: WorkerKind) -> StepRates:
    """Returns the rates that a worker's meter would learn in a busy cluster, which is when they decide something."""
    rates, (prefill, decode) = kind.cost.rates(kind.step_tokens), (1 + each for each in kind.crowding)
    # The line through a full step and half of one meets the axis below a plain step, by the overlap.
    size = kind.step_tokens
    plain, half, full = (kind.cost.seconds(tokens, streams=1) for tokens in (0, size / 2, size))
    per_token = max(rates.per_token, (full - half) / (size / 2))
    overlap = min(max(0.0, plain + size * per_token - full), rates.base)
    return StepRates(
        base=rates.base * decode,
        per_token=per_token * prefill,
        per_pair=rates.per_pair * prefill,
        per_stream=rates.per_stream * decode,
        per_context_token=rates.per_context_token * decode,
        overlap=overlap * prefill,
    )
