"""The size and the names of simulated KV pages. They are larger than an engine's, since each takes time to simulate."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvbaton.planner.layout import Layout
from kvbaton.workloads.workload import Request, cached_tokens, names_its_answer
from kvbaton_core.kv.format import pages_for

_PAGES_IN_A_REQUEST = 16  # at least, on average
_PAGES_IN_NEW_TOKENS, _MOST_PAGES_IN_A_REQUEST = 8, 128  # with prefixes, where a request may add little to the cache
_LOST_HITS = 0.02  # of the tokens to compute: what may be added to them because a page ends beyond a shared prefix
_SMALLER_PAGE_SIZES = 4  # times smaller than the largest, to lose fewer hits
_PAGE_BITS = 24


class PageNamer:
    """Gives integers in place of page hashes, so that shared prefixes meet in the simulated caches."""

    def __init__(self, block_tokens: float | None, page_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._page_tokens = page_tokens
        self._private_pages = 0

    def names(self, request: Request) -> list[int]:
        """Returns a name for each page, negative if no other request can share it, or none if nothing is shared."""
        if not (block_tokens := self._block_tokens):
            return []
        size, blocks = self._page_tokens, request.blocks
        count = pages_for(request.input_tokens + request.output_tokens, size)
        named = int(len(blocks) * block_tokens)
        named = named if names_its_answer(request, block_tokens) else min(named, request.input_tokens)
        shared = min(count, named // size)
        names: Iterable[int]
        if size % block_tokens:
            names = (
                blocks[int((page * size + size - 1) / block_tokens)] << _PAGE_BITS | page for page in range(shared)
            )
        else:  # each page ends where a block does, and can have its name
            stride = int(size / block_tokens)
            names = blocks[stride - 1 : shared * stride : stride]
        self._private_pages += count
        return [*names, *range(-self._private_pages, count - shared - self._private_pages)]


def request_sized_page(layout: Layout, requests: Sequence[Request]) -> int:
    """Returns the size of a page that holds most of a mean request."""
    return _page_tokens(layout, _mean_tokens(requests))


def choose_page_tokens(layout: Layout, requests: Sequence[Request], block_tokens: float | None) -> int:
    """Returns the size of a simulated page: large, but small beside a request, and such that few hits are cut short."""
    block_size = layout.decode_kind.kv_format.block_size
    mean_tokens = _mean_tokens(requests)
    if not block_tokens:
        return _page_tokens(layout, mean_tokens / _PAGES_IN_A_REQUEST)
    hits = Counter(int(tokens) // block_size * block_size for tokens in cached_tokens(requests, block_tokens))
    hit_tokens = sum(tokens * count for tokens, count in hits.items())
    new_tokens = mean_tokens - hit_tokens / len(requests)
    most = max(new_tokens / _PAGES_IN_NEW_TOKENS, mean_tokens / _MOST_PAGES_IN_A_REQUEST, block_tokens)
    largest = _page_tokens(layout, min(most, mean_tokens / _PAGES_IN_A_REQUEST))
    harmless = _LOST_HITS * (sum(request.input_tokens for request in requests) - hit_tokens)

    def harm(size: int) -> float:
        return max(harmless, sum(tokens % size * count for tokens, count in hits.items()))

    return min(range(largest, largest // _SMALLER_PAGE_SIZES, -block_size), key=harm)


def _mean_tokens(requests: Sequence[Request]) -> float:
    return sum(request.input_tokens + request.output_tokens for request in requests) / len(requests)


def _page_tokens(layout: Layout, most: float) -> int:
    size = layout.decode_kind.kv_format.block_size
    smallest_pool = min(layout.prefill_kind.kv_tokens, layout.decode_kind.kv_tokens)
    while 2 * size <= min(most, smallest_pool / _PAGES_IN_A_REQUEST):
        size *= 2
    return size
