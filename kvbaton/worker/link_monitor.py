"""Measures and publishes a worker's KV link rate: from a probe at first, and then from its real transfers."""

import asyncio
import logging
import random
import time

from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.kv.direct import DirectMemory
from kvbaton_core.kv.probe import PROBE, probe_link
from kvbaton_core.kv.transport import KvSource, Transport
from kvbaton_core.registry.announcer import Announcer
from kvbaton_core.registry.interface import Registry, RegistryError, WorkerRecord

logger = logging.getLogger(__name__)
_PUBLISH_SECONDS = 0.5
_NOTABLE_CHANGE = 0.1
_STALE_SECONDS = 60.0
_FAST_ENOUGH = 4  # times the rate at which KV is made: such a link keeps no request from being split


def kv_made_per_second(record: WorkerRecord) -> float:
    """Returns the KV bytes per second that a worker's prefill produces, or 0 if it has not timed its steps."""
    seconds = record.step_cost.per_token * record.kv_format.block_size
    return record.kv_format.page_bytes / seconds if seconds else 0.0


class LinkMonitor:
    def __init__(self, transport: Transport, announcer: Announcer, registry: Registry) -> None:
        self._transport = transport
        self._direct = transport.memory if isinstance(transport.memory, DirectMemory) else None
        self._meter = (self._direct or transport).meter
        self._announcer = announcer
        self._registry = registry

    async def measure(self, peer: WorkerRecord) -> float:
        """Probes the link from `peer`, and publishes and returns its bytes per second. Raises `TransferError`."""
        if self._direct:
            await self._direct.probe_link(peer.kv_address)
        else:
            await probe_link(self._transport, KvSource(peer.id, peer.kv_address, PROBE))
        self._announcer.amend(link_bytes_per_second=self._meter.bytes_per_second)
        return self._meter.bytes_per_second

    async def run(self) -> None:
        """Publishes changes in the rate, and probes an idle slow link again: it may get no transfers to correct it."""
        probed_at = time.monotonic()
        while True:
            await asyncio.sleep(_PUBLISH_SECONDS)
            rate, record = self._meter.bytes_per_second, self._announcer.record
            if abs(rate - record.link_bytes_per_second) > _NOTABLE_CHANGE * record.link_bytes_per_second:
                self._announcer.amend(link_bytes_per_second=rate)
            stale = min(self._meter.idle_seconds, time.monotonic() - probed_at) > _STALE_SECONDS
            if stale and 0 < rate < _FAST_ENOUGH * kv_made_per_second(record):
                await self._measure_again(record)
                probed_at = time.monotonic()

    async def _measure_again(self, own: WorkerRecord) -> None:
        try:
            peers = [
                peer
                for peer in await self._registry.workers()
                if peer.role != own.role and not peer.draining and not peer.kv_format.mismatch(own.kv_format)
            ]
            if peers:
                await self.measure(random.choice(peers))
        except (TransferError, RegistryError) as error:
            logger.info("%s could not measure its link: %s", own.id, error)
