"""The interface between an engine and a transfer: the engine names pages, and its `KvMemory` moves their bytes."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kvbaton_core.kv.buffers import BufferRing, Cursor, KvBytes, aligned_bytes
from kvbaton_core.kv.format import KvFormat, pages_for
from kvbaton_core.kv.page_files import FileSpan, Page, read_pages, write_pages


@dataclass(frozen=True, slots=True)
class PageSpan:
    """The pages that hold a range of one job's prompt. It starts on a block boundary."""

    job_id: str
    start: int
    end: int
    pages: Sequence[int]

    @property
    def tokens(self) -> int:
        return self.end - self.start


@dataclass(slots=True)
class PageTable:
    """The pages of one job's prompt. The engine's thread writes it, and any thread may read it."""

    job_id: str
    pages: Sequence[int] = ()
    tokens: int = 0
    """How many leading tokens are settled: their KV is in the pages, and no pass that writes it is still running."""
    revoked: bool = False
    """The job has lost these pages. It is set before anything overwrites them, so check it after each read."""

    def span(self, start: int, end: int, block_size: int) -> PageSpan:
        return PageSpan(self.job_id, start, end, self.pages[start // block_size : pages_for(end, block_size)])


class KvMemory(ABC):
    """Reads settled pages and writes reserved ones while passes run. The engine's thread never waits for it."""

    uses_tickets = False
    """Whether the bytes that it reads and writes only say where the KV is, which then travels another way."""

    def __init__(self, kv_format: KvFormat, allocate: Callable[[int], KvBytes] = aligned_bytes) -> None:
        self.format = kv_format
        self.ring = BufferRing(kv_format.shard_chunk_bytes, allocate)
        self.host_regions = [self.ring.memory]
        """The allocations in which its buffers usually lie."""
        self.wake: Callable[[], None] = lambda: None
        """Makes an idle engine step, for a memory whose copies start and end in steps. The loop sets it."""
        self.for_tiers = self
        """The memory through which the same pages are saved and restored."""
        self.region_bytes: Sequence[int] = [kv_format.page_bytes // kv_format.shards]
        """The parts of a page. A span's bytes have the first part of every page, then the second, and so on."""

    def size_bytes(self, span: PageSpan) -> int:
        """Returns the size of a span's KV."""
        return self.format.size_bytes(span.tokens)

    @abstractmethod
    async def read(self, span: PageSpan) -> list[KvBytes]:
        """Returns a span's bytes. They may be the pages themselves, and then last as long as the job holds those."""

    def buffers_for(self, span: PageSpan, size_bytes: int) -> list[KvBytes]:
        """Returns where a span's bytes are to arrive, which may be the pages themselves."""
        return [self.ring.take(size_bytes)]

    @abstractmethod
    async def write(self, span: PageSpan, buffers: list[KvBytes]) -> None:
        """Returns once the contents of `buffers_for` are in the pages. Callers never cancel it."""

    async def save(self, span: PageSpan, file: FileSpan) -> None:
        """Writes full pages to a file. Raises `DiskError`."""
        with _freeing_buffers():
            await write_pages(file, self._by_page(await self.read(span), len(span.pages)))

    async def restore(self, span: PageSpan, file: FileSpan) -> None:
        """Fills reserved pages from a file, or raises `DiskError` or `BadFileError`. Callers never cancel it."""
        with _freeing_buffers():
            await self.write_copy(span, await self._read_file(span, file))

    async def write_copy(self, span: PageSpan, data: KvBytes) -> None:
        """Returns once the bytes of one buffer from the ring are in the pages."""
        await self.write(span, [data])

    async def close(self) -> None:  # noqa: B027 - most hold nothing
        """Releases threads and connections."""

    async def _read_file(self, span: PageSpan, file: FileSpan) -> KvBytes:
        data = self.ring.take(self.size_bytes(span))  # and not the pages, which a stalled read could reach much later
        await read_pages(file, self._by_page([data], len(span.pages)))
        return data

    def _by_page(self, buffers: list[KvBytes], count: int) -> list[Page]:
        cursor, pages = Cursor(buffers), list[Page]([] for _ in range(count))
        for size_bytes in self.region_bytes:
            for page in pages:
                page += cursor.take(size_bytes)
        return pages


@contextmanager
def _freeing_buffers() -> Iterator[None]:
    """Empties an error's frames. They hold slots of the ring, in a cycle that only the collector would break."""
    try:
        yield
    except Exception as error:
        for each in filter(None, (error, error.__context__)):
            traceback.clear_frames(each.__traceback__)
        raise


class NoMemory(KvMemory):
    """The memory of an engine whose KV cannot be moved. No router gives such a worker half of a request."""

    async def read(self, span: PageSpan) -> list[KvBytes]:
        raise ValueError(self.format.immovable)

    async def write(self, span: PageSpan, buffers: list[KvBytes]) -> None:
        raise ValueError(self.format.immovable)
