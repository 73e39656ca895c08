"""The classes that run as Ray actors. Each is a thin shell around a server that knows nothing of Ray."""

import asyncio
import logging
import os
import sys
from types import ModuleType
from typing import Any, cast

from ray.exceptions import RayError

from kvbaton.cluster.blueprint import Blueprint
from kvbaton.cluster.local_ray import restore_home
from kvbaton.cluster.worker import WorkerServer
from kvbaton_core.engine.interface import KvBytes
from kvbaton_core.engine.load import load_engine
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.grpc_transport import GrpcTransport
from kvbaton_core.kv.ray_transport import RayTransport, to_object
from kvbaton_core.registry.interface import Registry, RegistryError, Role
from kvbaton_core.registry.redis import RedisRegistry
from router.dispatcher import Dispatcher
from router.server import RouterAddresses, RouterServer

RegistryLocation = Any
"""A Redis URL, or the handle of an actor that is a `MemoryRegistry`."""


class WorkerActor:
    async def start(self, worker_id: str, role: Role, blueprint: Blueprint, location: RegistryLocation) -> KvFormat:
        _log_warnings()
        restore_home()
        settings = blueprint.settings
        loop = await EngineLoop.start(lambda: load_engine(blueprint.checkpoint, blueprint.pools[role].options))
        transport = RayTransport() if settings.transport == "ray" else GrpcTransport(loop.engine.kv_format)
        registry = _connect(location, settings.cluster)
        self._server = WorkerServer(worker_id, role, loop, transport, registry, settings.lease_seconds)
        await self._server.start()
        return loop.engine.kv_format

    async def next_chunk(self, job_id: str, start: int) -> tuple[bytes, KvBytes]:
        return to_object(await self._server.prefill.next_chunk(job_id, start))

    async def wait_for_failure(self) -> None:
        await self._server.loop.stopped.wait()

    async def stop(self) -> None:
        await self._server.stop()


class RouterActor:
    async def start(self, blueprint: Blueprint, location: RegistryLocation) -> RouterAddresses:
        _log_warnings()
        _hide_torch()
        registry = _connect(location, blueprint.settings.cluster)
        dispatcher = Dispatcher(blueprint.settings, blueprint.checkpoint, registry)
        dispatcher.starting = True
        self._server = RouterServer(dispatcher)
        await self._server.start()
        return self._server.addresses

    async def wait_for_workers(self, worker_ids: list[str]) -> None:
        await self._server.wait_for_workers(worker_ids)
        self._server.dispatcher.starting = False

    async def wait_for_failure(self) -> None:
        """Never returns, so that the call fails when the process dies."""
        await asyncio.Future()

    async def stop(self) -> None:
        await self._server.stop()


class _ActorRegistry:
    """Forwards every `Registry` method to an actor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Any:
        async def call(*arguments: Any) -> Any:
            try:
                return await getattr(self._actor, method).remote(*arguments)
            except RayError as error:
                raise RegistryError(str(error)) from None

        return call


def _connect(location: RegistryLocation, cluster: str) -> Registry:
    return RedisRegistry(location, cluster) if isinstance(location, str) else cast(Registry, _ActorRegistry(location))


def _hide_torch() -> None:
    """`transformers` imports torch if it can, which costs seconds and 250 MB that a tokenizer has no use for."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules.setdefault("torch", cast(ModuleType, None))


def _log_warnings() -> None:
    """Ours, that is. From libraries, only errors reach the user's terminal."""
    logging.basicConfig(level=logging.ERROR, format="%(levelname)s %(message)s")
    for package in ("kvbaton", "kvbaton_core", "router", "prefill_worker", "decode_worker"):
        logging.getLogger(package).setLevel(logging.WARNING)
