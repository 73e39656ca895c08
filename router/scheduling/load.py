"""The load that a router has booked on each worker. A live router and a simulated one both keep it this way."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from kvbaton_core.balance import Demand
from kvbaton_core.jobs import Sampling
from kvbaton_core.registry.interface import WorkerRecord

USUAL_ANSWER_TOKENS = 256  # max_tokens is often the whole context, which says nothing about the load to come


@dataclass(eq=False, slots=True, kw_only=True)
class Load:
    record: WorkerRecord
    prefill_load: int = 0
    decode_load: int = 0
    prompts: int = 0
    """Requests that it has yet to give a token."""
    streams: int = 0
    kv_load: int = 0
    """Tokens of KV that its streams are expected to hold."""
    prefixes: Counter[Hashable] = field(default_factory=Counter)
    """How many of its streams began with each cached prefix, which `kv_load` counts once."""
    others_prefill_load: int = 0
    """Booked by other routers, as of a moment ago."""
    others_decode_load: int = 0
    others_streams: int = 0


L_co = TypeVar("L_co", bound=Load, covariant=True)


class Loads(Protocol[L_co]):
    """One router's view of the cluster."""

    router_count: int
    ttft: float
    tpot: float

    @property
    def on_room(self) -> Callable[[], None]: ...

    @property
    def demand(self) -> Demand | None: ...

    @property
    def workers(self) -> Mapping[str, L_co]: ...


class Shape(Protocol):
    """All that placement knows of a request."""

    @property
    def prompt(self) -> Sized: ...

    @property
    def sampling(self) -> Sampling: ...

    @property
    def choice_count(self) -> int: ...
