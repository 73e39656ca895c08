"""What a store costs on traffic that never repeats."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import psutil

from kvbaton.bench.cluster import Cluster
from kvbaton.bench.load_generator import LoadSpec, run_load
from kvbaton.workloads.outcome import summarise
from kvbaton.workloads.shapes import SHAPES, USUAL_TARGETS

CLIENTS = 6  # as many as keep both cores busy, and stay within the targets


def new_prompts(requests: int, clients: int = CLIENTS) -> LoadSpec:
    return LoadSpec(SHAPES["chat"].requests(requests, 1), None, USUAL_TARGETS["chat"], concurrency=clients)


async def goodputs_in_turns(clusters: Sequence[Cluster], turns: int, requests: int) -> list[list[float]]:
    """Returns each cluster's requests a second within the targets, for each turn in which it is kept full."""
    load, rates = new_prompts(requests), {cluster: list[float]() for cluster in clusters}
    async with _flushing():
        for turn in range(turns):
            for cluster in clusters[:: 1 if turn % 2 else -1]:
                outcomes = (await run_load(cluster, load, lambda text: None)).outcomes
                rates[cluster].append(summarise(outcomes, load.targets)["good_requests_per_second"])
    return list(rates.values())


async def capacities_side_by_side(clusters: Sequence[Cluster], turns: int, requests: int) -> list[list[float]]:
    """Returns each cluster's requests for a second of processor time, in turns that they all run at once.

    They then meet the same speed of the host, which from one turn to the next varies by more than a store costs.
    """
    load, rates = new_prompts(requests, CLIENTS // len(clusters)), [list[float]() for _ in clusters]
    processes = [await _processes(cluster) for cluster in clusters]
    async with _flushing():
        for _ in range(turns):
            before = list(map(_cpu_seconds, processes))
            await asyncio.gather(*(run_load(cluster, load, lambda text: None) for cluster in clusters))
            for own, began, ended in zip(rates, before, map(_cpu_seconds, processes), strict=True):
                own.append(requests / (ended - began))
    return rates


async def _processes(cluster: Cluster) -> list[psutil.Process]:
    """Returns all the processes of a cluster that this one has started."""
    worker = psutil.Process((await cluster.status())["workers"][0]["pid"])
    (serve,) = (each for each in worker.parents() if each.ppid() == os.getpid())
    return [serve, *serve.children(recursive=True)]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes if process.is_running())


@asynccontextmanager
async def _flushing() -> AsyncIterator[None]:
    """Has the kernel write out what is in its page cache during the turn that put it there, and not in a later one."""

    async def keep_flushing() -> None:
        while True:
            await asyncio.to_thread(os.sync)
            await asyncio.sleep(0.5)

    task = asyncio.create_task(keep_flushing())
    try:
        yield
    finally:
        task.cancel()
