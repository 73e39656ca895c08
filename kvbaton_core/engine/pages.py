"""The KV block manager: page reference counts, and the prefix cache over them. Pages are plain integers here."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from kvbaton_core.engine.background import BackgroundPages

_RESERVED_SHARE = 0.5


def may_reserve(pages: int, reserved_already: int, page_count: int) -> bool:
    """Returns whether a reservation is allowed. Reserved pages do no work, so they are capped. A lone job is exempt."""
    return reserved_already == 0 or reserved_already + pages <= _RESERVED_SHARE * page_count


class PagePool:
    """Allocates pages. Each is held (by one sequence or several), cached (full, unheld and evictable) or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.background = BackgroundPages()
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def held(self) -> int:
        return self.size - self.available

    @property
    def cached(self) -> int:
        return len(self._page_of)

    def is_blank(self, page: int) -> bool:
        return not self._holders[page] and page not in self._hash_of

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the pages of the longest cached prefix, without holding them."""
        return list(map(self._page_of.__getitem__, takewhile(self._page_of.__contains__, hashes)))

    def prefix_length(self, hashes: Sequence[bytes]) -> int:
        """Returns the length of that prefix. A page outlasts those that follow it, so bisection finds its end."""
        return len(hashes) - bisect_left(hashes[::-1], True, key=self._page_of.__contains__)

    def acquire(self, shared: Sequence[int] = (), new: int = 0, spare: int = 0) -> list[int] | None:
        """Holds the `shared` pages and `new` more, if `spare` stay available after that. All or nothing."""
        holders, evictable, blank = self._holders, self._evictable, self._blank
        unheld = [page for page in shared if not holders[page]]
        if new + spare + len(unheld) > self.available:
            return None
        for page in unheld:
            del evictable[page]
        pages = [*shared, *(blank.pop() for _ in range(min(new, len(blank))))]
        if lacking := len(shared) + new - len(pages):
            pages += self._evict(lacking)
        for page in pages:
            holders[page] += 1
        return pages

    def release(self, pages: Sequence[int], by_background: bool = False) -> None:
        if self.background.pages:
            self.background.note_release(pages, by_background)
        holders, evictable, hash_of = self._holders, self._evictable, self._hash_of
        # The last block is evicted first: a block is of no use without those before it.
        for page in reversed(pages):
            holders[page] -= 1
            if holders[page] > 0:
                continue
            if page in hash_of:
                evictable[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, block_hash: bytes) -> int:
        """Caches a page that has filled up. Returns the page to use from now on: a cached duplicate, if any."""
        duplicate = self._page_of.get(block_hash)
        if duplicate is None:
            self._page_of[block_hash] = page
            self._hash_of[page] = block_hash
            self._changes[block_hash] = True
            return page
        self._evictable.pop(duplicate, None)
        self._holders[duplicate] += 1
        self.release([page])
        return duplicate

    def take_changes(self) -> dict[bytes, bool]:
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self, count: int) -> list[int]:
        if self.background.pages:
            for page in self.background.take(count, self._evictable.__contains__):
                self._evictable.move_to_end(page, last=False)
        pages = list(islice(self._evictable, count))
        for page in pages:
            block_hash = self._hash_of.pop(page)
            del self._evictable[page], self._page_of[block_hash]
            self._changes[block_hash] = False
        return pages
