"""A running worker: one engine with both services mounted on it. Its role is only a label."""

import os
import secrets
import socket
from contextlib import suppress
from dataclasses import asdict

from decode_worker.service import DecodeService
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.kv.shards import ShardedTransport
from kvbaton_core.kv.transport import Transport
from kvbaton_core.network import Context, listen_on_loopback, new_server
from kvbaton_core.registry.announcer import Announcer
from kvbaton_core.registry.interface import Registry, RegistryError, Role, WorkerRecord
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs import worker_pb2_grpc as services
from kvbaton_core.tasks import Tasks
from prefill_worker.service import PrefillService


def new_worker_id(number: int) -> str:
    return f"w{number}-{secrets.token_hex(3)}"


class WorkerServer(services.MonitorServicer):
    def __init__(
        self,
        worker_id: str,
        role: Role,
        loop: EngineLoop,
        transport: Transport,
        registry: Registry,
        lease_seconds: float,
    ) -> None:
        self._server = new_server()
        engine, address = loop.engine, listen_on_loopback(self._server)
        self.record = WorkerRecord(
            worker_id,
            role,
            address,
            socket.gethostname(),
            os.getpid(),
            engine.kv_format,
            engine.page_count,
            engine.context,
        )
        if engine.rank_addresses:
            transport = ShardedTransport(transport, engine.rank_addresses)
        self._registry = registry
        self._transport = transport
        self._tasks = Tasks()
        self._announcer = Announcer(registry, self.record)
        self.loop = loop
        loop.on_cache_changes = self._announcer.note
        self.prefill = PrefillService(self.loop, lease_seconds)
        self.decode = DecodeService(self.loop, transport, lease_seconds)
        services.add_PrefillServicer_to_server(self.prefill, self._server)
        services.add_DecodeServicer_to_server(self.decode, self._server)
        services.add_MonitorServicer_to_server(self, self._server)

    async def start(self) -> None:
        await self._server.start()
        self._tasks.start(self._announcer.run())
        self._tasks.start(self.prefill.sweep())
        self._tasks.start(self._hang_up_if_engine_stops())

    async def stop(self) -> None:
        await self._tasks.stop()
        await self._server.stop(grace=None)
        await self.loop.stop()
        await self._transport.close()
        with suppress(RegistryError):  # the record expires by itself
            await self._registry.withdraw(self.record.id)

    async def GetCounters(self, request: pb.CountersRequest, context: Context) -> pb.Counters:
        return pb.Counters(values=asdict(self.loop.stats) | asdict(self.prefill.stats) | asdict(self.decode.stats))

    async def _hang_up_if_engine_stops(self) -> None:
        """Routers then place this worker's requests elsewhere."""
        await self.loop.stopped.wait()
        await self._server.stop(grace=None)
        self._tasks.cancel()
