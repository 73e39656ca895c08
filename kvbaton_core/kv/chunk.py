"""A KV chunk: a token range of one prompt's KV, with a header that gives its prompt, format and checksum."""

import asyncio
from dataclasses import asdict, dataclass, fields

import numpy as np
import xxhash

from kvbaton_core.hashing import token_bytes
from kvbaton_core.jobs import Job, image_marks
from kvbaton_core.kv.buffers import Cursor, KvBytes
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.stubs import worker_pb2 as pb


class TransferError(Exception):
    """KV did not arrive, or is not what was asked for. The receiver recomputes it."""


@dataclass(frozen=True, slots=True)
class KvChunk:
    header: pb.KvHeader
    buffers: list[KvBytes]
    """The chunk's bytes, in order. The boundaries between buffers mean nothing."""

    async def seal(self) -> None:
        """Writes the size and the checksum into the header."""
        self.header.size_bytes = sum(map(len, self.buffers))
        self.header.checksum = await _checksum(self.buffers)

    async def verify(self) -> None:
        _compare(self.header, await _checksum(self.buffers))


class ChunkWriter:
    """Copies a chunk's bytes into its buffers, and hashes each piece while it is still in the processor's cache."""

    def __init__(self, chunk: KvChunk) -> None:
        self._header = chunk.header
        self._cursor = Cursor(chunk.buffers)
        self._digest = xxhash.xxh3_64()

    def add(self, data: memoryview) -> None:
        if not 0 < len(data) <= self._cursor.remaining:
            raise TransferError("a chunk's data does not have the size that its header gives")
        for target in self._cursor.take(len(data)):
            piece, data = data[: len(target)], data[len(target) :]
            self._digest.update(piece)
            np.copyto(target, np.frombuffer(piece, np.uint8))  # unlike a memoryview's copy, this releases the GIL

    def verify(self) -> None:
        if self._cursor.remaining:
            raise TransferError("a chunk's data ended early")
        _compare(self._header, self._digest.intdigest())


class ChunkHeaders:
    """Writes and checks the headers for one job's KV."""

    def __init__(self, job: Job, kv_format: KvFormat) -> None:
        self._format = kv_format
        self._packed_format = pb.KvFormat(**asdict(kv_format))
        self._length = len(job.prompt)
        self._root_bytes = len(job.cache_root)
        self._root_and_tokens = memoryview(job.cache_root + token_bytes(job.prompt))
        self._image_marks = image_marks(job.images)

    def make(self, start: int, end: int) -> pb.KvHeader:
        return pb.KvHeader(format=self._packed_format, start=start, end=end, tokens_hash=self._tokens_hash(end))

    def check(self, header: pb.KvHeader) -> None:
        """Raises unless the header is for whole pages of this prompt, or its last, in this format."""
        theirs = KvFormat(**{field.name: getattr(header.format, field.name) for field in fields(KvFormat)})
        if difference := self._format.mismatch(theirs):
            raise TransferError(f"the KV is in another format: {difference}")
        start, end, size = header.start, header.end, self._format.block_size
        on_boundaries = start % size == 0 and (end % size == 0 or end == self._length)
        if not (on_boundaries and start < end <= min(self._length, start + self._format.chunk_tokens)):
            raise TransferError(f"tokens {start} to {end} are no chunk of a prompt of {self._length}")
        if header.tokens_hash != self._tokens_hash(end):
            raise TransferError("the KV belongs to another prompt")

    def _tokens_hash(self, end: int) -> int:
        digest = xxhash.xxh3_64(self._root_and_tokens[: self._root_bytes + 4 * end])
        digest.update(b"".join(mark for start, mark in self._image_marks if start < end))
        return digest.intdigest()


def _compare(header: pb.KvHeader, checksum: int) -> None:
    if header.checksum != checksum:
        raise TransferError("the checksum is wrong")


async def _checksum(buffers: list[KvBytes]) -> int:
    """Hashes one buffer on a thread, but several here: a thread would trade the GIL with this one for each of them."""
    if len(buffers) == 1:
        return await asyncio.to_thread(xxhash.xxh3_64_intdigest, buffers[0].data)
    digest = xxhash.xxh3_64()
    for buffer in buffers:
        digest.update(buffer.data)
    return digest.intdigest()
