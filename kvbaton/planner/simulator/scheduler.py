"""The workers' scheduler, over sequences that have a length and names for their pages, but no real tokens."""

from dataclasses import dataclass
from typing import Any, cast

from kvbaton_core.engine.scheduler import Scheduler, StepPlan
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.jobs import Job


@dataclass(frozen=True, slots=True)
class BlankJob(Job):
    page_names: Any = ()
    """Integers that stand for the hash of each page of the prompt and its answer. Empty if nothing is cached."""


def blank_tokens(count: int) -> list[int]:
    """The scheduler only counts them, and a byte each is far quicker to make than a list."""
    return cast("list[int]", bytearray(count))


class _BlankSequence(Sequence):
    __slots__ = ()
    job: BlankJob

    @classmethod
    def of(cls, job: Job, choice: int, generated: list[int], prefill_only: bool = False) -> Sequence:
        sequence = cls(job, choice, job.prompt.copy(), prefill_only)
        sequence.resume_from(generated)
        return sequence

    def block_hashes(self, block_size: int) -> Any:
        return self.job.page_names


class BlankScheduler(Scheduler):
    sequence_type = _BlankSequence

    def __init__(self, page_count: int, page_tokens: int, step_tokens: int, max_running: int | None) -> None:
        super().__init__(page_count, page_tokens, step_tokens, lambda source, target: None)
        self._max_running = max_running

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def is_short(self) -> bool:
        return self._short_of_pages

    def advance(self, sequence: Sequence, computed: int) -> None:
        if cast("BlankJob", sequence.job).page_names:
            super().advance(sequence, computed)
        else:
            sequence.computed, sequence.furthest = computed, max(sequence.furthest, computed)

    def plan_for_replicas(self, running: list[Sequence], budget: int, replica_tokens: int) -> StepPlan:
        """Plans a step in which no prompt gets more than the tokens of the one attention replica that has it."""
        plan = StepPlan()
        while (more := self.plan(running, budget)).work:
            for work in more.work:
                work.count = min(work.count, replica_tokens)
                budget = max(0, budget - work.count)
            planned = {work.sequence for work in more.work}
            running = [each for each in running if each not in planned]
            plan.work += more.work
            plan.started += more.started
        return plan

    def record(self, sequence: Sequence, tokens: int) -> bool:
        """Does what `update` does for some of a prompt's tokens, without events. Returns whether they were its last."""
        self.advance(sequence, sequence.computed + tokens)
        if sequence.pending:
            return False
        sequence.tokens.append(0)
        if sequence.prefill_only:
            self._running.remove(sequence)
        elif sequence.finish_reason():
            self._retire(sequence)
        return True

    def _admit(self) -> Sequence | None:
        return None if self._max_running and len(self._running) >= self._max_running else super()._admit()
