"""A worker's gRPC server. Every worker serves both prefill and decode, and its role is only a label for routers."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import grpc

from decode_worker.service import DecodeService
from kvbaton.worker.link_monitor import LinkMonitor
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.kv.direct import DirectMemory
from kvbaton_core.kv.grpc_transport import TransferService
from kvbaton_core.kv.page_files import DiskError
from kvbaton_core.kv.transport import Transport
from kvbaton_core.registry.announcer import Announcer
from kvbaton_core.registry.interface import Registry, RegistryError, Role, WorkerRecord
from kvbaton_core.rpc.network import Context
from kvbaton_core.rpc.peers import Peering, listen_on
from kvbaton_core.settings import Settings
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs import worker_pb2_grpc as services
from kvbaton_core.tasks import Tasks, within
from kvbaton_core.tiers.cache import TieredCache
from prefill_worker.service import PrefillService

logger = logging.getLogger(__name__)
_NOTICE_SECONDS = 1.0  # for routers to see that it drains, and for what they had already sent to arrive
_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class WorkerSetup:
    id: str
    role: Role
    version: str
    settings: Settings
    peering: Peering


class WorkerServer(services.MonitorServicer):
    def __init__(self, setup: WorkerSetup, loop: EngineLoop, transport: Transport, registry: Registry) -> None:
        engine, peering = loop.engine, setup.peering
        engine.pace.growth, engine.pace.tpot = setup.settings.paced_growth, setup.settings.tpot
        self._pin_lock = asyncio.Lock()
        self._server = peering.new_server()
        address = listen_on(self._server, peering.host)
        record = WorkerRecord(
            id=setup.id,
            role=setup.role,
            address=address,
            kv_address=address if peering.kv_host == peering.host else listen_on(self._server, peering.kv_host),
            host=socket.gethostname(),
            pid=os.getpid(),
            version=setup.version,
            kv_format=engine.kv_format,
            page_count=engine.page_count,
            context=engine.context,
            step_tokens=engine.step_tokens,
            step_cost=engine.pace.rates,
            gap_growth=engine.pace.growth,
            model=setup.settings.model_id,
            adapter_slots=engine.adapter_slots,
            **setup.settings.speedups(setup.role)._asdict(),
        )
        self._transport = transport
        self._registry = registry
        self._tasks = Tasks()
        self._announcer = Announcer(registry, record)
        self.link = LinkMonitor(transport, self._announcer, registry)
        self._step_timeout = setup.settings.step_timeout_seconds
        self.failure: str | None = None
        self.loop = loop
        loop.on_cache_changes = self._announcer.note
        self.cache = TieredCache.of(setup.settings, loop, self._announcer, registry)
        self.prefill = PrefillService(self.loop, setup.settings.lease_seconds, self.cache)
        self.decode = DecodeService(setup.id, self.loop, transport, setup.settings.lease_seconds, self.cache)
        self.sender = TransferService(self.prefill.take, transport, setup.settings.lease_seconds)
        self.sender.add_to(self._server)
        if isinstance(engine.kv_memory, DirectMemory):
            engine.kv_memory.add_to(self._server, record.kv_address)
        services.add_PrefillServicer_to_server(self.prefill, self._server)
        services.add_DecodeServicer_to_server(self.decode, self._server)
        services.add_MonitorServicer_to_server(self, self._server)

    @property
    def record(self) -> WorkerRecord:
        return self._announcer.record

    async def start(self) -> None:
        if self.cache:
            await self.cache.open()
        await self._server.start()
        self._tasks.start(self._announcer.run())
        self._tasks.start(self._announce_engine_state())
        self._tasks.start(self.prefill.sweep())
        self._tasks.start(self.link.run())
        self._tasks.start(self._stop_serving_on_failure())

    def amend(self, **fields: Any) -> None:
        """Changes the record that the worker announces."""
        self._announcer.amend(**fields)

    def set_role(self, role: Role) -> None:
        """Moves the worker to another pool. Its requests carry on, and its cache stays."""
        self._announcer.amend(role=role)

    async def drain(self, seconds: float) -> None:
        """Announces the drain, and waits up to `seconds` for its requests to end and for their KV to be saved.

        Routers move the requests that are left when it stops.
        """
        self._announcer.amend(draining=True)
        await asyncio.sleep(_NOTICE_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.loop.stats.active_requests:  # noqa: ASYNC110 - the engine's thread changes it
                    await asyncio.sleep(_POLL_SECONDS)
                await asyncio.sleep(_POLL_SECONDS)  # the last tokens are reported after the count drops
                if self.cache:
                    await self.cache.until_saved()

    async def stop(self) -> None:
        await self._tasks.stop()
        await self._server.stop(grace=None)
        if self.cache:
            await self.cache.close()
        await self.loop.stop()
        await self._transport.close()
        with suppress(RegistryError):  # the record expires by itself
            await self._registry.withdraw(self.record.id)

    async def GetCounters(self, request: pb.CountersRequest, context: Context) -> pb.Counters:
        counters = asdict(self.loop.stats) | asdict(self.prefill.stats) | asdict(self.decode.stats)
        del counters["work"]
        counters["step_running_ms"] = round(self.loop.seconds_in_step * 1000)
        counters |= self.cache.counters() if self.cache else {}
        counters["open_transfers"] = self.prefill.leases + self.decode.handoffs + self.sender.open_loans
        return pb.Counters(values=counters | {"chunks_lent": self.sender.chunks_lent})

    async def ClearTier(self, request: pb.ClearTierRequest, context: Context) -> pb.TierCleared:
        tiers = [tier for tier in (self.cache.tiers if self.cache else ()) if tier.id == request.tier_id]
        if not tiers:
            await context.abort(grpc.StatusCode.NOT_FOUND, "it has no such tier")
        try:
            size_bytes = await tiers[0].clear(
                request.tenant if request.HasField("tenant") else None, request.checkpoint
            )
        except DiskError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"{tiers[0].folder.path} cannot be cleared: {error}")
        return pb.TierCleared(size_bytes=size_bytes)

    async def PinSteps(self, request: pb.PinStepsRequest, context: Context) -> None:  # type: ignore[override]
        engine = self.loop.engine
        async with self._pin_lock:  # the end of one pin may arrive after the start of the next
            tpot, engine.pace.tpot = engine.pace.tpot, request.tpot_seconds or engine.pace.tpot
            if request.step_tokens:
                engine.pace.pinned_tokens = min(request.step_tokens, engine.step_tokens)
                self._announcer.amend(step_tokens=engine.pace.pinned_tokens, gap_growth=0)
            try:
                await context.write(pb.StepsPinned())
                await asyncio.Event().wait()
            finally:
                engine.pace.pinned_tokens, engine.pace.tpot = 0, tpot
                self._announcer.amend(step_tokens=engine.step_tokens, gap_growth=engine.pace.growth)

    async def _announce_engine_state(self) -> None:
        while True:
            await asyncio.sleep(_NOTICE_SECONDS)
            if (rates := self.loop.engine.pace.rates) != self.record.step_cost:
                self._announcer.amend(step_cost=rates)
            if (warm := self.loop.engine.warm_adapters) != self.record.warm_adapters:
                self._announcer.amend(warm_adapters=warm)

    async def _stop_serving_on_failure(self) -> None:
        """Stops the server if the engine fails, so that routers move its requests and the supervisor replaces it."""
        self.failure = await self._wait_for_failure()
        logger.error("worker %s stops serving: %s", self.record.id, self.failure)
        await self._server.stop(grace=None)
        self._tasks.cancel()

    async def _wait_for_failure(self) -> str:
        """Returns the reason once the engine stops or a step times out. Prefill is chunked, so only a hang does."""
        while (remaining := self._step_timeout - self.loop.seconds_in_step) > 0:
            with suppress(TimeoutError):
                await within(self.loop.stopped.wait(), remaining)
                return "its engine failed"
        return f"one step of its engine took over {self._step_timeout:g} s (step_timeout_seconds)"
