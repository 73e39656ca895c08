"""The cluster's other routers. They share no state but their booked load, which they exchange through the registry."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from kvbaton_core.registry.interface import Registry, RegistryError, RouterRecord
from router.scheduling.load import ClusterLoad
from router.scheduling.queue import RequestQueue
from router.workers.state import WorkerState

_EXCHANGE_SECONDS = 0.2


class ModelTraffic(Protocol):
    """What other routers are told of one model."""

    name: str
    active_requests: int
    queue: RequestQueue[WorkerState]
    load: ClusterLoad[WorkerState]


class PeerRouters:
    def __init__(self, registry: Registry, models: Sequence[ModelTraffic], own: RouterRecord) -> None:
        self.own = own
        self._registry = registry
        self._models = models
        self._others: list[RouterRecord] = []

    def everyone(self) -> list[RouterRecord]:
        return sorted([self._own_now(), *self._others], key=lambda record: record.id)

    async def run(self) -> None:
        while True:
            try:
                self._others = await self._registry.meet_routers(self._own_now())
            except RegistryError:
                self._others = []  # no figure is better than one that never goes down
            for model in self._models:
                self._count_others(model.load)
            await asyncio.sleep(_EXCHANGE_SECONDS)

    def _count_others(self, load: ClusterLoad[WorkerState]) -> None:
        load.router_count = 1 + sum(not other.loads.keys().isdisjoint(load.workers) for other in self._others)
        for worker_id, worker in load.workers.items():
            loads = [other.loads[worker_id] for other in self._others if worker_id in other.loads]
            worker.others_prefill_load = sum(prefill for prefill, _ in loads)
            worker.others_decode_load = sum(decode for _, decode in loads)
            worker.others_streams = sum(other.streams.get(worker_id, 0) for other in self._others)

    def _own_now(self) -> RouterRecord:
        workers = (worker for model in self._models for worker in model.load.workers.values())
        busy = [worker for worker in workers if worker.prefill_load or worker.decode_load]
        counts = {model.name: (model.active_requests, model.queue.waiting) for model in self._models}
        return replace(
            self.own,
            active_requests=sum(active for active, _ in counts.values()),
            queued_requests=sum(queued for _, queued in counts.values()),
            loads={worker.record.id: (worker.prefill_load, worker.decode_load) for worker in busy},
            streams={worker.record.id: worker.streams for worker in busy},
            models=counts if len(counts) > 1 else {},
        )
