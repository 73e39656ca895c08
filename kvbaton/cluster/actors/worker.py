"""A worker as an actor."""

import gc
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray.exceptions import RayError

from kvbaton.cluster.actors.member import MemberActor
from kvbaton.cluster.actors.registry import RegistryLocation, connect, move
from kvbaton.cluster.journal import explain
from kvbaton_core.adapter_copies import Reader
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.embeddings.options import EmbeddingOptions
from kvbaton_core.engine.options import BuiltinOptions, VllmOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import Role, WorkerRecord
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import Settings

if TYPE_CHECKING:
    from kvbaton.worker.embedding import EmbeddingServer
    from kvbaton.worker.server import WorkerServer, WorkerSetup

logger = logging.getLogger(__name__)


class FirstAdapters(NamedTuple):
    """The adapters that a worker loads before it announces itself."""

    hashes: dict[str, str]
    supervisor: Any
    required: bool
    """Whether a failure stops the worker, as in a rollout. A dead worker's replacement serves what it can."""


class WorkerActor(MemberActor):
    _server: "WorkerServer | EmbeddingServer"
    _generating: "WorkerServer"
    """The same server, unless the worker embeds."""

    async def start(
        self,
        settings: Settings,
        peering: Peering,
        checkpoint: Checkpoint,
        options: BuiltinOptions | VllmOptions | EmbeddingOptions,
        registry: RegistryLocation,
        adapters: FirstAdapters | None = None,
    ) -> None:
        from kvbaton.worker.server import WorkerSetup

        self._registry = connect(registry, settings.cluster)
        setup = WorkerSetup(self.facts["id"], self.facts["kind"], self.facts["version"], settings, peering)
        if isinstance(options, EmbeddingOptions):
            from kvbaton.worker.embedding import EmbeddingServer

            self._server = await EmbeddingServer.load(setup, checkpoint, options, self._registry)
        else:
            self._server = self._generating = await self._load_engine(setup, checkpoint, options)
            if adapters:
                await self._load_first(adapters)
        gc.freeze()  # or each full collection would stop every stream while it looks through all that was imported
        await self._server.start()
        self.facts |= {"state": "ready", "kv_format": asdict(self._server.record.kv_format)}

    async def use_registry(self, location: str) -> None:
        """Moves to the Redis at this URL, unless it is the one in use."""
        await move(self._registry, location)

    async def set_role(self, role: Role) -> None:
        self.facts["kind"] = role
        self._server.set_role(role)

    async def record(self) -> WorkerRecord:
        return self._server.record

    async def measure_link(self, peer: WorkerRecord) -> float:
        return await self._generating.link.measure(peer)

    async def take_chunk(self, job_id: str, start: int, skip: int, end: int, large: bool = True) -> tuple[Any, ...]:
        from kvbaton_core.kv.ray_transport import to_object
        from kvbaton_core.stubs.worker_pb2 import ChunkRequest

        request = ChunkRequest(job_id=job_id, start=start, skip=skip, end=end, accepts_large=large)
        return to_object(await self._generating.prefill.take(request))

    async def next_chunk(self, job_id: str, start: int, skip: int = 0, end: int = 0) -> tuple[bytes, Any]:
        """Returns a chunk in one array, for the decode workers of an earlier release during a rollout."""
        import numpy as np

        header, *buffers = await self.take_chunk(job_id, start, skip, end, large=False)
        return header, np.frombuffer(b"".join(buffers), np.uint8)

    async def load_adapter(self, name: str, adapter_hash: str, supervisor: Any) -> dict[str, Any]:
        """Loads an adapter from the head's copy, and returns the facts that have changed."""
        await self._adapters.load(name, adapter_hash, actor_reader(supervisor, adapter_hash))
        return self._adapter_facts()

    async def announce_adapters(self, hashes: dict[str, str], retired: set[str]) -> dict[str, Any]:
        await self._adapters.announce(hashes, retired)
        return self._adapter_facts()

    async def read_adapter(self, adapter_hash: str, file: str, offset: int) -> bytes:
        """Returns a piece of this worker's copy, for a head that has lost its own."""
        return await self._adapters.copies.reader(adapter_hash)(file, offset)

    def failure(self) -> str | None:
        return self._server.failure

    async def drain_and_stop(self, seconds: float) -> None:
        await self._server.drain(seconds)
        await self._server.stop()
        if self.facts.get("loaded_adapters"):
            await self._adapters.copies.keep_only(())

    async def _load_engine(
        self, setup: "WorkerSetup", checkpoint: Checkpoint, options: BuiltinOptions | VllmOptions
    ) -> "WorkerServer":
        from kvbaton.worker.adapters import WorkerAdapters
        from kvbaton.worker.server import WorkerServer
        from kvbaton_core.engine.factory import load_engine
        from kvbaton_core.engine.loop import EngineLoop
        from kvbaton_core.kv.factory import load_transport

        if isinstance(options, VllmOptions):
            options = replace(options, peering=setup.peering)
        loop = await EngineLoop.start(lambda: load_engine(checkpoint, options), metered=True)
        transport = load_transport(setup.settings.transport, loop.engine.kv_memory, setup.peering)
        server = WorkerServer(setup, loop, transport, self._registry)
        self._adapters = WorkerAdapters(loop, server.amend, checkpoint, adapters_folder(setup.settings.cluster))
        return server

    async def _load_first(self, adapters: FirstAdapters) -> None:
        for name, adapter_hash in adapters.hashes.items():
            try:
                await self.load_adapter(name, adapter_hash, adapters.supervisor)
            except SetupError as error:
                if adapters.required:
                    raise
                logger.warning("%s", error)
        await self.announce_adapters(adapters.hashes, set())

    def _adapter_facts(self) -> dict[str, Any]:
        facts = {"adapters": self._server.record.adapters, "loaded_adapters": sorted(self._adapters.loaded)}
        self.facts |= facts
        return facts


def adapters_folder(cluster: str) -> Path:
    """Returns where this host keeps a cluster's copies of adapters. A private Ray's folder is removed with it."""
    return Path(ray.get_runtime_context().get_temp_dir(), f"kvbaton-adapters-{cluster}")


def actor_reader(actor: Any, adapter_hash: str) -> Reader:
    """Returns a reader of the copy that a supervisor or a worker has."""

    async def read(file: str, offset: int) -> bytes:
        try:
            return bytes(await actor.read_adapter.remote(adapter_hash=adapter_hash, file=file, offset=offset))
        except RayError as error:
            raise SetupError(f"its files could not be fetched: {explain(error)}") from None

    return read
