"""A chunk as `KvFrame` messages: a header, then data in pieces small enough for any gRPC limit.

Data frames are written and read here by hand, since protobuf would copy their bytes twice more at each end.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any, cast

import grpc
from google.protobuf.message import DecodeError, Message

from kvbaton_core.kv.buffers import Cursor
from kvbaton_core.kv.chunk import ChunkWriter, KvChunk, TransferError
from kvbaton_core.kv.transport import Accept
from kvbaton_core.rpc.network import Context
from kvbaton_core.stubs import worker_pb2 as pb

FRAME_BYTES = 1 << 20
_DATA_TAG = bytes([pb.KvFrame.DATA_FIELD_NUMBER << 3 | 2])  # protobuf's wire type 2: a length, then that many bytes
_MORE = 0x80  # in each byte of a length but the last


def header_frame(header: pb.KvHeader) -> bytes:
    return pb.KvFrame(header=header).SerializeToString()


def to_frames(chunk: KvChunk) -> Iterator[bytes]:
    yield header_frame(chunk.header)
    cursor = Cursor(chunk.buffers)
    while size := min(FRAME_BYTES, cursor.remaining):
        yield b"".join((_DATA_TAG, _varint(size), *(piece.data for piece in cursor.take(size))))


async def read_chunk(frames: AsyncIterator[bytes], accept: Accept) -> KvChunk:
    """Reads a call's chunk into the buffers that `accept` gives, and verifies it. The caller reads a NIXL loan."""
    header = _header_in(await anext(frames, b""))
    chunk = KvChunk(header, accept(header))
    if not header.HasField("loan"):
        writer = ChunkWriter(chunk)
        async for frame in frames:  # to the end, since gRPC logs an error if a call is cancelled as it finishes
            writer.add(_data_in(frame))
        writer.verify()
    return chunk


def frames_handler(method: Callable[[Any, Context], AsyncIterator[bytes]], request: type[Message]) -> Any:
    """Returns a gRPC handler for a method that yields frames as bytes, which the generated handlers do not take."""
    return grpc.unary_stream_rpc_method_handler(cast("Any", method), request.FromString)


async def call_for_frames(
    channel: grpc.aio.Channel, method: str, request: Message, metadata: tuple[tuple[str, str]]
) -> AsyncGenerator[bytes, None]:
    """Calls a streaming method and yields its frames as bytes. Closing the generator cancels the call."""
    stream: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(method)
    call = stream(request.SerializeToString(), metadata=metadata)
    try:
        # Iterating over the call itself would leave the last frame in a cycle, for the garbage collector to find.
        while isinstance(frame := await call.read(), bytes):
            yield frame
    finally:
        call.cancel()


def _header_in(frame: bytes) -> pb.KvHeader:
    try:
        header = pb.KvFrame.FromString(frame).header
    except DecodeError:
        header = pb.KvHeader()
    if not header.size_bytes:
        raise TransferError("a chunk's header was due")
    return header


def _data_in(frame: bytes) -> memoryview:
    """Returns a data frame's payload without copying it, or an empty view for any other kind of frame."""
    for offset in range(2, min(len(frame), 6) + 1):
        if frame[:offset] == _DATA_TAG + _varint(len(frame) - offset):
            return memoryview(frame)[offset:]
    return memoryview(b"")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < _MORE else bytes([number % _MORE | _MORE]) + _varint(number // _MORE)
