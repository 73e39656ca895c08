"""Short requests: the time that a router adds to TTFT, and its memory after many."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

import numpy as np

from benchmarks.router.clients import APIS, Chat, start_api
from benchmarks.router.rig import Site, one_router
from benchmarks.router.streams import cpu_seconds

_ROUNDS = 10
_CLIENTS = 32
_ABANDON_EVERY = 5
_WARM_UP = 20
_ANSWER_TOKENS = 3
_STEP_SECONDS = 0.005


async def first_token(site: Site) -> dict[str, Any]:
    """Measures TTFT. The prefill worker answers at once, so all of it is charged to the router."""
    results = {}
    with one_router(site, _STEP_SECONDS) as rig:
        for api in APIS:
            async with start_api(api, rig.ports) as chat:
                waits = [await _ask(chat) * 1000 for _ in range(_WARM_UP + site.sizes.first_tokens)][_WARM_UP:]
            results[api] = {"median_ms": float(np.median(waits)), "p99_ms": float(np.percentile(waits, 99))}
    return results


async def memory(site: Site) -> dict[str, Any]:
    """Samples the router's memory. Half of the clients use each API, and some leave at their first token."""

    async def keep_asking(chat: Chat, numbers: Iterator[int]) -> None:
        for number in numbers:
            await _ask(chat, abandon=number % _ABANDON_EVERY == 0)

    requests = site.sizes.memory_requests
    with one_router(site, _STEP_SECONDS) as rig:
        (router,), resident = rig.routers, []
        async with start_api("http", rig.ports) as http, start_api("grpc", rig.ports) as grpc:
            before, began = cpu_seconds(router), time.monotonic()
            for _ in range(_ROUNDS):
                numbers = iter(range(requests // _ROUNDS))
                await asyncio.gather(*(keep_asking(chat, numbers) for chat in [http, grpc] * (_CLIENTS // 2)))
                resident.append(router.memory_info().rss / 1e6)
        return {
            "resident_mb": resident,
            "requests_per_second": requests / (time.monotonic() - began),
            "router_ms_per_request": (cpu_seconds(router) - before) / requests * 1000,
        }


async def _ask(chat: Chat, abandon: bool = False) -> float:
    """Returns the TTFT in seconds."""
    began = time.monotonic()
    async with aclosing(chat(_ANSWER_TOKENS)) as stream:
        tokens, waited = await anext(stream), time.monotonic() - began
        if not abandon and (tokens := tokens + sum([count async for count in stream])) != _ANSWER_TOKENS:
            raise RuntimeError(f"an answer had {tokens} tokens, and {_ANSWER_TOKENS} were asked for")
    return waited
