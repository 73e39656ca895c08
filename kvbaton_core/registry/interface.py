"""The seam between the cluster and its shared state."""

from dataclasses import dataclass
from typing import Literal, Protocol

from kvbaton_core.kv.format import KvFormat

Role = Literal["prefill", "decode"]

WORKER_TTL_SECONDS = 10
REQUEST_TTL_SECONDS = 600
CHANGES_KEPT = 4096


class RegistryError(Exception):
    """The registry cannot be reached. Callers carry on with what they know, and try again."""


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    id: str
    """New for each start, so a restarted worker gets no credit for the cache that it lost."""
    role: Role
    address: str
    host: str
    pid: int
    kv_format: KvFormat
    page_count: int
    context: int
    """The most tokens in a prompt and its answer."""
    index_version: int = 0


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


class Registry(Protocol):
    """Every method may raise `RegistryError`."""

    async def announce(self, worker: WorkerRecord, change: IndexChange | None) -> bool:
        """Renews a worker's record. Returns False if there was none, and so its index must be sent whole."""

    async def withdraw(self, worker_id: str) -> None: ...

    async def workers(self) -> list[WorkerRecord]: ...

    async def index(self, worker_id: str) -> IndexChange | None:
        """A worker's whole index, or None if the worker is not registered."""

    async def changes(self, cursor: str | None, wait_seconds: float) -> tuple[str, list[IndexChange]]:
        """The changes after `cursor`, waiting for one if there are none, and the next cursor. None means from now."""

    async def record_placement(self, request_id: str, placement: PlacementRecord) -> None: ...

    async def placement(self, request_id: str) -> PlacementRecord | None: ...

    async def add_counts(self, counts: dict[str, int]) -> None: ...

    async def counts(self) -> dict[str, int]: ...

    async def close(self) -> None: ...
