"""Chooses the workers for a request: a pure function of the prompt, each worker's cache and its booked load."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.interface import Role
from kvbaton_core.settings import PlacementMode

# Costs are in prompt tokens to compute. These say what other work counts for, beside one of those.
_DECODE_WEIGHT = 0.25  # a token in the context of a running stream
_TRANSFER_WEIGHT = 0.25  # a token of KV to ship

# `auto` does not split when the decode worker lacks no more of the prompt than this.
_TRIVIAL_TOKENS = 16
_FOLLOW_UP_TOKENS = 128  # provided that it has at least half, as it does for the next turn of a chat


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

    @property
    def is_split(self) -> bool:
        return self.prefill != self.decode

    @property
    def kind(self) -> str:
        return "split" if self.is_split else "colocated"


def place(prompt_tokens: int, max_tokens: int, candidates: Sequence[Candidate], mode: PlacementMode) -> Placement:
    writers = [candidate for candidate in candidates if candidate.fits_answer]
    if not writers:
        raise KvbatonError(StatusCode.UNAVAILABLE, "no worker is ready")
    if mode == "colocated":
        return _whole(writers)
    prefillers = sorted([c for c in candidates if c.role == "prefill"], key=attrgetter("compute_cost"))
    decoders = sorted([c for c in writers if c.role == "decode"], key=attrgetter("receive_cost"))
    if not prefillers or not decoders:
        return _whole(writers)
    if mode == "auto" and max_tokens == 1:  # nothing to decode
        return _whole(prefillers)
    if mode == "auto" and _little_to_compute(prompt_tokens, decoders[0].uncached_tokens):
        return _whole(decoders[:1])
    for decoder in decoders:
        for prefiller in prefillers:
            if prefiller.kv_format.mismatch(decoder.kv_format) is None:
                return Placement(prefiller.id, decoder.id)
    return _whole(writers)  # pools that cannot pair are refused at start, but a rollout may pass through this


def _whole(candidates: Sequence[Candidate]) -> Placement:
    best = min(candidates, key=attrgetter("compute_cost"))
    return Placement(best.id, best.id)


def _little_to_compute(prompt_tokens: int, uncached: int) -> bool:
    return uncached <= _TRIVIAL_TOKENS or uncached <= min(_FOLLOW_UP_TOKENS, prompt_tokens // 2)
