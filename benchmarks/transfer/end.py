"""One of the two processes: a built-in engine with a worker's own services on it."""

import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import xxhash

from benchmarks.transfer.bare import BareEnd
from decode_worker.service import DecodeService
from kvbaton.cluster.local_ray import restore_home
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.engine.factory import load_engine
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.jobs import Job
from kvbaton_core.kv.factory import load_transport
from kvbaton_core.kv.grpc_transport import TransferService
from kvbaton_core.kv.ray_transport import to_object
from kvbaton_core.rpc.peers import Peering, listen_on
from kvbaton_core.settings import TransportName
from kvbaton_core.stubs import worker_pb2_grpc as services
from kvbaton_core.stubs.worker_pb2 import ChunkRequest
from prefill_worker.service import PrefillService

_LEASE_SECONDS = 60


class End(BareEnd):
    async def load(self, checkpoint: Checkpoint, options: BuiltinOptions, peering: Peering) -> None:
        restore_home()
        self._peering = peering
        self._loop = await EngineLoop.start(lambda: load_engine(checkpoint, options))
        self._engine = cast(Any, self._loop.engine)  # the benchmark reaches into the built-in engine
        self._model, self._no_model = self._engine.model, _NoModel(checkpoint.config["vocab_size"])
        self._servers: list[object] = []
        self._engine.touched_pages = options.page_count  # or it would write zeros over these values
        for memory in (self._engine._cache.keys, self._engine._cache.values):
            np.random.default_rng().random(dtype=np.float32, out=memory)

    async def open(self, name: TransportName) -> str:
        """Returns the address of a worker that uses this transport."""
        server, transport = self._peering.new_server(), load_transport(name, self._engine.kv_memory, self._peering)
        self._prefill = PrefillService(self._loop, _LEASE_SECONDS)
        services.add_PrefillServicer_to_server(self._prefill, server)
        services.add_DecodeServicer_to_server(DecodeService("", self._loop, transport, _LEASE_SECONDS), server)
        TransferService(self._prefill.take, transport, _LEASE_SECONDS).add_to(server)
        address = listen_on(server, self._peering.host)
        await server.start()
        self._servers.append(server)
        return address

    async def set_computing(self, computing: bool) -> None:
        """Without computing, a prompt's KV is whatever its pages hold."""
        self._engine.model = self._model if computing else self._no_model

    async def processor_seconds(self) -> float:
        return time.process_time()

    async def take_chunk(self, job_id: str, start: int, skip: int, end: int) -> Any:
        request = ChunkRequest(job_id=job_id, start=start, skip=skip, end=end, accepts_large=True)
        return to_object(await self._prefill.take(request))

    async def digest(self, job: Job) -> tuple[int, int]:
        """How many of the prompt's tokens are in this engine's cache, and a hash of their pages."""

        def digest(engine: Any) -> tuple[int, int]:
            tokens, total = engine.reserve(job), xxhash.xxh3_64()
            for page in engine._scheduler.reservation(job.id).pages[: tokens // engine.kv_format.block_size]:
                total.update(engine._cache.keys[page].data)
                total.update(engine._cache.values[page].data)
            engine.abort(job.id)
            return tokens, total.intdigest()

        return await self._loop.call(digest)


class _NoModel:
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def forward(self, spans: Sequence[Span]) -> Any:
        return np.zeros((sum(span.wants_logits for span in spans), self._vocabulary), np.float32)
