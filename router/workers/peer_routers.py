"""The cluster's other routers. They share no state but their booked load, which they exchange through the registry."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from kvbaton_core.registry.interface import Registry, RegistryError, RouterRecord
from router.scheduling.queue import RequestQueue
from router.workers.state import WorkerState

_EXCHANGE_SECONDS = 0.2


class PeerRouters:
    def __init__(
        self, registry: Registry, queue: RequestQueue[WorkerState], own: RouterRecord, count_open: Callable[[], int]
    ) -> None:
        self.own = own
        self._registry = registry
        self._queue, self._load = queue, queue.cluster
        self._count_open = count_open
        self._others: list[RouterRecord] = []

    def everyone(self) -> list[RouterRecord]:
        return sorted([self._own_now(), *self._others], key=lambda record: record.id)

    async def run(self) -> None:
        while True:
            try:
                self._others = await self._registry.meet_routers(self._own_now())
            except RegistryError:
                self._others = []  # no figure is better than one that never goes down
            self._load.router_count = 1 + sum(bool(other.loads) for other in self._others)
            for worker_id, worker in self._load.workers.items():
                loads = [other.loads[worker_id] for other in self._others if worker_id in other.loads]
                worker.others_prefill_load = sum(prefill for prefill, _ in loads)
                worker.others_decode_load = sum(decode for _, decode in loads)
                worker.others_streams = sum(other.streams.get(worker_id, 0) for other in self._others)
            await asyncio.sleep(_EXCHANGE_SECONDS)

    def _own_now(self) -> RouterRecord:
        busy = [worker for worker in self._load.workers.values() if worker.prefill_load or worker.decode_load]
        loads = {worker.record.id: (worker.prefill_load, worker.decode_load) for worker in busy}
        streams = {worker.record.id: worker.streams for worker in busy}
        active, queued = self._count_open(), self._queue.waiting
        return replace(self.own, active_requests=active, queued_requests=queued, loads=loads, streams=streams)
