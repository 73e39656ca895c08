"""The KV connector: vLLM makes one for its scheduler, which holds pages, and one for each rank, which copies them.

A decode worker must say at once whether it has room, so pages are reserved straight from the cache manager, and the
request joins vLLM's queue only when its KV is in. The scheduler therefore never waits for a load, and the connector
has nothing to do during a forward pass.
"""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA
from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs
from vllm.v1.request import Request

from kvbaton_core.kv.staging import WholePages


class _NothingToDo(KVConnectorMetadata):
    pass


class KvbatonConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.layers: dict[str, torch.Tensor] = {}
        self._job_of: dict[str, str] = {}  # for the requests of prefill jobs that have not finished
        self._leases: dict[str, list[Any]] = {}

    # In the scheduler: pages on their way out

    def lease_when_done(self, job_id: str, request_ids: list[str]) -> None:
        """Keeps the pages of whichever of these requests finishes last. Keeping another's could starve the rest."""
        self._job_of |= dict.fromkeys(request_ids, job_id)

    def end_lease(self, job_id: str) -> None:
        self._job_of = {request_id: job for request_id, job in self._job_of.items() if job != job_id}
        self._kv_cache_manager.block_pool.free_blocks(reversed(self._leases.pop(job_id, [])))

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        job_id = self._job_of.pop(request.request_id, None)
        if job_id is not None and job_id not in self._job_of.values():
            (self._leases[job_id],) = map(list, self._kv_cache_manager.get_blocks(request.request_id).blocks)
            self._kv_cache_manager.block_pool.touch(self._leases[job_id])
        return False, None

    # In the scheduler: pages on their way in

    def reserve(self, request: Request, spare_pages: int) -> int | None:
        """Holds pages for all of a request, whose last token is yet to be computed. Returns how much was cached."""
        manager, config = self._kv_cache_manager, self._vllm_config
        blocks, cached, _ = manager.get_computed_blocks(request)
        allocated = manager.allocate_slots(
            request,
            num_new_tokens=1,
            num_new_computed_tokens=cached,
            new_computed_blocks=blocks,
            num_external_computed_tokens=request.num_tokens - 1 - cached,
            num_lookahead_tokens=config.num_speculative_tokens + config.num_lookahead_tokens,
            delay_cache_blocks=True,
            reserved_blocks=spare_pages,
        )
        return None if allocated is None else int(cached)

    def pages_of(self, request: Request) -> list[int]:
        (pages,) = self._kv_cache_manager.get_block_ids(request.request_id)
        return list(pages)

    # In a rank

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.layers = kv_caches

    def whole_pages(self) -> WholePages:
        """vLLM keeps all layers in one allocation, and its config says where each page of each layer is."""
        cache, regions = self._kv_cache_config, []
        (group,) = cache.kv_cache_groups
        for tensor in cache.kv_cache_tensors:
            spec, layer = group.kv_cache_spec, self.layers[tensor.layers[0]]
            if isinstance(spec, UniformTypeKVCacheSpecs):
                spec = spec.kv_cache_specs[tensor.layers[0]]
            shape = (cache.num_blocks, len(tensor.layers), spec.page_size_bytes)
            region = torch.empty(0, dtype=torch.uint8, device=layer.device)
            strides = (tensor.block_stride, tensor.layer_stride, 1)
            regions.append(region.set_(layer.untyped_storage(), tensor.offset, shape, strides))
        return WholePages(regions)

    # What vLLM asks of every connector at each step

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, scheduler_output: Any) -> KVConnectorMetadata:
        return _NothingToDo()

    def _skip(self, *arguments: Any, **keywords: Any) -> None:
        """Pages are copied on other threads, whatever the step is doing."""

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _skip
