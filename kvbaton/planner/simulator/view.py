"""What the router's placement and booking code reads, in the shapes that it has in a live router."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from kvbaton.planner.simulator.worker import Worker
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.interface import Role
from router.placement import Candidate


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    role: Role
    kv_format: KvFormat
    page_count: int
    context: int
    step_tokens: int


@dataclass(eq=False, slots=True)
class Member:
    record: Record
    worker: Worker
    prefill_load: int = 0
    decode_load: int = 0
    prompts: int = 0
    kv_load: int = 0
    prefixes: Counter[Hashable] = field(default_factory=Counter)
    others_decode_load: int = 0
    link_free_at: float = 0.0
    link_seconds: float = 0.0
    candidate: Candidate = field(init=False)
    """Filled in again for each request, which is quicker than making a new one."""

    def __post_init__(self) -> None:
        self.candidate = Candidate(self.record.id, self.record.role, self.record.kv_format, 0, 0, 0)


@dataclass(slots=True)
class View:
    """One router's, with an index of the caches that is never behind."""

    members: dict[str, Member]
    page_tokens: int
    on_room: Callable[[], None]
    router_count: int = 1
    _listed: list[Member] = field(init=False)

    def __post_init__(self) -> None:
        self._listed = list(self.members.values())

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
