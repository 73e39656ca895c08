"""The seam between the cluster and its shared state."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from kvbaton_core.embeddings.options import EmbeddingFormat
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.rates import StepRates
from kvbaton_core.registry.answers import AnswerMark
from kvbaton_core.registry.limits import LimitReply, LimitUpdate

Role = Literal["prefill", "decode"]
TierKind = Literal["host", "store"]

WORKER_TTL_SECONDS = 10
ROUTER_TTL_SECONDS = 3
REQUEST_TTL_SECONDS = 600
RECENT_TTL_SECONDS = 24 * 3600
TIER_TTL_SECONDS = 60
CHANGES_KEPT = 4096
TIER_PAGE = 500
"""The most changes to a tier's index that one call carries, each way."""
TIER_REMOVALS_KEPT = 50_000


class RegistryError(Exception):
    """The registry cannot be reached. Callers carry on with what they know, and try again."""


@dataclass(frozen=True, slots=True)
class TierRecord:
    """One of a worker's tiers."""

    kind: TierKind
    id: str
    """The same for all workers that share the folder. Empty while it cannot be opened."""
    format_id: str
    """Names the segments that this worker can use."""
    limit_bytes: int
    bytes_per_second: float = 0
    """How fast it has restored lately, or 0 if that is not known."""
    unreadable: bool = False
    problem: str = ""
    speed_is_stale: bool = False
    """It was too slow a while ago, and has had no read since that could show that it has recovered."""

    def seconds_to_read(self, size_bytes: int) -> float:
        """Returns the time of a restore. A tier that is not measured yet is taken to be fast, and so gets measured."""
        if self.unreadable:
            return math.inf
        return size_bytes / self.bytes_per_second if self.bytes_per_second and not self.speed_is_stale else 0.0


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    id: str
    """New for each start, so a restarted worker gets no credit for the cache that it lost."""
    role: Role
    address: str
    kv_address: str
    host: str
    pid: int
    version: str
    kv_format: KvFormat
    page_count: int
    context: int
    """The most tokens in a prompt and its answer."""
    step_tokens: int = 1
    """The most prompt tokens in one step."""
    index_version: int = 0
    draining: bool = False
    """It is about to stop, and wants no new requests."""
    link_bytes_per_second: float = 0
    """How fast KV reaches it from other workers, or 0 if that is not known yet."""
    step_cost: StepRates = field(default_factory=StepRates)
    gap_growth: float = 0
    """The most that it lets a prompt multiply its streams' token gap by, or 0 for no limit."""
    draft_tokens: int = 0
    weight_bits: int | None = None
    kv_bits: int | None = None
    tiers: tuple[TierRecord, ...] = ()
    """The faster comes first."""
    model: str = ""
    """The `Settings.model_id` that it was started for. A worker of an earlier release gives none."""
    adapters: dict[str, str] = field(default_factory=dict)
    """The hash of each LoRA adapter that it can run, by name."""
    retired_adapters: tuple[str, ...] = ()
    """The hashes of those that have lost their names, and that it still runs for open requests."""
    adapter_slots: int = 0
    """The most adapters that one of its steps can have, or 0 for no limit."""
    warm_adapters: tuple[str, ...] = ()
    """The hashes of those that are in its device's slots."""
    embedding: EmbeddingFormat | None = None
    """Set if it embeds, and so generates nothing."""

    def runs_adapter(self, adapter: str) -> bool:
        return adapter in self.adapters.values() or adapter in self.retired_adapters


@dataclass(frozen=True, slots=True)
class RouterRecord:
    id: str
    host: str
    pid: int
    version: str
    grpc: str
    http: str
    draining: bool = False
    active_requests: int = 0
    loads: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The prefill and decode tokens that it has booked, by worker."""
    streams: dict[str, int] = field(default_factory=dict)
    """How many streams those decode tokens are for."""
    queued_requests: int = 0
    models: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Its open and queued requests by model, if it has several."""


@dataclass(frozen=True, slots=True)
class IndexChange:
    """Takes one worker's prefix index from `version - 1` to `version`."""

    worker_id: str
    version: int
    stored: list[bytes]
    evicted: list[bytes]
    whole: bool = False
    """`stored` is the entire index, whatever came before."""


class SegmentEntry(NamedTuple):
    size_bytes: int
    priority: float


class TierCursor(NamedTuple):
    """How far a reader has come through the numbered changes to a tier's index."""

    epoch: str
    """New whenever the registry has lost the index."""
    number: int
    began_at: int
    """The latest number as it began to read. It needs none of the removals before that."""


@dataclass(frozen=True, slots=True)
class TierChanges:
    cursor: TierCursor
    segments: dict[str, SegmentEntry | None]
    """By name, with None for one that was removed. If there are `TIER_PAGE` of them, more may follow."""
    from_start: bool
    """The reader's cursor was of no use, so it must forget what it had."""


@dataclass(frozen=True, slots=True)
class PlacementRecord:
    placement: str
    prefill_worker: str
    decode_worker: str


@dataclass(frozen=True, slots=True)
class HistoryBatch:
    """What one router has noted of its requests since its last batch."""

    writer_id: str
    number: int
    counts: dict[str, int]
    placements: dict[str, PlacementRecord]
    """By request id."""
    records: dict[tuple[str, int], list[bytes]]
    """Of requests that have ended, by the name of their list and the length that it is cut to."""


@dataclass(frozen=True, slots=True)
class StoredResponse:
    id: str
    data: bytes
    continues: list[str]
    """The ids of the earlier responses in its conversation, which are kept for as long as it is."""


class Registry(Protocol):
    """Every method may raise `RegistryError`."""

    async def announce(self, worker: WorkerRecord, change: IndexChange | None) -> bool:
        """Renews a worker's record. Returns False if it was missing or behind, and so its index must be sent whole."""

    async def withdraw(self, worker_id: str) -> None: ...

    async def workers(self) -> list[WorkerRecord]: ...

    async def index(self, worker_id: str) -> IndexChange | None:
        """Returns a worker's whole index, or None if the worker is not registered."""

    async def changes(self, cursor: str | None, wait_seconds: float) -> tuple[str, list[IndexChange]]:
        """Returns the next cursor and the changes after `cursor`, for which it may wait. None means from now."""

    async def sync_tier(
        self, tier_id: str, cursor: TierCursor | None, changes: dict[str, SegmentEntry | None]
    ) -> TierChanges:
        """Applies changes to a tier's index, and returns everyone's after `cursor`. Only a segment's last is kept."""

    async def meet_routers(self, router: RouterRecord) -> list[RouterRecord]:
        """Renews a router's record, and returns those of the others."""

    async def add_history(self, batch: HistoryBatch) -> None:
        """Adds the batch, unless that writer's batch of that number is in already. So sending it again is safe."""

    async def update_limits(self, router_id: str, updates: list[LimitUpdate]) -> list[LimitReply]:
        """Applies each update and judges its claims, with no other router's in between."""

    async def mark_answers(self, marks: list[AnswerMark]) -> list[int | None]:
        """Adds each mark, and returns what `AnswerMarks.add` does for it."""

    async def placement(self, request_id: str) -> PlacementRecord | None: ...

    async def recent_requests(self, list_name: str, count: int) -> list[bytes]: ...

    async def counts(self) -> dict[str, int]: ...

    async def store_response(self, owner: str, response: StoredResponse, limit_bytes: int, seconds: float) -> None:
        """Keeps a response for `seconds`, and drops its owner's oldest ones until they fit in `limit_bytes`."""

    async def responses(self, owner: str, ids: list[str]) -> list[bytes | None]: ...

    async def delete_response(self, owner: str, response_id: str) -> bool:
        """Returns whether there was such a response."""

    async def close(self) -> None: ...
