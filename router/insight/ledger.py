"""Writes placements and hit counts to the registry in the background, so that no request waits for it."""

import asyncio
import contextlib
from collections import Counter, deque

from kvbaton_core.registry.interface import PlacementRecord, Registry, RegistryError
from kvbaton_core.results import Timings, Usage
from router.scheduling.least_loaded import Placement

COUNT_NAMES = (
    *("requests", "split_requests", "cache_hits"),
    *("prompt_tokens", "cached_tokens", "fetched_tokens", "completion_tokens"),
)
_UNSENT_PLACEMENTS = 4096
_RETRY_SECONDS = 1.0


class Ledger:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._placements: deque[tuple[str, PlacementRecord]] = deque(maxlen=_UNSENT_PLACEMENTS)
        self._counts: Counter[str] = Counter()
        self._dirty = asyncio.Event()
        self._writing = asyncio.Lock()

    def placed(self, request_id: str, placement: Placement) -> None:
        self._placements.append((request_id, PlacementRecord(placement.kind, placement.prefill, placement.decode)))
        self._dirty.set()

    def finished(self, usage: Usage, timings: Timings) -> None:
        self._counts.update(
            requests=1,
            split_requests=int(timings.placement == "split"),
            cache_hits=int(usage.cached_tokens > 0),
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            fetched_tokens=timings.fetched_n,
            completion_tokens=usage.completion_tokens,
        )
        self._counts[f"{timings.placement}:{timings.placement_reason}"] += 1
        self._dirty.set()

    async def totals(self) -> Counter[str] | None:
        """Over the whole cluster, or None while the registry is out of reach. It has `placement:reason` keys too."""
        with contextlib.suppress(RegistryError, TimeoutError):
            async with asyncio.timeout(_RETRY_SECONDS), self._writing:
                return Counter(await self._registry.counts()) + self._counts
        return None

    async def run(self) -> None:
        while True:
            await self._dirty.wait()
            self._dirty.clear()
            try:
                await self._write()
            except RegistryError:
                self._dirty.set()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _write(self) -> None:
        async with self._writing:
            if counts := self._counts.copy():
                await self._registry.add_counts(dict(counts))
                self._counts -= counts
        while self._placements:
            await self._registry.record_placement(*self._placements.popleft())
