"""The pages that a connector holds in vLLM's scheduler: leases on the prefill side, reservations on the decode side.

A decode worker must say at once whether a prompt fits, so pages are reserved straight from the cache manager. The
request joins vLLM's queue only when its KV is in. The scheduler therefore never waits for a load.
"""

from itertools import chain
from typing import Any

from vllm.v1.request import Request

from kvbaton_core.engine.vllm.cache_layout import CacheLayout
from kvbaton_core.kv.format import pages_for

Blocks = list[list[Any]]
"""vLLM's objects for some pages, in one list for each group of layers that shares a page table."""


def lead_id(job_id: str) -> str:
    """Returns the id under which vLLM files a reservation's pages. The job's first choice inherits both."""
    return f"{job_id}/lead"


def page_ids(blocks: Blocks) -> list[list[int]]:
    return [[block.block_id for block in group] for group in blocks]


class PageHolds:
    """Holds pages for leases and reservations. Both connectors inherit it, and only the scheduler's copy uses it."""

    _kv_cache_manager: Any
    _kv_cache_config: Any
    _vllm_config: Any

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)  # type: ignore[call-arg]
        self.layout = CacheLayout(kv_cache_config)
        self._job_of: dict[str, str] = {}  # for the requests of prefill jobs that have not finished
        self._leases: dict[str, Blocks] = {}

    def lease_when_done(self, job_id: str, request_ids: list[str]) -> None:
        """Keeps the pages of whichever of these requests finishes last. Keeping another's could starve the rest."""
        self._job_of |= dict.fromkeys(request_ids, job_id)

    def leased_pages(self, job_id: str) -> list[list[int]] | None:
        """Returns a finished prefill job's pages by group. Any thread may call it: a lease goes before its pages do."""
        blocks = self._leases.get(job_id)
        return None if blocks is None else page_ids(blocks)

    def end_lease(self, job_id: str) -> None:
        self._job_of = {request_id: job for request_id, job in self._job_of.items() if job != job_id}
        self._release(self._leases.pop(job_id, []))

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        job_id = self._job_of.pop(request.request_id, None)
        if job_id is not None and job_id not in self._job_of.values():
            self._leases[job_id] = self._hold(self.blocks_of(request.request_id, 0, request.num_prompt_tokens))
        return False, None

    def reserve(self, request: Request, spare_pages: int) -> int | None:
        """Holds pages for all of a request, whose last token is yet to be computed. Returns how much was cached."""
        manager, config, cache = self._kv_cache_manager, self._vllm_config, self._kv_cache_config
        groups, length = len(cache.kv_cache_groups), request.num_tokens - 1
        manager.new_step_starts()  # or it would refuse a state that was cached since the last step began
        blocks, cached = self._cached_prefix(request)
        # A later step would zero the page for the next token, when it may have passed to a reservation being filled.
        ahead = not cache.needs_kv_cache_zeroing
        allocated = manager.allocate_slots(
            request,
            num_new_tokens=int(ahead),
            num_new_computed_tokens=cached,
            new_computed_blocks=blocks,
            num_external_computed_tokens=length - cached,
            num_lookahead_tokens=config.num_speculative_tokens + config.num_lookahead_tokens if ahead else 0,
            delay_cache_blocks=True,
            reserved_blocks=(spare_pages + (not ahead)) * groups,
            skip_zeroing_group_ids=tuple(range(groups)),
        )
        return None if allocated is None else cached

    def pages_of(self, request: Request) -> list[int]:
        """Returns a request's pages, or none if each group of layers has its own."""
        pages, *other_groups = self._kv_cache_manager.get_block_ids(request.request_id)
        return [] if other_groups else list(pages)

    def blocks_of(self, request_id: str, start: int, end: int) -> Blocks:
        """Returns the pages of a range of tokens, less those that a sliding window or a later state has left behind."""
        tables = self._kv_cache_manager.get_blocks(request_id).blocks
        return [
            [block for block in table[start // size : pages_for(end, size)] if not block.is_null]
            for table, size in zip(tables, self.layout.block_sizes, strict=True)
        ]

    def _cached_prefix(self, request: Request) -> tuple[Any, int]:
        """Returns the cache hit, in whole pages. It may lack a state-space state, if a later one is to arrive."""
        manager = self._kv_cache_manager
        blocks, hit, _, lacks_state = manager.get_computed_blocks_for_connector(request)
        usable = min(hit, request.num_tokens - 2) if lacks_state else hit
        usable -= usable % manager.coordinator.scheduler_block_size
        return blocks if usable == hit else manager.truncate_computed_blocks(blocks, usable), usable

    def _hold(self, blocks: Blocks) -> Blocks:
        self._kv_cache_manager.block_pool.touch(list(chain(*blocks)))
        return blocks

    def _release(self, blocks: Blocks) -> None:
        """Frees the pages in reverse order, so that the last are evicted first."""
        self._kv_cache_manager.block_pool.free_blocks([block for group in blocks for block in reversed(group)])
