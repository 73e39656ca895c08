"""The destination of a KV transfer: the pages that the decode worker has reserved for the prompt."""

from kvbaton_core.jobs import Job
from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.kv.chunk import ChunkHeaders, KvChunk, TransferError
from kvbaton_core.kv.memory import KvMemory, PageSpan, PageTable
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.tasks import uninterrupted

_MOST_TICKET_BYTES = 1 << 20


class ReservedPages:
    """Checks and stores chunks. Unverified bytes may reach the pages, which the engine reads only once committed."""

    def __init__(self, job: Job, table: PageTable, memory: KvMemory) -> None:
        self.size_bytes = 0
        """Of the KV that has been stored."""
        self._table = table
        self._memory = memory
        self._block_size = memory.format.block_size
        self._headers = ChunkHeaders(job, memory.format)
        self._filled_blocks = set(range(table.tokens // self._block_size))

    def accept(self, header: pb.KvHeader) -> list[KvBytes]:
        self._headers.check(header)
        span = self._span(header)
        if self._memory.uses_tickets:
            if header.size_bytes > _MOST_TICKET_BYTES:
                raise TransferError(
                    f"a ticket of {header.size_bytes} bytes came, and the limit is {_MOST_TICKET_BYTES}"
                )
        elif header.size_bytes != (expected := self._memory.size_bytes(span)):
            raise TransferError(f"{header.size_bytes} bytes came instead of {expected}")
        blocks = [token // self._block_size for token in range(span.start, span.end, self._block_size)]
        if not self._filled_blocks.isdisjoint(blocks):  # other requests may be reading those pages by now
            raise TransferError(f"tokens {span.start} to {span.end} came, and some of them are here already")
        self._filled_blocks.update(blocks)
        return self._memory.buffers_for(span, header.size_bytes)

    async def store(self, chunk: KvChunk) -> int:
        span = self._span(chunk.header)
        await uninterrupted(self._memory.write(span, chunk.buffers))
        self.size_bytes += (size_bytes := self._memory.size_bytes(span))
        return size_bytes

    def _span(self, header: pb.KvHeader) -> PageSpan:
        return self._table.span(header.start, header.end, self._block_size)
