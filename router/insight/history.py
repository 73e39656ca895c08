"""Notes each request as it ends, and shares that through the registry, so that any router can answer for all."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections import Counter, defaultdict, deque
from typing import TYPE_CHECKING

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.registry.interface import Registry, RegistryError
from router.insight.counts import count_refusal, count_request
from router.insight.record import MOST_PREFIXES, PREFIX_DIGITS, PREFIX_TOKENS, Outcome, Record, pack_record
from router.lifecycle.generation import Generation
from router.processing.output import OutputProcessor
from router.workers.directory import PromptBlocks

if TYPE_CHECKING:
    from router.insight.spans import Spans

logger = logging.getLogger(__name__)
KEPT = 5000
_KEPT_FOR_A_TENANT = 500
_SHARE_SECONDS = 0.5
_READ_SECONDS = 2
_EVERYONE = "all"


class History:
    def __init__(self, registry: Registry) -> None:
        self.router_id = ""
        self.spans: Spans | None = None
        self._registry = registry
        self._unsent: deque[tuple[str, bytes]] = deque(maxlen=KEPT)  # with their tenants
        self._counts: Counter[str] = Counter()
        self._sharing = asyncio.Lock()

    def turned_away(self, error: KvbatonError) -> None:
        """For a request that never got as far as an id."""
        count_refusal(self._counts, error.code.name.lower())

    def ended(self, generation: Generation, tenant: str, error: KvbatonError | None) -> None:
        request, timeline = generation.request, generation.timeline
        outcome, code = _outcome(generation.answer, error)
        seconds = time.monotonic() - request.arrived_at
        record = Record(
            id=request.id,
            arrived_at=time.time() - seconds,
            router=self.router_id,
            outcome=outcome,
            error=code,
            choices=request.choice_count,
            total_ms=seconds * 1000,
            admission_ms=timeline.admission_ms,
            waited_for=timeline.waited_for,
            timings=timeline.timings(generation.answer.token_count),
            prefixes=_prefixes(generation.blocks),
        )
        self._unsent.append((tenant, pack_record(record)))
        count_request(self._counts, record)
        if self.spans:
            self.spans.add(record)
        if outcome == "failed":  # without the message, which may quote the client
            logger.warning("request %s failed with %s after %.1f s", request.id, code, seconds)

    async def recent(self, tenant: str, count: int) -> list[bytes]:
        """Packed records. An empty tenant sees everyone's. Raises `KvbatonError`."""
        try:
            async with asyncio.timeout(_READ_SECONDS):
                await self._share()
                return await self._registry.recent_requests(_list_name(tenant), min(count, KEPT))
        except (RegistryError, TimeoutError):
            message = "the registry, which keeps recent requests, cannot be reached"
            raise KvbatonError(StatusCode.FAILED_PRECONDITION, message) from None

    async def counts(self) -> dict[str, int] | None:
        """Only what the registry has, or a count could fall from one router's answer to the next one's."""
        with contextlib.suppress(RegistryError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                await self._share()
                return await self._registry.counts()
        return None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SHARE_SECONDS)
            with contextlib.suppress(RegistryError):
                await self._share()

    async def close(self) -> None:
        if self._counts:
            await self.counts()
        if self.spans:
            await asyncio.to_thread(self.spans.close)

    async def _share(self) -> None:
        async with self._sharing:
            if counts := self._counts.copy():
                await self._registry.add_counts(dict(counts))
                self._counts -= counts
            # If this fails they are dropped, since the registry may have taken them before it went silent.
            unsent, self._unsent = self._unsent, deque(maxlen=KEPT)
            by_tenant: dict[str, list[bytes]] = defaultdict(list)
            for tenant, packed in unsent:
                by_tenant[""].append(packed)
                if tenant:
                    by_tenant[tenant].append(packed)
            for tenant, records in by_tenant.items():
                await self._registry.add_requests(_list_name(tenant), records, _KEPT_FOR_A_TENANT if tenant else KEPT)


def _list_name(tenant: str) -> str:
    """Each tenant has a list of its own, so there is nothing to filter, and a busy one pushes out no other's."""
    return hashlib.sha256(f"shelf of {tenant}".encode()).hexdigest()[:32] if tenant else _EVERYONE


def _outcome(answer: OutputProcessor, error: KvbatonError | None) -> tuple[Outcome, str]:
    if answer.finished and not error:
        return "ok", ""
    if not error:  # the client left, or read too slowly
        return "cancelled", ""
    code = error.code
    is_refusal = code in (StatusCode.RESOURCE_EXHAUSTED, StatusCode.INVALID_ARGUMENT) and not answer.token_count
    return "refused" if is_refusal else "failed", code.name.lower()


def _prefixes(blocks: PromptBlocks) -> str:
    """A short name for each run of tokens and all before it, from the hashes that placement has made already."""
    size = min((size for size in blocks if PREFIX_TOKENS % size == 0), default=PREFIX_TOKENS)
    step = PREFIX_TOKENS // size
    return b"".join(each[: PREFIX_DIGITS // 2] for each in blocks[size][step - 1 : step * MOST_PREFIXES : step]).hex()
