"""The processes of one measurement: routers on one core, and the workers, Redis and the clients on the others."""

import asyncio
import multiprocessing
import os
import secrets
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_double
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil
import uvloop

from benchmarks.router.waiting_workers import Pools, run_workers
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.registry.redis import RedisRegistry
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import PlacementMode, Settings
from kvbaton_core.tasks import within
from router.api.auth import Authenticator
from router.interpreter import calm_collector, hide_torch
from router.lifecycle.dispatcher import Dispatcher
from router.server import RouterServer, RouterSetup

_START_SECONDS = 120
_processes = multiprocessing.get_context("spawn")  # gRPC's threads do not survive a fork


@dataclass(frozen=True, slots=True)
class Sizes:
    """How much each cell does."""

    streams: int = 1000
    settle_seconds: float = 1
    window_seconds: float = 4
    router_counts: tuple[int, ...] = (1, 2, 4)
    first_tokens: int = 200
    memory_requests: int = 10_000
    placement_pool: int = 128
    placements: int = 1000


@dataclass(frozen=True, slots=True)
class Site:
    """What lasts for the whole run."""

    checkpoint: Checkpoint
    redis_url: str
    router_core: int
    sizes: Sizes


@dataclass(frozen=True, slots=True)
class Cluster:
    site: Site
    pools: Pools
    name: str
    peering: Peering

    def registry(self) -> RedisRegistry:
        return RedisRegistry(self.site.redis_url, self.name)

    def dispatcher(self, placement: PlacementMode) -> Dispatcher:
        hide_torch()
        settings = Settings(grpc_port=0, http_port=0, placement=placement)
        return Dispatcher(settings, self.site.checkpoint, self.registry(), self.peering)


class Rig(ExitStack):
    def __init__(self, site: Site, pools: Pools, step_seconds: float) -> None:
        super().__init__()
        self.cluster = Cluster(site, pools, secrets.token_hex(4), Peering(secrets.token_hex(16)))
        self.step_seconds: c_double = _processes.RawValue(c_double, step_seconds)
        self.routers: list[psutil.Process] = []
        self.ports = (0, 0)
        """gRPC and HTTP. All the routers share them."""
        self._start(_work, self.cluster, self.step_seconds)

    def add_router(self) -> None:
        router, self.ports = self.ask(_route, self.ports)
        self.routers.append(router)

    def ask(self, work: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> tuple[psutil.Process, Any]:
        """Starts `work(cluster, reply, *arguments)` on the routers' core, and waits for its reply."""
        ours, theirs = _processes.Pipe()
        process = self._start(work, self.cluster, theirs, *arguments)
        theirs.close()
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {self.cluster.site.router_core})
        if not ours.poll(_START_SECONDS):
            raise SystemExit(f"the router did not answer within {_START_SECONDS} s")
        return process, ours.recv()

    def _start(self, work: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> psutil.Process:
        process = _processes.Process(target=_run, args=(work, *arguments), daemon=True)
        process.start()
        self.callback(process.join)
        self.callback(process.kill)
        return psutil.Process(process.pid)


@contextmanager
def one_router(site: Site, step_seconds: float) -> Iterator[Rig]:
    with Rig(site, Pools(size=4), step_seconds) as rig:
        rig.add_router()
        yield rig


def _run(work: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
    uvloop.run(work(*arguments))  # the loop that Ray gives an actor


async def _work(cluster: Cluster, step_seconds: c_double) -> None:
    calm_collector()
    await run_workers(cluster.pools, cluster.site.checkpoint, cluster.peering, cluster.registry(), step_seconds)


async def _route(cluster: Cluster, reply: Connection, ports: tuple[int, int]) -> None:
    no_supervisor: Any = None  # only the Admin service would ask it
    setup = RouterSetup(secrets.token_hex(3), "", Authenticator({}, secrets.token_hex(16)), no_supervisor, None, ports)
    server = RouterServer(setup, cluster.dispatcher("split"), cluster.registry())
    await within(server.wait_for_workers(cluster.pools.roles), _START_SECONDS)
    calm_collector()
    await server.open()
    reply.send(tuple(int(address.rpartition(":")[2]) for address in (server.record.grpc, server.record.http)))
    await asyncio.Future()
