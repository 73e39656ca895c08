"""The interface between an engine and a transfer: the engine names pages, and its `KvMemory` moves their bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvbaton_core.kv.buffers import BufferRing, KvBytes, fresh_bytes
from kvbaton_core.kv.format import KvFormat, pages_for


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

    def __init__(self, kv_format: KvFormat, allocate: Callable[[int], KvBytes] = fresh_bytes) -> None:
        self.format = kv_format
        self.ring = BufferRing(kv_format.shard_chunk_bytes, allocate)
        self.host_regions = [self.ring.memory]
        """The allocations in which its buffers usually lie."""
        self.wake: Callable[[], None] = lambda: None
        """Makes an idle engine step, for a memory whose copies start and end in steps. The loop sets it."""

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

    async def close(self) -> None:  # noqa: B027 - most hold nothing
        """Releases threads and connections."""


class NoMemory(KvMemory):
    """The memory of an engine whose KV cannot be moved. No router gives such a worker half of a request."""

    async def read(self, span: PageSpan) -> list[KvBytes]:
        raise ValueError(self.format.immovable)

    async def write(self, span: PageSpan, buffers: list[KvBytes]) -> None:
        raise ValueError(self.format.immovable)
