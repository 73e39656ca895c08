"""KV memories with no engine around them."""

import torch

from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.kv.staging import StagedMemory, WholePages


class _Shape:
    """As much of a model's config as a cache reads."""

    layers, head_dim = 2, 16

    def __init__(self, kv_format):
        self.kv_values_per_token = kv_format.page_bytes // kv_format.block_size // 4
        self.kv_heads = self.kv_values_per_token // (2 * self.layers * self.head_dim)


def builtin_memory(kv_format, page_count, seed, staged=False, device="cpu"):
    """The built-in engine's memory over random pages, with its cache as `cache`."""
    cache = KvCache(_Shape(kv_format), page_count, kv_format.block_size, torch.float32, device)
    cache.halves.view(torch.int32).random_(1 << 30, generator=torch.Generator(device).manual_seed(seed))
    memory = StagedMemory(kv_format, cache) if staged else cache.new_memory(kv_format)
    memory.cache = cache
    return memory


def rank_memory(kv_format, page_count, seed):
    """One vLLM rank's memory over random pages, which are `pages`."""
    shape = (2, page_count, kv_format.page_bytes // kv_format.shards // 2)
    pages = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)).transpose(0, 1)
    memory = StagedMemory(kv_format, WholePages([pages]))
    memory.pages = pages
    return memory
