"""An embedding worker's gRPC server. To the registry and the routers it is a worker whose KV never moves."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from kvbaton.worker.server import WorkerSetup
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.embeddings.encoder import Encoder
from kvbaton_core.embeddings.options import EmbeddingOptions
from kvbaton_core.embeddings.service import EncoderService
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.registry.announcer import Announcer
from kvbaton_core.registry.interface import Registry, RegistryError, Role, WorkerRecord
from kvbaton_core.rpc.network import Context
from kvbaton_core.rpc.peers import listen_on
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs import worker_pb2_grpc as services
from kvbaton_core.stubs.embedding_pb2_grpc import add_EncoderServicer_to_server
from kvbaton_core.tasks import Tasks

logger = logging.getLogger(__name__)
_NOTICE_SECONDS = 1.0  # for routers to see that it drains
_POLL_SECONDS = 0.05
_UNUSED_COUNTERS = ("kv_pages_held", "kv_pages_cached", "tokens_generated", "open_transfers")


class EmbeddingServer(services.DecodeServicer, services.MonitorServicer):
    def __init__(
        self, setup: WorkerSetup, checkpoint: Checkpoint, options: EmbeddingOptions, registry: Registry, model: Encoder
    ) -> None:
        self._server = setup.peering.new_server()
        address = listen_on(self._server, setup.peering.host)
        hashes = checkpoint.weights_hash, checkpoint.tokenizer_hash
        record = WorkerRecord(
            id=setup.id,
            role=setup.role,
            address=address,
            kv_address=address,
            host=socket.gethostname(),
            pid=os.getpid(),
            version=setup.version,
            kv_format=KvFormat(*hashes, "sentence-transformers", options.dtype, 1, 0, "", immovable="it keeps no KV"),
            page_count=0,
            context=model.context,
            step_tokens=options.step_tokens * model.lanes,
            model=setup.settings.model_id,
            embedding=model.format,
        )
        self._registry = registry
        self._announcer = Announcer(registry, record)
        self._tasks = Tasks()
        self.failure: str | None = None
        self.service = EncoderService(model, options.step_tokens, setup.settings.step_timeout_seconds)
        add_EncoderServicer_to_server(self.service, self._server)
        services.add_DecodeServicer_to_server(self, self._server)
        services.add_MonitorServicer_to_server(self, self._server)

    @classmethod
    async def load(
        cls, setup: WorkerSetup, checkpoint: Checkpoint, options: EmbeddingOptions, registry: Registry
    ) -> Self:
        return cls(setup, checkpoint, options, registry, await asyncio.to_thread(Encoder, checkpoint, options))

    @property
    def record(self) -> WorkerRecord:
        return self._announcer.record

    async def start(self) -> None:
        await self._server.start()
        self._tasks.start(self._announcer.run())
        self._tasks.start(self._serve_until_failure())

    def set_role(self, role: Role) -> None:
        self._announcer.amend(role=role)

    async def drain(self, seconds: float) -> None:
        """Announces the drain, and waits up to `seconds` for its jobs to end. Routers run the rest again elsewhere."""
        self._announcer.amend(draining=True)
        await asyncio.sleep(_NOTICE_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.service.counters()["active_requests"]:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                await asyncio.sleep(_POLL_SECONDS)  # the last answer is sent after the count drops

    async def stop(self) -> None:
        await self._server.stop(grace=None)
        await self._tasks.stop()
        with suppress(RegistryError):  # the record expires by itself
            await self._registry.withdraw(self.record.id)

    async def Attach(self, commands: AsyncIterator[pb.Command], context: Context) -> AsyncIterator[pb.JobEvents]:
        """Stays open, by which a router knows that this worker is alive."""
        yield pb.JobEvents(worker_id=self.record.id)
        async for _ in commands:
            pass

    async def GetCounters(self, request: pb.CountersRequest, context: Context) -> pb.Counters:
        return pb.Counters(values=dict.fromkeys(_UNUSED_COUNTERS, 0) | self.service.counters())

    async def _serve_until_failure(self) -> None:
        """Stops the server if the model fails, so that routers move its jobs and the supervisor replaces it."""
        self.failure = await self.service.run()
        logger.error("worker %s stops serving: %s", self.record.id, self.failure)
        await self._server.stop(grace=None)
        self._tasks.cancel()
