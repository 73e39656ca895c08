"""Routers share no state but the load that each has booked, which they trade through the registry."""

import asyncio
from dataclasses import replace

from kvbaton_core.registry.interface import Registry, RegistryError, RouterRecord
from router.lifecycle.dispatcher import Dispatcher

_TRADE_SECONDS = 0.2


class PeerRouters:
    def __init__(self, registry: Registry, dispatcher: Dispatcher, own: RouterRecord) -> None:
        self.own = own
        self._registry = registry
        self._dispatcher = dispatcher
        self._others: list[RouterRecord] = []

    def everyone(self) -> list[RouterRecord]:
        return sorted([self._own_now(), *self._others], key=lambda record: record.id)

    async def run(self) -> None:
        while True:
            try:
                self._others = await self._registry.meet_routers(self._own_now())
            except RegistryError:
                self._others = []  # no figure is better than one that never goes down
            self._dispatcher.directory.router_count = 1 + sum(bool(other.loads) for other in self._others)
            for worker_id, worker in self._dispatcher.directory.workers.items():
                loads = [other.loads[worker_id] for other in self._others if worker_id in other.loads]
                worker.others_prefill_load = sum(prefill for prefill, _ in loads)
                worker.others_decode_load = sum(decode for _, decode in loads)
                worker.others_streams = sum(other.streams.get(worker_id, 0) for other in self._others)
            await asyncio.sleep(_TRADE_SECONDS)

    def _own_now(self) -> RouterRecord:
        loads = {
            worker_id: (worker.prefill_load, worker.decode_load)
            for worker_id, worker in self._dispatcher.directory.workers.items()
            if worker.prefill_load or worker.decode_load
        }
        streams = {worker_id: self._dispatcher.directory.workers[worker_id].streams for worker_id in loads}
        active, queued = self._dispatcher.active_requests, self._dispatcher.admission.waiting
        return replace(self.own, active_requests=active, queued_requests=queued, loads=loads, streams=streams)
