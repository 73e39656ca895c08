"""Keeps the link rate in a worker's record true: from its real transfers, and from a probe when there are none."""

import asyncio
import logging
import random
import time

from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.kv.meter import LinkMeter
from kvbaton_core.kv.probe import PROBE, probe_link
from kvbaton_core.kv.transport import KvSource, Transport
from kvbaton_core.registry.announcer import Announcer
from kvbaton_core.registry.interface import Registry, RegistryError, WorkerRecord

logger = logging.getLogger(__name__)
_PUBLISH_SECONDS = 0.5
_NOTABLE_CHANGE = 0.1
_STALE_SECONDS = 60.0


class LinkWatch:
    def __init__(self, transport: Transport, meter: LinkMeter, announcer: Announcer, registry: Registry) -> None:
        self._transport = transport
        self._meter = meter
        self._announcer = announcer
        self._registry = registry
        self._probed_at = float("inf")

    async def measure(self) -> WorkerRecord | None:
        """Probes the link from a worker of the other pool, and returns that worker, or None if none can pair.

        Raises `TransferError` or `RegistryError`.
        """
        self._probed_at, ours = time.monotonic(), self._announcer.record
        peers = [
            record
            for record in await self._registry.workers()
            if record.role != ours.role and not record.draining and not record.kv_format.mismatch(ours.kv_format)
        ]
        if not peers:
            return None
        peer = random.choice([record for record in peers if record.version == ours.version] or peers)
        await probe_link(self._transport, KvSource(peer.id, peer.kv_address, PROBE), ours.kv_format, self._meter)
        self._publish()
        return peer

    async def run(self) -> None:
        """A link that looks slow gets no transfers, so without new probes it would look slow for ever."""
        stale_seconds = _STALE_SECONDS * random.uniform(1, 1.5)  # or a pool's workers would all probe at once
        while True:
            await asyncio.sleep(_PUBLISH_SECONDS)
            self._publish()
            if min(self._meter.idle_seconds, time.monotonic() - self._probed_at) > stale_seconds:
                try:
                    await self.measure()
                except (TransferError, RegistryError) as error:
                    logger.info("%s could not measure its link: %s", self._announcer.record.id, error)

    def _publish(self) -> None:
        rate, published = self._meter.bytes_per_second, self._announcer.record.link_bytes_per_second
        if abs(rate - published) > _NOTABLE_CHANGE * published:
            self._announcer.amend(link_bytes_per_second=rate)
