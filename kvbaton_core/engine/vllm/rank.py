"""The calls that the engine makes into each rank. vLLM mixes this class into its worker, hence the prefix."""

from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvbaton_core.engine.vllm import runner_v1
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.shards import ShardEndpoint
from kvbaton_core.kv.staging import StagedMemory, WholePages
from kvbaton_core.peers import Peering


class RankExtension:
    model_runner: Any
    vllm_config: Any
    _kvbaton_pages: WholePages
    _kvbaton_endpoint: ShardEndpoint

    def kvbaton_prepare(self) -> None:
        if not self.vllm_config.use_v2_model_runner:
            runner_v1.restore_history(self.model_runner)
            runner_v1.seed_by_position(self.model_runner)
            runner_v1.keep_alternatives_beside_labels(self.model_runner)

    def kvbaton_describe_pages(self) -> tuple[str, int]:
        """All that decides the order of the bytes in a page, and how many there are on this rank."""
        connector = get_kv_transfer_group()
        self._kvbaton_pages = connector.whole_pages()
        modules = self.vllm_config.compilation_config.static_forward_context
        layouts = {
            f"{modules[name].get_attn_backend().get_name()} {list(layer.shape[1:])} by {list(layer.stride()[1:])}"
            for name, layer in connector.layers.items()
        }
        if self.model_runner.device.type == "cpu":  # this back end packs pages for the instructions that it will use
            layouts.add("AMX" if torch.cpu._is_amx_tile_supported() else torch.backends.cpu.get_cpu_capability())
        return ", ".join(sorted(layouts)), self._kvbaton_pages.page_bytes

    @torch.inference_mode()
    def kvbaton_copy_pages(self, sources: list[int], targets: list[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._kvbaton_pages.copy_page(source, target)

    def kvbaton_open_memory(self, kv_format: KvFormat) -> StagedMemory:
        """Returns the memory of a lone rank, which is in the worker's own process."""
        return StagedMemory(kv_format, self._kvbaton_pages)

    def kvbaton_open_endpoint(self, kv_format: KvFormat, peering: Peering, lease_seconds: float) -> str:
        """Returns the address at which one of several ranks serves its memory."""
        memory = self.kvbaton_open_memory(kv_format)
        self._kvbaton_endpoint = ShardEndpoint.start_on_a_thread(memory, peering, lease_seconds)
        return self._kvbaton_endpoint.address
