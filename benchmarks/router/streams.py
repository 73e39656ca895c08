"""A thousand streams at once: the rate that a router keeps up with, its cost, and how several routers share it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import psutil

from benchmarks.router.clients import Chat, start_api
from benchmarks.router.rig import Rig, Site, one_router

TARGET_RATES = {"http": 10_000, "grpc": 5_000}
_KEPT_UP = 0.98  # of the tokens that were due
_MULTIPLES = (1, 1.25, 1.5, 2, 3)
_QUIET_RATE = 2_000
_SHARED_RATE = 5_000
_ANSWER_TOKENS = 4096  # no stream gets this far
_OPENING_AT_ONCE = 8


async def climb(site: Site, api: str) -> list[dict[str, Any]]:
    """Raises the token rate from the target, until the clients get less than the workers were to send."""
    rungs = []
    with one_router(site, site.sizes.streams / _QUIET_RATE) as rig:
        async with _open_streams(rig, api) as crowd:
            for multiple in _MULTIPLES:
                rungs.append(rung := await crowd.measure(TARGET_RATES[api] * multiple))
                if not kept_up(rung):
                    break
    return rungs


async def scale_out(site: Site) -> list[dict[str, Any]]:
    """Puts the same load on more and more routers. They all run on one core, so only their CPU time tells."""
    rungs = []
    with one_router(site, site.sizes.streams / _QUIET_RATE) as rig:
        for count in site.sizes.router_counts:
            while len(rig.routers) < count:
                rig.add_router()
            async with _open_streams(rig, "http") as crowd:
                rungs.append(await crowd.measure(_SHARED_RATE))
    return rungs


def kept_up(rung: dict[str, Any]) -> bool:
    return bool(rung["delivered"] >= _KEPT_UP * rung["offered"])


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


class _Crowd:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._sizes = rig.cluster.site.sizes
        self._tokens = 0
        self._gaps: list[float] = []

    async def read(self, chat: Chat, opened: asyncio.Semaphore) -> None:
        stream = chat(_ANSWER_TOKENS)
        await anext(stream)
        opened.release()
        last = time.monotonic()
        async for count in stream:
            self._tokens += count
            self._gaps.append((now := time.monotonic()) - last)
            last = now
        raise RuntimeError("a stream ended early")

    async def measure(self, rate: float) -> dict[str, Any]:
        self._rig.step_seconds.value = self._sizes.streams / rate
        await asyncio.sleep(self._sizes.settle_seconds)
        processes = [psutil.Process(), *self._rig.routers]
        self._tokens, self._gaps, began, before = 0, [], time.monotonic(), list(map(cpu_seconds, processes))
        await asyncio.sleep(self._sizes.window_seconds)
        seconds = time.monotonic() - began
        clients, *routers = (cpu_seconds(process) - used for process, used in zip(processes, before, strict=True))
        self._rig.step_seconds.value = self._sizes.streams / _QUIET_RATE
        return {
            "offered": rate,
            "delivered": self._tokens / seconds,
            "p99_gap_ms": float(np.percentile(self._gaps, 99)) * 1000,
            "router_us_per_token": sum(routers) / self._tokens * 1e6,
            "routers_busy": [used / seconds for used in routers],
            "clients_busy": clients / seconds,
        }


@asynccontextmanager
async def _open_streams(rig: Rig, api: str) -> AsyncIterator[_Crowd]:
    """Keeps the streams open. One that fails or ends stops the benchmark."""
    crowd, opened = _Crowd(rig), asyncio.Semaphore(_OPENING_AT_ONCE)
    async with start_api(api, rig.ports) as chat, asyncio.TaskGroup() as group:
        readers = []
        for _ in range(rig.cluster.site.sizes.streams):
            await opened.acquire()
            readers.append(group.create_task(crowd.read(chat, opened)))
        yield crowd
        for reader in readers:
            reader.cancel()
