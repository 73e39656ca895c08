"""The simulated router's view of its workers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kvbaton.planner.simulator.worker import Worker
from kvbaton_core.balance import Demand
from kvbaton_core.registry.interface import Role
from router.scheduling.least_loaded import Candidate
from router.scheduling.load import Load


@dataclass(eq=False, slots=True)
class Member(Load):
    worker: Worker
    link_free_at: float = 0.0
    link_seconds: float = 0.0
    candidate: Candidate = field(init=False)
    """Filled in again for each request, which is quicker than making a new one."""

    def __post_init__(self) -> None:
        self.candidate = Candidate(self.record.id, self.record.role, self.record.kv_format, 0, 0, 0)

    def set_role(self, role: Role) -> None:
        self.record, self.candidate.role = replace(self.record, role=role), role

    def carry(self, tokens: int, now: float) -> float:
        """Its end of a link carries one chunk at a time. Returns when this one is through."""
        kind = self.worker.kind
        seconds = tokens * kind.kv_bytes_per_token / kind.link.bytes_per_second
        self.link_seconds += seconds
        self.link_free_at = max(self.link_free_at, now) + seconds
        return self.link_free_at + kind.link.latency


@dataclass(slots=True)
class View:
    """One router's, with an index of the caches that is never behind."""

    workers: dict[str, Member]
    page_tokens: int
    on_room: Callable[[], None]
    ttft: float
    tpot: float
    demand: Demand | None
    router_count: int = 1
    _listed: list[Member] = field(init=False)

    def __post_init__(self) -> None:
        self._listed = list(self.workers.values())

    def usable(self) -> list[Member]:
        return self._listed

    def candidates(self, prompt: int, answer: int, page_names: list[bytes]) -> list[Candidate]:
        reusable, candidates = page_names[: (prompt - 1) // self.page_tokens], []
        for member in self._listed:
            if (room := member.record.context - prompt) > 0:
                candidate = member.candidate
                candidate.uncached_tokens, candidate.fits_answer, candidate.prefix = prompt, room >= answer, None
                candidate.prefill_load, candidate.decode_load = member.prefill_load, member.decode_load
                if reusable and (cached := len(member.worker.scheduler.pool.find_prefix(reusable))):
                    candidate.uncached_tokens, candidate.prefix = (
                        prompt - cached * self.page_tokens,
                        reusable[cached - 1],
                    )
                candidates.append(candidate)
        return candidates
