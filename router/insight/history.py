"""The router's one account of its requests. It goes to the registry in batches, so any router can answer for all."""

import asyncio
import contextlib
import hashlib
import logging
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Priority
from kvbaton_core.registry.interface import HistoryBatch, PlacementRecord, Registry, RegistryError
from router.errors import RATE_LIMITED
from router.insight.counts import count_refusal, count_request, merge_counts
from router.insight.record import Record, pack_record
from router.insight.tallies import OpenRequest, Tallier, Tally, Viewer, pack_tally
from router.scheduling.interface import Placement

if TYPE_CHECKING:
    from router.insight.spans import Spans

T = TypeVar("T")
logger = logging.getLogger(__name__)
KEPT = 5000
KEPT_FOR_A_TENANT = 500
_TALLIES_KEPT = 2000
_FLUSH_SECONDS = 0.5
_BATCH_REQUESTS = 200  # a backlog sent at once would hold up every stream, and leave megabytes of free heap
_READ_SECONDS = 2


class History:
    def __init__(self, registry: Registry) -> None:
        self.router_id = ""
        self.default_model = ""
        """Set only if there are several models. Each then has accounts of its own, beside those of the cluster."""
        self.spans: Spans | None = None
        self._registry = registry
        self._writer_id, self._batch_count = secrets.token_hex(8), 0
        self._counts = defaultdict[str, Counter[str]](Counter)  # by model
        self._placements: deque[tuple[str, PlacementRecord]] = deque(maxlen=KEPT)
        self._records: deque[tuple[str, str, bytes]] = deque(maxlen=KEPT)  # with their tenants and models
        self._tallier = Tallier()
        self._unconfirmed: HistoryBatch | None = None
        self._flushing = asyncio.Lock()

    def note_refusal(
        self, error: KvbatonError, tenant: str = "", priority: Priority | None = None, model: str = ""
    ) -> None:
        """Counts a request that leaves no record. The doctor takes one whose model is not known for the default's."""
        code = "rate_limited" if error.reason == RATE_LIMITED else error.code.name.lower()
        count_refusal(self._counts[self._account(model)], code)
        if error.reason == "LOAD_FAILED" and not model:
            return  # it was for a model that this router lacks, and is no fault of the default one
        account = self._account(model or self.default_model)
        self._tallier.note_refusal(error, tenant, priority is Priority.BACKGROUND, account)

    def note_start(
        self, unique_id: str, tenant: str, ttft_target: float, waiting: Callable[[], float], model: str = ""
    ) -> None:
        """Follows a request that has targets until `note_end`, so that one that never ends is seen too.

        `waiting` gives the seconds for which it has had no token.
        """
        self._tallier.open[unique_id] = OpenRequest(tenant, ttft_target, waiting, self._account(model))

    def note_placement(self, request_id: str, placement: Placement) -> None:
        record = PlacementRecord(placement.kind, placement.prefill.id, placement.decode.id)
        self._placements.append((request_id, record))

    def note_end(self, record: Record, tenant: str) -> None:
        self._tallier.open.pop(record.unique_id, None)
        account = self._account(record.model)
        self._records.append((tenant, account, pack_record(record)))
        count_request(self._counts[account], record)
        if self.spans:
            self.spans.add(record)
        if record.outcome == "failed":  # without the message, which may quote the client
            name = f"{record.id} ({record.server_id})" if record.server_id else record.id
            logger.warning("request %s failed with %s after %.1f s", name, record.error, record.total_ms / 1000)

    async def recent(self, tenant: str, count: int, model: str = "") -> list[bytes]:
        """Returns the last packed records of a tenant and a model, where empty is all. Raises `KvbatonError`."""
        return await self._read(_list_name(tenant, self._account(model)), min(count, KEPT))

    async def tallies(self, tenant: str, model: str = "") -> list[bytes]:
        """Returns the same of every router's packed tallies, oldest first, for this model or else the default."""
        return await self._read(_tallies_name(tenant, self._account(model or self.default_model)), _TALLIES_KEPT)

    def _account(self, model: str) -> str:
        """Returns the name that a model's accounts are kept under. Those of an only model are the cluster's."""
        return model if self.default_model else ""

    async def _read(self, list_name: str, count: int) -> list[bytes]:
        try:
            async with asyncio.timeout(_READ_SECONDS):
                await self._flush()
                return await self._registry.recent_requests(list_name, count)
        except (RegistryError, TimeoutError):
            message = "the registry, which keeps recent requests, cannot be reached"
            raise KvbatonError(StatusCode.FAILED_PRECONDITION, message) from None

    async def counts(self) -> dict[str, int] | None:
        """Returns the cluster's counts, or None while the registry is out of reach.

        They come from the registry alone, or a count could fall from one router's answer to the next one's.
        """
        with contextlib.suppress(RegistryError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                await self._flush()
                return await self._registry.counts()
        return None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            with contextlib.suppress(RegistryError):
                await self._flush()

    async def close(self) -> None:
        if self._counts or self._records or self._unconfirmed:
            await self.counts()
        if self.spans:
            await asyncio.to_thread(self.spans.close)

    async def _flush(self) -> None:
        """Writes all that is noted. A batch with no reply is sent again as it was, and the registry adds it once."""
        async with self._flushing:
            if self._unconfirmed:
                await self._registry.add_history(self._unconfirmed)
                self._unconfirmed = None
            tallies = self._tallier.take(self.router_id)
            backlog = max(len(self._placements), len(self._records), bool(self._counts or tallies))
            for _ in range(0, backlog, _BATCH_REQUESTS):
                self._unconfirmed, tallies = self._take_batch(tallies), {}
                await self._registry.add_history(self._unconfirmed)
                self._unconfirmed = None

    def _take_batch(self, tallies: dict[Viewer, Tally]) -> HistoryBatch:
        records: dict[tuple[str, int], list[bytes]] = defaultdict(list)
        for tenant, model, packed in _take_oldest(self._records):
            for account in {"", model}:
                records[_list_name("", account), KEPT].append(packed)
                if tenant:
                    records[_list_name(tenant, account), KEPT_FOR_A_TENANT].append(packed)
        for viewer, tally in tallies.items():
            records[_tallies_name(*viewer), _TALLIES_KEPT].append(pack_tally(tally))
        self._batch_count += 1
        placements, counts = dict(_take_oldest(self._placements)), merge_counts(self._counts)
        self._counts.clear()
        return HistoryBatch(self._writer_id, self._batch_count, counts, placements, records)


def _take_oldest(unsent: deque[T]) -> list[T]:
    return [unsent.popleft() for _ in range(min(len(unsent), _BATCH_REQUESTS))]


def _list_name(tenant: str, model: str) -> str:
    """Names a tenant's and a model's own list: there is nothing to filter, and a busy one pushes out no other's."""
    name = hashlib.sha256(f"shelf of {tenant}".encode()).hexdigest()[:32] if tenant else "all"  # as stored
    return f"{name}:model:{model}" if model else name


def _tallies_name(tenant: str, model: str) -> str:
    return f"{_list_name(tenant, '')}:tallies" + (f":{model}" if model else "")
