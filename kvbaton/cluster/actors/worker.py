"""A worker as an actor."""

import gc
from dataclasses import asdict, replace
from typing import Any

from kvbaton.cluster.actors.member import MemberActor
from kvbaton.cluster.actors.registry import RegistryLocation, connect, move
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.options import BuiltinOptions, VllmOptions
from kvbaton_core.registry.interface import Role, WorkerRecord
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import Settings


class WorkerActor(MemberActor):
    async def start(
        self,
        settings: Settings,
        peering: Peering,
        checkpoint: Checkpoint,
        options: BuiltinOptions | VllmOptions,
        registry: RegistryLocation,
    ) -> None:
        from kvbaton.worker.server import WorkerServer, WorkerSetup
        from kvbaton_core.engine.factory import load_engine
        from kvbaton_core.engine.loop import EngineLoop
        from kvbaton_core.kv.factory import load_transport

        self._registry = connect(registry, settings.cluster)
        if isinstance(options, VllmOptions):
            options = replace(options, peering=peering)
        loop = await EngineLoop.start(lambda: load_engine(checkpoint, options), metered=True)
        kv_format = loop.engine.kv_format
        transport = load_transport(settings.transport, loop.engine.kv_memory, peering)
        setup = WorkerSetup(self.facts["id"], self.facts["kind"], self.facts["version"], settings, peering)
        self._server = WorkerServer(setup, loop, transport, self._registry)
        gc.freeze()  # or each full collection would stop every stream while it looks through all that was imported
        await self._server.start()
        self.facts |= {"state": "ready", "kv_format": asdict(kv_format)}

    async def use_registry(self, location: str) -> None:
        """Moves to the Redis at this URL, unless it is the one in use."""
        await move(self._registry, location)

    async def set_role(self, role: Role) -> None:
        self.facts["kind"] = role
        self._server.set_role(role)

    async def record(self) -> WorkerRecord:
        return self._server.record

    async def measure_link(self, peer: WorkerRecord) -> float:
        return await self._server.link.measure(peer)

    async def take_chunk(self, job_id: str, start: int, skip: int, end: int, large: bool = True) -> tuple[Any, ...]:
        from kvbaton_core.kv.ray_transport import to_object
        from kvbaton_core.stubs.worker_pb2 import ChunkRequest

        request = ChunkRequest(job_id=job_id, start=start, skip=skip, end=end, accepts_large=large)
        return to_object(await self._server.prefill.take(request))

    async def next_chunk(self, job_id: str, start: int, skip: int = 0, end: int = 0) -> tuple[bytes, Any]:
        """Returns a chunk in one array, for the decode workers of an earlier release during a rollout."""
        import numpy as np

        header, *buffers = await self.take_chunk(job_id, start, skip, end, large=False)
        return header, np.frombuffer(b"".join(buffers), np.uint8)

    def failure(self) -> str | None:
        return self._server.failure

    async def drain_and_stop(self, seconds: float) -> None:
        await self._server.drain(seconds)
        await self._server.stop()
