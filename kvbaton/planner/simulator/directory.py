"""The simulated cluster's workers as its router sees them."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kvbaton.planner.simulator.tiers import WorkerTiers
from kvbaton.planner.simulator.worker import Worker
from kvbaton_core.registry.interface import Role
from router.scheduling.interface import Candidate
from router.scheduling.load import WorkerLoad


@dataclass(eq=False, slots=True)
class SimulatedState(WorkerLoad):
    """A simulated worker with its booked load, and its end of the link."""

    worker: Worker
    tiers: WorkerTiers | None = None
    link_free_at: float = 0.0
    link_seconds: float = 0.0
    candidate: Candidate = field(init=False)
    """Filled in again for each request, which is quicker than making a new one."""

    def __post_init__(self) -> None:
        self.candidate = Candidate(self.record.id, self.record.role, self.record.kv_format, 0, 0, 0)

    def set_role(self, role: Role) -> None:
        self.record, self.candidate.role = replace(self.record, role=role), role

    def carry(self, tokens: int, now: float) -> float:
        """Returns the time at which a chunk will be through. Each end of a link carries one at a time."""
        kind = self.worker.kind
        seconds = tokens * kind.kv_bytes_per_token / kind.link.bytes_per_second
        self.link_seconds += seconds
        self.link_free_at = max(self.link_free_at, now) + seconds
        # Attention replicas carry several at once, each over its own share of the link.
        return self.link_free_at + (kind.replicas - 1) * seconds + kind.link.latency


def candidates_for(prompt: int, answer: int, prefix: list[Any], states: list[SimulatedState]) -> list[Candidate]:
    """Returns the workers whose context holds the prompt. Unlike a real router's, this prefix index is never behind."""
    candidates = []
    for state in states:
        if (spare := state.record.context - prompt) > 0:
            candidate = state.candidate
            candidate.uncached_tokens, candidate.fits_answer, candidate.prefix = prompt, spare >= answer, None
            candidate.prefill_load, candidate.decode_load = state.prefill_load, state.decode_load
            if prefix and (cached := state.worker.scheduler.pool.prefix_length(prefix)):
                candidate.uncached_tokens -= cached * state.worker.page_tokens
                candidate.prefix = prefix[cached - 1]
            if state.tiers:
                candidate.count_saved(state.record, prompt, partial(state.tiers.reach, prefix))
            candidates.append(candidate)
    return candidates
