"""The seam between the cluster and its shared state."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from kvbaton_core.kv.format import KvFormat
from kvbaton_core.rates import StepRates

Role = Literal["prefill", "decode"]

WORKER_TTL_SECONDS = 10
ROUTER_TTL_SECONDS = 3
REQUEST_TTL_SECONDS = 600
RECENT_TTL_SECONDS = 24 * 3600
CHANGES_KEPT = 4096


class RegistryError(Exception):
    """The registry cannot be reached. Callers carry on with what they know, and try again."""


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


@dataclass(frozen=True, slots=True)
class IndexChange:
    """Takes one worker's prefix index from `version - 1` to `version`."""

    worker_id: str
    version: int
    stored: list[bytes]
    evicted: list[bytes]
    whole: bool = False
    """`stored` is the entire index, whatever came before."""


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
        """Renews a worker's record. Returns False if there was none, and so its index must be sent whole."""

    async def withdraw(self, worker_id: str) -> None: ...

    async def workers(self) -> list[WorkerRecord]: ...

    async def index(self, worker_id: str) -> IndexChange | None:
        """Returns a worker's whole index, or None if the worker is not registered."""

    async def changes(self, cursor: str | None, wait_seconds: float) -> tuple[str, list[IndexChange]]:
        """Returns the next cursor and the changes after `cursor`, for which it may wait. None means from now."""

    async def meet_routers(self, router: RouterRecord) -> list[RouterRecord]:
        """Renews a router's record, and returns those of the others."""

    async def add_history(self, batch: HistoryBatch) -> None:
        """Adds the batch, unless that writer's batch of that number is in already. So sending it again is safe."""

    async def placement(self, request_id: str) -> PlacementRecord | None: ...

    async def recent_requests(self, list_name: str, count: int) -> list[bytes]: ...

    async def counts(self) -> dict[str, int]: ...

    async def store_response(self, owner: str, response: StoredResponse, limit_bytes: int, seconds: float) -> None:
        """Keeps a response for `seconds`, and drops its owner's oldest ones until they fit in `limit_bytes`."""

    async def responses(self, owner: str, ids: list[str]) -> list[bytes | None]: ...

    async def delete_response(self, owner: str, response_id: str) -> bool:
        """Returns whether there was such a response."""

    async def close(self) -> None: ...
