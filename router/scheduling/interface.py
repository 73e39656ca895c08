"""What scheduling is given, and what it decides."""

from collections.abc import Callable, Hashable, Sized
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

from kvbaton_core.jobs import Priority, Sampling
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.rates import restore_pays
from kvbaton_core.registry.interface import Role, TierRecord, WorkerRecord

# Costs are in prompt tokens to prefill. These say what other work counts for, beside one of those.
_DECODE_WEIGHT = 0.25  # a token in the context of a running stream
_TRANSFER_WEIGHT = 0.25  # a token of KV to transfer
_RESTORE_WEIGHT = 0.1  # a token of KV to restore from a tier

Reason = Literal[
    "setting",
    "recovery",
    "background",
    "one_token",
    "no_pair",
    "spares_streams",
    "sooner",
    "short_prompt",
    "cached",
    "slow_link",
    "prefill_busy",
    "decode_busy",
]
"""docs/placement.md explains each."""
Shortage = Literal["", "prefill", "decode_memory", "decode_time"]
"""What a queued request waits for."""


class RequestShape(Protocol):
    """All that scheduling knows of a request."""

    @property
    def prompt(self) -> Sized: ...

    @property
    def sampling(self) -> Sampling: ...

    @property
    def choice_count(self) -> int: ...

    @property
    def priority(self) -> Priority: ...


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """A router's event loop, or the simulator's clock."""

    def time(self) -> float: ...

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer: ...


@dataclass(slots=True)  # not frozen, which would make it three times slower to build
class Candidate:
    """A worker, as seen for one request."""

    id: str
    role: Role
    kv_format: KvFormat
    uncached_tokens: int
    prefill_load: int
    """Prompt tokens that it has yet to prefill."""
    decode_load: int
    """Tokens in the contexts of its streams."""
    fits_answer: bool = True
    """False if its context holds only the prompt, which it can still prefill for another worker."""
    prefix: Hashable = None
    """The hash of the last block of the prompt that it has cached."""
    saved_tokens: int = 0
    """Those of `uncached_tokens` that it would restore from its tiers, rather than compute."""
    restore_seconds: float = 0

    @property
    def tokens_to_compute(self) -> int:
        return self.uncached_tokens - self.saved_tokens

    @property
    def compute_cost(self) -> float:
        own = self.uncached_tokens - (1 - _RESTORE_WEIGHT) * self.saved_tokens
        return self.prefill_load + _DECODE_WEIGHT * self.decode_load + own

    @property
    def receive_cost(self) -> float:
        return self.prefill_load + _DECODE_WEIGHT * self.decode_load + _TRANSFER_WEIGHT * self.uncached_tokens

    def compute_cost_with(self, prefill_load: float, decode_load: float) -> float:
        """Returns `compute_cost` with so much more load."""
        return self.compute_cost + prefill_load + _DECODE_WEIGHT * decode_load

    def count_saved(self, worker: WorkerRecord, prompt_tokens: int, reach: Callable[[TierRecord, int], int]) -> None:
        """Counts the tokens that the worker would restore. `reach` says where a tier's copy ends, from a token on."""
        start = cached = prompt_tokens - self.uncached_tokens
        self.restore_seconds = 0
        for tier in worker.tiers:
            if (end := reach(tier, start)) > start:
                seconds = tier.seconds_to_read(self.kv_format.size_bytes(end - start))
                if restore_pays(seconds, worker.step_cost, start, end):
                    start, self.restore_seconds = end, self.restore_seconds + seconds
        self.saved_tokens = start - cached

    def is_far_warmer(self, tokens_to_compute: int) -> bool:
        """Returns whether it has less than half of so many tokens to compute."""
        return 2 * self.tokens_to_compute < tokens_to_compute

    def can_send_to(self, other: "Candidate") -> bool:
        ours, theirs = self.kv_format, other.kv_format
        return not ours.immovable if ours is theirs else _can_pair(ours, theirs)


@lru_cache(maxsize=64)  # each placement asks many times, and formats that differ are compared field by field
def _can_pair(ours: KvFormat, theirs: KvFormat) -> bool:
    return ours.mismatch(theirs) is None


class Placement(NamedTuple):
    """Where a request runs, and why. A colocated request has one worker in both places."""

    prefill: Candidate
    decode: Candidate
    reason: Reason = "setting"
    prefix_source: Candidate | None = None
    """A worker with a longer cached or saved prefix, which the prefill worker fetches first."""

    @property
    def is_split(self) -> bool:
        return self.prefill.id != self.decode.id

    @property
    def kind(self) -> str:
        return "split" if self.is_split else "colocated"
