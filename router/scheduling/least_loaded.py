"""Chooses the workers for a request by counting tokens: those that each has cached, and those booked on it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import PlacementMode

# Costs are in prompt tokens to compute. These say what other work counts for, beside one of those.
_DECODE_WEIGHT = 0.25  # a token in the context of a running stream
_TRANSFER_WEIGHT = 0.25  # a token of KV to ship

Reason = Literal[
    "setting",
    "recovery",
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


@dataclass(slots=True)  # not frozen, which would make it three times slower to build
class Candidate:
    """A worker, as seen for one request."""

    id: str
    role: Role
    kv_format: KvFormat
    uncached_tokens: int
    prefill_load: int
    """Prompt tokens that it has yet to compute."""
    decode_load: int
    """Tokens in the contexts of the streams that it serves."""
    fits_answer: bool = True
    """If its context has room for the prompt alone, it can still read that for another worker."""
    prefix: Hashable = None
    """The name of the last block of the prompt that it has cached."""

    @property
    def compute_cost(self) -> float:
        return self.prefill_load + _DECODE_WEIGHT * self.decode_load + self.uncached_tokens

    @property
    def receive_cost(self) -> float:
        return self.prefill_load + _DECODE_WEIGHT * self.decode_load + _TRANSFER_WEIGHT * self.uncached_tokens


@dataclass(frozen=True, slots=True)
class Placement:
    """Worker ids. They are the same when one worker runs the request whole."""

    prefill: str
    decode: str
    reason: Reason = field(default="setting", compare=False)

    @property
    def is_split(self) -> bool:
        return self.prefill != self.decode

    @property
    def kind(self) -> str:
        return "split" if self.is_split else "colocated"


def place(max_tokens: int, candidates: Sequence[Candidate], mode: PlacementMode) -> Placement:
    """Without forecasts, `auto` is `split`."""
    writers = [candidate for candidate in candidates if candidate.fits_answer]
    if not writers:
        raise KvbatonError(StatusCode.UNAVAILABLE, "no worker is ready")
    if mode == "colocated":
        return _whole(writers, "setting")
    prefillers = sorted([c for c in candidates if c.role == "prefill"], key=attrgetter("compute_cost"))
    decoders = sorted([c for c in writers if c.role == "decode"], key=attrgetter("receive_cost"))
    if prefillers and max_tokens == 1:
        return _whole(prefillers[:1], "one_token")
    for decoder in decoders:
        for prefiller in prefillers:
            if prefiller.kv_format.mismatch(decoder.kv_format) is None:
                return Placement(prefiller.id, decoder.id)
    return _whole(writers, "no_pair")


def _whole(candidates: Sequence[Candidate], reason: Reason) -> Placement:
    best = min(candidates, key=attrgetter("compute_cost"))
    return Placement(best.id, best.id, reason)
