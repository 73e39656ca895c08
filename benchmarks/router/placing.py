"""The time to place a request in a large cluster, whose index the router has mirrored from Redis."""

import asyncio
import random
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

from benchmarks.router.rig import Cluster, Rig, Site
from benchmarks.router.waiting_workers import Pools, conversation
from router.interpreter import calm_collector
from router.lifecycle.generation import Generation
from router.lifecycle.outbox import Outbox
from router.processing.request import RawRequest

_CACHED_BLOCKS = 4096
_NEW_TOKENS = 256
_IDLE_STEP_SECONDS = 60
_POLL_SECONDS = 0.1


async def placement(site: Site) -> dict[str, Any]:
    with Rig(site, Pools(site.sizes.placement_pool, _CACHED_BLOCKS), _IDLE_STEP_SECONDS) as rig:
        results: dict[str, Any] = rig.ask(_place_many)[1]
    return results


async def _place_many(cluster: Cluster, reply: Connection) -> None:
    """Each request is the next turn of one worker's conversation. Its load stays booked, so the cluster fills up."""
    dispatcher, chance = cluster.dispatcher("auto"), random.Random(0)
    directory, ids = dispatcher.model.directory, list(cluster.pools.roles)
    following = asyncio.create_task(dispatcher.mirror.run())
    while not following.done() and sum(each.index_version > 0 for each in directory.usable()) < len(ids):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    calm_collector()
    times = []
    for _ in range(cluster.site.sizes.placements):
        prompt = conversation(chance.choice(ids)) + chance.choices(range(1000, 30_000), k=_NEW_TOKENS)
        request = await dispatcher.model.validator.validate(
            RawRequest({"max_tokens": 256}, token_ids=prompt), dispatcher.model.context_len
        )
        began = time.perf_counter()
        booking = await Generation(request, dispatcher.model, dispatcher.history, Outbox()).admit("", queue_timeout=0)
        times.append((time.perf_counter() - began) * 1000)
        booking.note_token(0)
    shape = {"workers": len(ids), "blocks": len(ids) * _CACHED_BLOCKS, "prompt_tokens": len(prompt)}
    figures = {"median_ms": float(np.median(times)), "p99_ms": float(np.percentile(times, 99))}
    reply.send(shape | figures | {"resident_mb": psutil.Process().memory_info().rss / 1e6})
    await asyncio.Future()
