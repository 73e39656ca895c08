"""KV over a gRPC stream: each chunk is a header frame, then data frames small enough for any gRPC limit."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterator

import grpc
import numpy as np

from kvbaton_core.kv.chunk import KvChunk, TransferError, chunk_tokens
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.transport import KvSource
from kvbaton_core.peers import Channels, Peering
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs.worker_pb2_grpc import PrefillStub

FRAME_BYTES = 1 << 20


def to_frames(chunk: KvChunk) -> Iterator[pb.KvFrame]:
    yield pb.KvFrame(header=chunk.header)
    for offset in range(0, chunk.data.nbytes, FRAME_BYTES):
        yield pb.KvFrame(data=chunk.data[offset : offset + FRAME_BYTES].tobytes())


async def from_frames(frames: AsyncIterable[pb.KvFrame], max_chunk_bytes: int) -> AsyncGenerator[KvChunk, None]:
    chunk, filled = None, 0
    async for frame in frames:
        if chunk is None:
            if not 0 < frame.header.size_bytes <= max_chunk_bytes:
                raise TransferError(f"a header for 1 to {max_chunk_bytes} bytes was due")
            chunk, filled = KvChunk(frame.header, np.empty(frame.header.size_bytes, np.uint8)), 0
            continue
        piece = np.frombuffer(frame.data, np.uint8)
        if not 0 < len(piece) <= len(chunk.data) - filled:
            raise TransferError("a chunk's data does not have the size that its header gives")
        chunk.data[filled : filled + len(piece)] = piece
        filled += len(piece)
        if filled == len(chunk.data):
            yield chunk
            chunk = None
    if chunk is not None:
        raise TransferError("the stream ended in the middle of a chunk")


class GrpcTransport:
    def __init__(self, kv_format: KvFormat, peering: Peering) -> None:
        self._metadata = peering.metadata
        self._max_chunk_bytes = kv_format.size_bytes(chunk_tokens(kv_format))
        self._channels = Channels(peering)

    async def fetch(self, source: KvSource, start: int, end: int) -> AsyncGenerator[KvChunk, None]:
        request = pb.FetchRequest(job_id=source.job_id, start=start)
        call = PrefillStub(self._channels.to(source.address)).Fetch(request, metadata=self._metadata)
        try:
            async for chunk in from_frames(call, self._max_chunk_bytes):
                yield chunk
        except grpc.aio.AioRpcError as error:
            raise TransferError(error.details()) from None
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channels.close()
