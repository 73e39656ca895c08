"""Continuous batching: which tokens each step computes, and which pages they get. It needs no model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from kvbaton_core.engine.background import share_step
from kvbaton_core.engine.grammar import Constraints
from kvbaton_core.engine.interface import EngineStats
from kvbaton_core.engine.pages import PagePool, may_reserve
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.engine.speculation import choose_drafts
from kvbaton_core.jobs import MAX_SCORED_ROWS, Drafted, Job, JobEvent, Priority, Recomputed, Started, Token
from kvbaton_core.kv.format import pages_for
from kvbaton_core.rates import Pace


@dataclass(slots=True)
class Work:
    """The next `count` tokens of a sequence."""

    sequence: Sequence
    count: int
    drafts: tuple[int, ...] = ()
    """Draft tokens that follow those, to be verified in the same pass."""

    @property
    def samplers(self) -> list[Sequence]:
        """The sequences that draw a token from this work's last logits."""
        if self.count < self.sequence.pending:
            return []
        return [self.sequence] if self.sequence.generated_count else [self.sequence, *self.sequence.followers]

    @property
    def scored_rows(self) -> int:
        """How many of its last tokens need logits because the prompt's log probabilities are asked for."""
        sequence = self.sequence
        return max(0, sequence.computed + self.count - sequence.logits_from) if sequence.unscored else 0


@dataclass(slots=True)
class StepPlan:
    work: list[Work] = field(default_factory=list)
    started: list[Started] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Sample:
    token_id: int
    logprob: float | None = None
    top_logprobs: dict[int, float] = field(default_factory=dict)
    accepted: tuple["Sample", ...] = ()
    """The accepted draft tokens, which come before this token."""


class Scheduler:
    """Plans each step. A sequence is waiting (holds no page), running, or parked (holds pages for a KV transfer).

    Background sequences wait and run in queues of their own, and are the first to be preempted.
    """

    sequence_type = Sequence

    def __init__(
        self,
        page_count: int,
        block_size: int,
        step_tokens: int,
        copy_page: Callable[[int, int], None],
        draft_tokens: int = 0,
    ) -> None:
        self.pool = PagePool(page_count)
        self.pace = Pace()
        self._block_size = block_size
        self._step_tokens = step_tokens
        self._copy_page = copy_page
        self._draft_tokens = draft_tokens
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._background_waiting: deque[Sequence] = deque()
        self._background_running: list[Sequence] = []
        self._reserved: dict[str, Sequence] = {}
        self._jobs: dict[str, list[Sequence]] = {}  # every sequence that is not a follower
        self._priority: deque[Sequence] = deque()  # prompts of high priority, running or waiting
        self._priority_step = False
        self._short_of_pages = False
        self._stats = EngineStats()

    def stats(self) -> EngineStats:
        pool = self.pool
        return replace(
            self._stats, active_requests=len(self._jobs), kv_pages_held=pool.held, kv_pages_cached=pool.cached
        )

    def reset_stats(self) -> None:
        self._stats = EngineStats()

    def lead(self, job_id: str) -> Sequence | None:
        """Returns the job's lead: the sequence that holds its prompt, and that its other choices fork from."""
        return self._jobs[job_id][0] if job_id in self._jobs else None

    def add(self, job: Job, constraints: Constraints | None = None, prefill_only: bool = False) -> None:
        make = self.sequence_type.of
        lead, *followers = [make(job, choice, tokens, prefill_only) for choice, tokens in job.choices.items()]
        lead.followers = followers
        if job.sampling.prompt_logprobs is not None:
            lead.unscored = len(job.prompt) - 1
        _constrain(lead, constraints)
        self._jobs[job.id] = [lead]
        (self._background_waiting if lead.is_background else self._waiting).append(lead)
        if job.priority is Priority.HIGH:
            self._priority.append(lead)

    def reserve(self, job: Job) -> int | None:
        sequence = self.sequence_type.of(job, choice=0, generated=[])
        sequence.started = True
        # The first token will follow the prompt, so here the whole prompt may come from the cache.
        length = len(job.prompt) + 1
        reserved = sum(len(other.pages) for other in self._reserved.values())
        over_share = not may_reserve(self._pages_for(length), reserved, self.pool.size)
        spare_pages = len(self._running) + len(job.choices) - 1
        if self._short_of_pages or over_share or not self._allocate(sequence, length, spare_pages):
            return None
        self._jobs[job.id] = [sequence]
        self._reserved[job.id] = sequence
        return sequence.computed

    def reservations(self) -> dict[str, int]:
        return {job_id: len(sequence.pages) for job_id, sequence in self._reserved.items()}

    def reservation(self, job_id: str) -> Sequence | None:
        return self._reserved.get(job_id)

    def resume(self, job_id: str, first_tokens: dict[int, int], constraints: Constraints | None = None) -> None:
        lead = self._reserved.pop(job_id, None)
        if lead is None:
            return
        (lead.choice, token), *others = first_tokens.items()
        lead.resume_from([token])
        lead.followers = [self.sequence_type.of(lead.job, choice, [token]) for choice, token in others]
        _constrain(lead, constraints)
        self._queues_of(lead)[1].append(lead)
        self._fork(lead)

    def abort(self, job_id: str, choice: int | None = None) -> None:
        for sequence in list(self._jobs.get(job_id, ())):
            sequence.followers = [other for other in sequence.followers if choice not in (None, other.choice)]
            if choice in (None, sequence.choice):
                self._retire(sequence)

    def schedule(self) -> StepPlan:
        for sequence in list(self._running):
            self.grow(sequence)
        contexts = [len(each.tokens) for each in self._running if each.pending == 1]
        plan = self.plan(self._running, self.budget(self._step_tokens, len(contexts), sum(contexts), self._running))
        if self._draft_tokens:
            self._add_drafts(plan)
        if self._background_running or self._background_waiting:
            self._add_background(plan)
        return plan

    def budget(self, most: int, streams: int, context: int, running: Iterable[Sequence]) -> int:
        """Returns the step's prefill budget. Deeper tokens cost more, and a waiting prompt may be cached to its end."""
        begun = [each for each in running if each.pending > 1]
        waiting_tokens = len(self._waiting[0].tokens) if self._waiting else 0
        depth, left = (begun[0].computed, begun[0].pending) if begun else (waiting_tokens, waiting_tokens)
        return self.pace.budget(most, streams, context, depth, len(begun) + len(self._waiting), left)

    def grow(self, sequence: Sequence) -> list[Sequence]:
        """Allocates the page for a running sequence's next token. Returns the sequences that were preempted for it."""
        preempted = []
        while 0 < len(sequence.pages) < self._pages_for(len(sequence.tokens)):
            if page := self.pool.acquire(new=1):
                sequence.pages += page
            else:
                preempted.append(self._victim())
                self._preempt(preempted[-1])
        return preempted

    def plan(self, running: list[Sequence], budget: int) -> StepPlan:
        """Plans a decode token for each stream in `running`, then prefill chunks within `budget`, oldest first."""
        self._short_of_pages = False
        plan = StepPlan([Work(each, 1) for each in running if each.pending == 1])
        # Prompts of high priority get a short step of their own, but never two in a row, so the others still move.
        may_go_first = bool(self._priority) and not self._priority_step
        self._priority_step = may_go_first and _add_prefills(plan, self._priority_prompts(), budget)
        if not self._priority_step:
            unfinished, admitted = [each for each in running if each.pending > 1], iter(self._admit, None)
            _add_prefills(plan, chain(unfinished, admitted), budget)
        return plan

    def update(self, plan: StepPlan, samples: dict[Sequence, Sample]) -> list[JobEvent]:
        """Records a finished forward pass and the tokens drawn from it."""
        self._stats.steps += 1
        events: list[JobEvent] = []
        for work in plan.work:
            lead, samplers = work.sequence, work.samplers
            events += self._count_work(work)
            if work.drafts:
                events += self._accept_drafts(work, samples[lead].accepted)
            self.advance(lead, lead.computed + work.count)
            events += (self._append(sequence, samples[sequence]) for sequence in samplers)
            if not lead.prefill_only:
                self._fork(lead)
                for sequence in samplers:
                    if sequence.finish_reason():
                        self._retire(sequence)
            elif samplers:
                self._running.remove(lead)
        return events

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Moves the progress counter, and offers the blocks that this fills to the prefix cache."""
        size = self._block_size
        if filled := range(sequence.computed // size, computed // size):
            pages, hashes, publish = sequence.pages, sequence.block_hashes(size), self.pool.publish
            if sequence.is_background:  # first, so that a page that another job has cached stays that job's
                self.pool.background.note_computed(pages[filled.start : filled.stop])
            for index in filled:
                pages[index] = publish(pages[index], hashes[index])
        sequence.computed = computed
        sequence.furthest = max(sequence.furthest, computed)

    def _pages_for(self, tokens: int) -> int:
        return pages_for(tokens, self._block_size)

    def _queues_of(self, sequence: Sequence) -> tuple[deque[Sequence], list[Sequence]]:
        """Returns where the sequence waits, and where it runs."""
        if sequence.is_background:
            return self._background_waiting, self._background_running
        return self._waiting, self._running

    def _allocate(self, sequence: Sequence, length: int, spare: int) -> bool:
        # A token whose logits are needed is never taken from the cache, and the last one's always are.
        reusable_tokens = sequence.logits_from if sequence.unscored else length - 1
        reusable = sequence.block_hashes(self._block_size)[: reusable_tokens // self._block_size]
        prefix = self.pool.find_prefix(reusable)
        while (pages := self.pool.acquire(prefix, self._pages_for(length) - len(prefix), spare)) is None:
            if sequence.is_background or not self._background_running:
                return False
            self._preempt(self._victim())
        sequence.pages, sequence.computed = pages, len(prefix) * self._block_size
        return True

    def _admit(self) -> Sequence | None:
        if not self._waiting:
            return None
        sequence = self._waiting[0]
        # A spare page for each running stream keeps a newcomer from being preempted a few steps later.
        if not self._allocate(sequence, len(sequence.tokens), spare=len(self._running)):
            self._short_of_pages = True
            return None
        self._running.append(self._waiting.popleft())
        return sequence

    def _add_background(self, plan: StepPlan) -> None:
        """Adds the background work that the step has time for: none beside a prompt, or just before a hand-off."""
        awaits_kv = not self._running and any(not each.is_background for each in self._reserved.values())
        if awaits_kv or self._waiting or any(each.pending > 1 or not each.generated_count for each in self._running):
            return
        contexts = {each: len(each.tokens) for each in self._background_running if each.pending == 1}
        begun = [each for each in self._background_running if each.pending > 1]
        waiting = self._background_waiting
        depth = begun[0].computed if begun else len(waiting[0].tokens) if waiting else 0
        others = [len(each.tokens) for each in self._running]
        streams, budget = share_step(self.pace, others, contexts, depth, self._step_tokens)
        for stream in streams:
            self.grow(stream)
        plan.work += (Work(each, 1) for each in streams if each.pages)
        begun = [each for each in begun if each.pages]
        _add_prefills(plan, chain(begun, iter(self._admit_background, None)), budget)

    def _admit_background(self) -> Sequence | None:
        waiting, running = self._background_waiting, self._background_running
        if not (waiting and self._allocate(waiting[0], len(waiting[0].tokens), len(self._running) + len(running))):
            return None
        running.append(waiting.popleft())
        return running[-1]

    def _add_drafts(self, plan: StepPlan) -> None:
        """Adds draft tokens to a decode-only step. A step with prefill is compute-bound already, and gets none."""
        streams = [work.sequence for work in plan.work]
        if not all(each.pending == 1 and each.generated_count and not each.prefill_only for each in streams):
            return
        drafts = choose_drafts(streams, self._draft_tokens, self.pace.rates)
        for work in plan.work:
            if guessed := drafts.get(sequence := work.sequence):
                # Drafts take no page that a stream or a prompt may need.
                lacking = self._pages_for(len(sequence.tokens) + len(guessed)) - len(sequence.pages)
                if lacking > 0 and not self._short_of_pages:
                    sequence.pages += self.pool.acquire(new=lacking, spare=len(streams)) or []
                work.drafts = tuple(guessed[: len(sequence.pages) * self._block_size - len(sequence.tokens)])

    def _accept_drafts(self, work: Work, accepted: tuple[Sample, ...]) -> list[JobEvent]:
        """Appends the accepted drafts. The KV of the rest lies beyond `computed`, where the next step overwrites it."""
        sequence = work.sequence
        tokens = [self._append(sequence, sample) for sample in accepted]
        self.advance(sequence, sequence.computed + len(accepted))
        return [Drafted(sequence.job.id, len(work.drafts), len(accepted)), *tokens]

    def _priority_prompts(self) -> Iterator[Sequence]:
        self._priority = deque(each for each in self._priority if not each.pages or each.pending > 1)
        for sequence in self._priority:
            if not sequence.pages:
                self._waiting.remove(sequence)
                self._waiting.appendleft(sequence)
                if not self._admit():
                    return
            yield sequence

    def _victim(self) -> Sequence:
        """Returns the youngest running sequence of the lowest priority."""
        if self._background_running:
            return self._background_running[-1]
        # A prefill for another worker is spared: its peer has pages reserved and is waiting for it.
        youngest_first = (each for each in reversed(self._running) if not each.prefill_only)
        return min(youngest_first, key=lambda each: each.job.priority is Priority.HIGH)

    def _preempt(self, sequence: Sequence) -> None:
        waiting, running = self._queues_of(sequence)
        self._stats.preemptions += 1
        running.remove(sequence)
        self.pool.release(sequence.pages, sequence.is_background)
        sequence.pages, sequence.computed = [], 0
        waiting.appendleft(sequence)

    def _fork(self, lead: Sequence) -> None:
        """Starts the other choices once the prompt has its KV. They share its full pages, and copy the partial one."""
        prompt_length = len(lead.job.prompt)
        if lead.computed < prompt_length:
            return
        full, partial = divmod(prompt_length, self._block_size)
        for follower in lead.followers:
            waiting, running = self._queues_of(follower)
            follower.started, follower.furthest = True, len(follower.tokens) - 1
            self._jobs[lead.job.id].append(follower)
            pages = self.pool.acquire(lead.pages[:full], self._pages_for(len(follower.tokens)) - full)
            if pages is None:
                waiting.appendleft(follower)
                continue
            if partial:
                self._copy_page(lead.pages[full], pages[full])
            follower.pages, follower.computed = pages, prompt_length
            running.append(follower)
        lead.followers = []

    def _count_work(self, work: Work) -> list[JobEvent]:
        sequence = work.sequence
        start, end = sequence.computed, sequence.computed + work.count + len(work.drafts)
        again = self._stats.count_work(start, end, len(sequence.job.prompt), sequence.furthest)
        return [Recomputed(sequence.job.id, again)] if again else []

    def _append(self, sequence: Sequence, sample: Sample) -> Token:
        self._stats.tokens_generated += 1
        position = sequence.generated_count
        sequence.tokens.append(sample.token_id)
        return Token(
            sequence.job.id,
            sequence.choice,
            position,
            sample.token_id,
            sequence.finish_reason(),
            sample.logprob,
            sample.top_logprobs,
        )

    def _retire(self, sequence: Sequence) -> None:
        job_id = sequence.job.id
        for queue in (*self._queues_of(sequence), self._priority):
            if sequence in queue:
                queue.remove(sequence)
        self._reserved.pop(job_id, None)
        self.pool.release(sequence.pages, sequence.is_background)
        self._jobs[job_id].remove(sequence)
        if sequence.followers:
            new_lead, *rest = sequence.followers
            new_lead.followers, new_lead.started, new_lead.unscored = rest, sequence.started, sequence.unscored
            self._jobs[job_id].append(new_lead)
            self._queues_of(new_lead)[0].appendleft(new_lead)
        if not self._jobs[job_id]:
            del self._jobs[job_id]


def _add_prefills(plan: StepPlan, prompts: Iterator[Sequence], budget: int) -> bool:
    """Adds a prefill chunk for each prompt while the budget lasts. Returns whether it added any."""
    left = budget
    while left and (sequence := next(prompts, None)):
        if not sequence.started:
            sequence.started = True
            plan.started.append(Started(sequence.job.id, sequence.computed))
        if sequence.unscored:
            left = min(left, MAX_SCORED_ROWS)
        plan.work.append(Work(sequence, min(sequence.pending, left)))
        left -= plan.work[-1].count
    return left < budget


def _constrain(lead: Sequence, constraints: Constraints | None) -> None:
    if constraints:
        for sequence in (lead, *lead.followers):
            sequence.constraint = constraints[sequence.choice]
