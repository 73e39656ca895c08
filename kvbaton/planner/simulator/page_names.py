"""Integers that stand for the hashes of a request's pages, so that shared prefixes meet in the simulated caches."""

from kvbaton.workloads.workload import Request, names_its_answer
from kvbaton_core.kv.format import pages_for

_PAGE_BITS = 24


class PageNamer:
    def __init__(self, block_tokens: float | None, page_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._page_tokens = page_tokens
        self._private_pages = 0

    def names(self, request: Request) -> list[int]:
        """Those that no other request can share are negative. There are none if the workload shares nothing."""
        if not (block_tokens := self._block_tokens):
            return []
        size, blocks = self._page_tokens, request.blocks
        count = pages_for(request.input_tokens + request.output_tokens, size)
        named = int(len(blocks) * block_tokens)
        named = named if names_its_answer(request, block_tokens) else min(named, request.input_tokens)
        shared = min(count, named // size)
        names = [blocks[int((page * size + size - 1) / block_tokens)] << _PAGE_BITS | page for page in range(shared)]
        self._private_pages += count
        return [*names, *range(-self._private_pages, count - shared - self._private_pages)]
