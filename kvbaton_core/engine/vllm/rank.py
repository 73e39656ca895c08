"""The calls that the engine makes into each rank. vLLM mixes this class into its worker, hence the prefix."""

import asyncio
import threading
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvbaton_core.engine.interface import KvBytes
from kvbaton_core.engine.vllm import runner_v1
from kvbaton_core.engine.vllm.pages import PageMemory
from kvbaton_core.kv.shards import ShardEndpoint
from kvbaton_core.peers import Peering
from kvbaton_core.stubs.worker_pb2 import ShardTicket


class RankExtension:
    model_runner: Any
    vllm_config: Any
    rank: int
    _kvbaton_pages: PageMemory
    _kvbaton_endpoint: ShardEndpoint

    def kvbaton_prepare(self) -> None:
        if not self.vllm_config.use_v2_model_runner:
            runner_v1.restore_history(self.model_runner)
            runner_v1.seed_by_position(self.model_runner)
            runner_v1.keep_alternatives_beside_labels(self.model_runner)

    def kvbaton_describe_pages(self) -> tuple[str, int]:
        """All that decides the order of the bytes in a page, and how many there are on this rank."""
        connector = get_kv_transfer_group()
        self._kvbaton_pages = connector.page_memory()
        modules = self.vllm_config.compilation_config.static_forward_context
        layouts = {
            f"{modules[name].get_attn_backend().get_name()} {list(layer.shape[1:])} by {list(layer.stride()[1:])}"
            for name, layer in connector.layers.items()
        }
        if self.model_runner.device.type == "cpu":  # this back end packs pages for the instructions that it will use
            layouts.add("AMX" if torch.cpu._is_amx_tile_supported() else torch.backends.cpu.get_cpu_capability())
        return ", ".join(sorted(layouts)), self._kvbaton_pages.page_bytes

    def kvbaton_copy_pages(self, sources: list[int], targets: list[int]) -> None:
        self._kvbaton_pages.copy(sources, targets)

    # A lone rank is in the worker's own process, and hands it the bytes.

    def kvbaton_read_pages(self, pages: list[int]) -> KvBytes:
        return self._kvbaton_pages.read(pages)

    def kvbaton_write_pages(self, pages: list[int], data: KvBytes) -> None:
        self._kvbaton_pages.write(pages, data)

    # One of several ranks keeps its shard, and hands the worker a ticket for it.

    def kvbaton_open_endpoint(self, peering: Peering, lease_seconds: float) -> str:
        loop = asyncio.new_event_loop()  # on a thread of its own, so that no forward pass waits for the network
        threading.Thread(target=loop.run_forever, name="shards", daemon=True).start()
        opening = ShardEndpoint.start(peering, lease_seconds)
        self._kvbaton_endpoint = asyncio.run_coroutine_threadsafe(opening, loop).result()
        return self._kvbaton_endpoint.address

    def kvbaton_offer_pages(self, pages: list[int]) -> bytes:
        return self._kvbaton_endpoint.offer(self._kvbaton_pages.read(pages)).SerializeToString()

    def kvbaton_accept_pages(self, pages: list[int], tickets: list[bytes]) -> bool:
        data = self._kvbaton_endpoint.claim(ShardTicket.FromString(tickets[self.rank]))
        if data is None or data.nbytes != len(pages) * self._kvbaton_pages.page_bytes:
            return False
        self._kvbaton_pages.write(pages, data)
        return True
