"""A range of one prompt's KV, with the header that proves what it is."""

from dataclasses import asdict, dataclass, fields

import xxhash

from kvbaton_core.engine.interface import KvBytes
from kvbaton_core.hashing import token_bytes
from kvbaton_core.jobs import Job
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.stubs import worker_pb2 as pb

_CHUNK_BYTES = 8 << 20


class TransferError(Exception):
    """KV did not arrive, or is not what was asked for. The receiver recomputes it."""


@dataclass(frozen=True, slots=True)
class KvChunk:
    header: pb.KvHeader
    data: KvBytes


def chunk_tokens(kv_format: KvFormat) -> int:
    """The most tokens in a chunk: whole blocks, and at least one however large it is."""
    return max(1, _CHUNK_BYTES // max(1, kv_format.page_bytes)) * kv_format.block_size


class ChunkSeal:
    """Writes and checks the headers for one job's KV."""

    def __init__(self, job: Job, kv_format: KvFormat) -> None:
        self._format = kv_format
        self._length = len(job.prompt)
        self._root = job.cache_root
        self._tokens = token_bytes(job.prompt)

    def seal(self, start: int, end: int, data: KvBytes) -> KvChunk:
        header = pb.KvHeader(
            format=pb.KvFormat(**asdict(self._format)),
            start=start,
            end=end,
            tokens_hash=self._tokens_hash(end),
            checksum=xxhash.xxh3_64_intdigest(data.data),
            size_bytes=data.nbytes,
        )
        return KvChunk(header, data)

    def verify(self, chunk: KvChunk, start: int) -> None:
        header = chunk.header
        theirs = KvFormat(**{field.name: getattr(header.format, field.name) for field in fields(KvFormat)})
        if difference := self._format.mismatch(theirs):
            raise TransferError(f"the KV is in another format: {difference}")
        on_boundary = header.end == self._length or header.end % self._format.block_size == 0
        if header.start != start or not start < header.end <= self._length or not on_boundary:
            raise TransferError(f"tokens {header.start} to {header.end} came, when those from {start} were due")
        if header.tokens_hash != self._tokens_hash(header.end):
            raise TransferError("the KV belongs to another prompt")
        expected = self._format.size_bytes(header.end - start)
        if chunk.data.nbytes != expected and self._format.ranks == 1:  # several ranks check their own shards
            raise TransferError(f"{chunk.data.nbytes} bytes came instead of {expected}")
        if header.checksum != xxhash.xxh3_64_intdigest(chunk.data.data):
            raise TransferError("the checksum is wrong")

    def _tokens_hash(self, end: int) -> int:
        return xxhash.xxh3_64_intdigest(self._root + self._tokens[: 4 * end])
