"""kvbaton's own KV connector, for the transports that carry the bytes.

vLLM makes one for its scheduler, which holds pages, and one for each rank, which shows where they lie. It has nothing
to do during a forward pass.
"""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA
from vllm.v1.request import Request

from kvbaton_core.engine.vllm.holds import PageHolds


class _NothingToDo(KVConnectorMetadata):
    pass


class KvbatonConnector(PageHolds, KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.layers: dict[str, torch.Tensor] = {}

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.layers = kv_caches

    # What vLLM asks of every connector at each step

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, scheduler_output: Any) -> KVConnectorMetadata:
        return _NothingToDo()

    def _skip(self, *arguments: Any, **keywords: Any) -> None:
        """Does nothing, since pages are copied on other threads whatever the step is doing."""

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _skip
