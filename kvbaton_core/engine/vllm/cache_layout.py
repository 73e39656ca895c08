"""What vLLM's description of its KV cache says about moving it. Layers that share a page table form a group."""

from typing import Any

from vllm.v1.kv_cache_interface import (
    ChunkedLocalAttentionSpec,
    FullAttentionSpec,
    MambaSpec,
    MLAAttentionSpec,
    SlidingWindowSpec,
    UniformTypeKVCacheSpecs,
)

from kvbaton_core.kv.format import pages_for

# Exact classes, since a subclass may have a manager of its own, which drops or shares pages in its own way.
_KEEP_EVERY_TOKEN = {FullAttentionSpec, MLAAttentionSpec}
_KEEP_THE_LATEST = {SlidingWindowSpec, ChunkedLocalAttentionSpec, MambaSpec}
_USE_NIXL = "--transport nixl moves it"


class CacheLayout:
    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._groups = [_layer_specs(group) for group in cache.kv_cache_groups]
        self._kinds = {type(spec) for layers in self._groups for spec in layers}
        self.block_sizes: list[int] = [layers[0].block_size for layers in self._groups]
        self.is_state = [isinstance(layers[0], MambaSpec) for layers in self._groups]
        self.page_bytes = [sum(map(_page_bytes, layers)) for layers in self._groups]
        """The size of one page in each group, on one rank."""

    @property
    def is_replicated(self) -> bool:
        """Whether every rank holds the same KV."""
        return all(issubclass(kind, MLAAttentionSpec) for kind in self._kinds)

    @property
    def indexed_groups(self) -> set[int]:
        """The groups that say which prefixes are cached: those that keep every token, if there are any."""
        full = {index for index, layers in enumerate(self._groups) if isinstance(layers[0], FullAttentionSpec)}
        return full or set(range(len(self._groups)))

    def pages_to_reserve(self, tokens: int) -> int:
        """Returns the pages, over all groups, that hold what a request needs after that many tokens."""
        return sum(
            1 if is_state else pages_for(min(tokens, _window(layers[0]) or tokens), size)
            for layers, size, is_state in zip(self._groups, self.block_sizes, self.is_state, strict=True)
        )

    def sizes(self, block_size: int, shards: int) -> dict[str, int]:
        """Returns the fields of a `KvFormat` that say how large KV is, for its block size."""
        sizes = dict.fromkeys(("page_bytes", "window_page_bytes", "window_tokens", "state_bytes"), 0)
        for (spec, *_), group_bytes in zip(self._groups, self.page_bytes, strict=True):
            if isinstance(spec, MambaSpec):
                sizes["state_bytes"] += shards * group_bytes
                continue
            sizes["page_bytes"] += (page_bytes := shards * group_bytes * block_size // spec.block_size)
            if window := _window(spec):
                sizes["window_page_bytes"] += page_bytes
                sizes["window_tokens"] = max(sizes["window_tokens"], window)
        return sizes

    def describe_groups(self) -> str:
        """Returns what two workers must have in common for a direct pull, whatever their ranks."""
        groups = [f"{len(layers)} x {_describe(layers[0])}" for layers in self._groups]
        return ", ".join([self._cache.kv_cache_layout, *groups])

    def why_immovable(self, direct: bool) -> str:
        """Returns why the connector cannot move this cache, or nothing if it can."""
        if unknown := self._kinds - _KEEP_EVERY_TOKEN - _KEEP_THE_LATEST:
            return f"its cache is of the kind {', '.join(sorted(kind.__name__ for kind in unknown))}"
        if not all(group.enable_kv_transfer and not group.host_resident for group in self._cache.kv_cache_groups):
            return "part of its cache is kept outside the device's pages"
        if direct or not (reason := self._why_not_one_page_table()):
            return ""
        if self._window_remedy:
            return f"{reason} ({_USE_NIXL}, as does the vLLM argument {self._window_remedy})"
        return f"{reason} ({_USE_NIXL})" if self._is_contiguous else reason

    def why_not_tiers(self) -> str:
        """Returns why this cache cannot be saved page by page, or nothing if it can."""
        reason = self.why_immovable(direct=True) or self._why_not_one_page_table()
        return f"{reason}; set the vLLM argument {self._window_remedy}" if self._window_remedy else reason

    @property
    def _window_remedy(self) -> str:
        """The vLLM argument that makes sliding-window layers keep their pages, if they are all that is in the way."""
        if MambaSpec in self._kinds or not self._kinds & _KEEP_THE_LATEST:
            return ""
        if self._kinds & _KEEP_EVERY_TOKEN:
            return "disable_hybrid_kv_cache_manager, for more KV memory"
        return "disable_sliding_window, which cuts the context to the window"

    @property
    def _is_contiguous(self) -> bool:
        return bool(self._cache.kv_cache_layout.startswith(("LB", "BL")))

    def _why_not_one_page_table(self) -> str:
        """Returns why kvbaton cannot copy its pages: one page table must hold every layer of every token."""
        if MambaSpec in self._kinds:
            return "its state-space layers keep a state in place of pages"
        if self._kinds & _KEEP_THE_LATEST:
            return "its sliding-window layers drop old pages"
        if len(self._groups) != 1:
            return f"its layers have {len(self._groups)} separate page tables"
        if self._cache.needs_kv_cache_zeroing:
            return "its layers keep KV in different precisions"
        return "" if self._is_contiguous else f"a page is not contiguous in the layout {self._cache.kv_cache_layout}"


def _layer_specs(group: Any) -> list[Any]:
    spec = group.kv_cache_spec
    if isinstance(spec, UniformTypeKVCacheSpecs):
        return list(spec.kv_cache_specs.values())
    return [spec] * len(group.layer_names)


def _page_bytes(spec: Any) -> int:
    """Returns the bytes of a page that travel. A state goes without its padding to an attention page's size."""
    return int(spec.state_content_size_bytes if isinstance(spec, MambaSpec) else spec.page_size_bytes)


def _window(spec: Any) -> int:
    """Returns the most tokens that an attention layer keeps, or 0 if it keeps all."""
    if isinstance(spec, SlidingWindowSpec):
        return int(spec.sliding_window)
    return int(spec.attention_chunk_size) if isinstance(spec, ChunkedLocalAttentionSpec) else 0


def _describe(spec: Any) -> str:
    if isinstance(spec, MambaSpec):  # drafts lengthen the convolution's state
        return f"state {[str(dtype) for dtype in spec.dtypes]} with {spec.num_speculative_blocks} draft tokens"
    window = f" over {_window(spec)}" * bool(_window(spec))
    return f"{type(spec).__name__}{window} in {spec.dtype} pages of {spec.block_size}"
