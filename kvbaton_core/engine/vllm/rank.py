"""The calls that the engine makes into each rank. vLLM mixes this class into its worker, hence the prefix."""

from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from kvbaton_core.engine.vllm import lora_rank, prompt_logprobs, runner_v1
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.shards import ShardEndpoint
from kvbaton_core.kv.staging import StagedMemory, WholePages
from kvbaton_core.rpc.peers import Peering


class RankExtension:
    model_runner: Any
    vllm_config: Any
    _kvbaton_endpoint: ShardEndpoint

    def kvbaton_prepare(self) -> None:
        if self.model_runner.device.type == "cpu":
            torch.cpu._init_amx()  # Linux kills a process that uses AMX unasked, and vLLM's attention does not ask
        if self.vllm_config.lora_config:
            lora_rank.replace_arithmetic(self.model_runner)
        if self.vllm_config.use_v2_model_runner:
            prompt_logprobs.score_in_v2(self.model_runner)
        else:
            prompt_logprobs.score_in_v1(self.model_runner)
            runner_v1.restore_history(self.model_runner)
            runner_v1.seed_by_position(self.model_runner)
            runner_v1.keep_alternatives_beside_labels(self.model_runner)

    def kvbaton_add_lora(self, lora_id: int, path: str) -> str:
        return lora_rank.add_lora(self.model_runner, lora_id, path)

    def kvbaton_set_images(self, request_id: str, features: list[Any]) -> None:
        self.model_runner.requests[request_id].mm_features = features

    def kvbaton_describe_pages(self, with_shapes: bool) -> str:
        """Returns all that decides the order of the bytes in a page. The shapes depend on the number of ranks."""
        modules = self.vllm_config.compilation_config.static_forward_context
        layouts = {
            modules[name].get_attn_backend().get_name() + (_shape_of(layer) if with_shapes else "")
            for name, layer in get_kv_transfer_group().layers.items()
        }
        if self.model_runner.device.type == "cpu":  # this back end packs pages for the instructions that it will use
            layouts.add("AMX" if torch.cpu._is_amx_tile_supported() else torch.backends.cpu.get_cpu_capability())
        return ", ".join(sorted(layouts))

    @torch.inference_mode()
    def kvbaton_copy_pages(self, sources: list[int], targets: list[int]) -> None:
        runner, pairs = self.model_runner, list(zip(sources, targets, strict=True))
        copy_kv_cache_blocks_inplace(runner.kv_caches, runner.kv_cache_config.num_blocks, pairs)

    def kvbaton_wait_for_device(self) -> None:
        if (device := self.model_runner.device).type != "cpu":
            torch.accelerator.synchronize(device)

    def kvbaton_open_memory(self, kv_format: KvFormat) -> StagedMemory:
        """Returns the memory of a lone rank, which is in the worker's own process."""
        return StagedMemory(kv_format, _whole_pages(get_kv_transfer_group()))

    def kvbaton_open_endpoint(self, kv_format: KvFormat, peering: Peering, lease_seconds: float) -> str:
        """Returns the address at which one of several ranks serves its memory."""
        memory = self.kvbaton_open_memory(kv_format)
        self._kvbaton_endpoint = ShardEndpoint.start_on_a_thread(memory, peering, lease_seconds)
        return self._kvbaton_endpoint.address


def _whole_pages(connector: Any) -> WholePages:
    """Returns the cache as opaque pages. vLLM keeps all layers in one allocation, and its config says where."""
    cache, regions = connector._kv_cache_config, []
    (group,) = cache.kv_cache_groups
    for tensor in cache.kv_cache_tensors:
        spec, layer = group.kv_cache_spec, connector.layers[tensor.layers[0]]
        if isinstance(spec, UniformTypeKVCacheSpecs):
            spec = spec.kv_cache_specs[tensor.layers[0]]
        shape = (cache.num_blocks, len(tensor.layers), spec.page_size_bytes)
        region = torch.empty(0, dtype=torch.uint8, device=layer.device)
        strides = (tensor.block_stride, tensor.layer_stride, 1)
        regions.append(region.set_(layer.untyped_storage(), tensor.offset, shape, strides))
    return WholePages(regions)


def _shape_of(layer: torch.Tensor) -> str:
    return f" {list(layer.shape[1:])} by {list(layer.stride()[1:])}"
