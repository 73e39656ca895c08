"""A chunk as `KvFrame` messages: a header, then data in pieces small enough for any gRPC limit.

Data frames are written and read here by hand, since protobuf would copy their bytes twice more at each end.
"""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from typing import Any, cast

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from kvbaton_core.engine.interface import Allocate, KvBytes, fresh_bytes
from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.network import Context
from kvbaton_core.stubs import worker_pb2 as pb

FRAME_BYTES = 1 << 20
_DATA_TAG = bytes([pb.KvFrame.DATA_FIELD_NUMBER << 3 | 2])  # protobuf's wire type 2: a length, then that many bytes
_MORE = 0x80  # in each byte of a length but the last


def header_frame(header: pb.KvHeader) -> bytes:
    return pb.KvFrame(header=header).SerializeToString()


def to_frames(chunk: KvChunk) -> Iterator[bytes]:
    yield header_frame(chunk.header)
    for offset in range(0, chunk.data.nbytes, FRAME_BYTES):
        piece = chunk.data.data[offset : offset + FRAME_BYTES]
        yield b"".join((_DATA_TAG, _varint(len(piece)), piece))


async def from_frames(
    frames: AsyncIterable[bytes], max_chunk_bytes: int, allocate: Allocate = fresh_bytes
) -> AsyncGenerator[KvChunk, None]:
    """A chunk that is on loan comes with its header, and its data is for the caller to fill."""
    chunk, filled = None, 0
    async for frame in frames:
        if chunk is None:
            header = _header_in(frame, max_chunk_bytes)
            chunk = KvChunk(header, allocate(header.size_bytes))
            filled = header.size_bytes if header.HasField("loan") else 0
        else:
            piece = _data_in(frame)
            if not 0 < len(piece) <= len(chunk.data) - filled:
                raise TransferError("a chunk's data does not have the size that its header gives")
            chunk.data[filled : filled + len(piece)] = piece
            filled += len(piece)
        if filled == len(chunk.data):
            yield chunk
            chunk = None
    if chunk is not None:
        raise TransferError("the stream ended in the middle of a chunk")


def frames_handler(method: Callable[[Any, Context], AsyncIterator[bytes]], request: type[Message]) -> Any:
    """For a method that yields frames as bytes, which the generated handlers do not take."""
    return grpc.unary_stream_rpc_method_handler(cast("Any", method), request.FromString)


async def call_for_frames(
    channel: grpc.aio.Channel, method: str, request: Message, metadata: tuple[tuple[str, str]]
) -> AsyncGenerator[bytes, None]:
    """Closing it ends the call."""
    stream: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(method)
    call = stream(request.SerializeToString(), metadata=metadata)
    try:
        # Iterating over the call itself would leave the last frame in a cycle, for the garbage collector to find.
        while isinstance(frame := await call.read(), bytes):
            yield frame
    finally:
        call.cancel()


def _header_in(frame: bytes, max_chunk_bytes: int) -> pb.KvHeader:
    try:
        header = pb.KvFrame.FromString(frame).header
    except DecodeError:
        header = pb.KvHeader()
    if not 0 < header.size_bytes <= max_chunk_bytes:
        raise TransferError(f"a header for 1 to {max_chunk_bytes} bytes was due")
    return header


def _data_in(frame: bytes) -> KvBytes:
    """Empty for any other kind of frame."""
    for offset in range(2, min(len(frame), 6) + 1):
        if frame[:offset] == _DATA_TAG + _varint(len(frame) - offset):
            return np.frombuffer(frame, np.uint8, offset=offset)
    return fresh_bytes(0)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < _MORE else bytes([number % _MORE | _MORE]) + _varint(number // _MORE)
