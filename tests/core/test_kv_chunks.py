from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.kv.chunk import ChunkSeal, KvChunk, TransferError, chunk_tokens
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.frames import FRAME_BYTES, from_frames, to_frames
from kvbaton_core.stubs.worker_pb2 import KvFrame, KvHeader

FORMAT = KvFormat("weights", "tokenizer", "builtin", "float32", block_size=4, page_bytes=32, layout="layout")
JOB = Job("job", list(range(10)), Sampling(2), b"root")


def sealed(start=4, end=8, job=JOB, kv_format=FORMAT):
    return ChunkSeal(job, kv_format).seal(start, end, np.arange((end - start) * 8, dtype=np.uint8))


async def parse(frames, limit):
    async def arriving():
        for frame in frames:
            yield frame.SerializeToString()

    return [chunk async for chunk in from_frames(arriving(), limit)]


@pytest.mark.parametrize(
    ("chunk", "fault"),
    [
        (sealed(kv_format=replace(FORMAT, checkpoint="other")), r"checkpoint differs \(weights and other\)"),
        (sealed(kv_format=replace(FORMAT, kv_dtype="float16")), "kv_dtype differs"),
        (sealed(job=replace(JOB, prompt=[9, *JOB.prompt[1:]])), "another prompt"),
        (sealed(job=replace(JOB, cache_root=b"other")), "another prompt"),
        (sealed(start=0), "those from 4 were due"),
        (sealed(end=6), "those from 4 were due"),
        (sealed(end=12), "those from 4 were due"),
        (KvChunk(sealed().header, sealed().data[:-1]), "31 bytes came instead of 32"),
        (KvChunk(sealed().header, sealed().data[::-1].copy()), "checksum"),
    ],
)
def test_kv_must_prove_what_it_is(chunk, fault):
    seal = ChunkSeal(JOB, FORMAT)
    seal.verify(sealed(), start=4)
    seal.verify(sealed(end=10), start=4)
    with pytest.raises(TransferError, match=fault):
        seal.verify(chunk, start=4)


async def test_a_block_larger_than_a_grpc_message_travels_in_bounded_frames():
    wide = replace(FORMAT, page_bytes=(12 << 20) + 4)
    data = np.random.default_rng(0).integers(256, size=wide.page_bytes, dtype=np.uint8)
    frames = list(map(KvFrame.FromString, to_frames(ChunkSeal(JOB, wide).seal(0, chunk_tokens(wide), data))))

    assert chunk_tokens(wide) == wide.block_size
    assert max(len(frame.data) for frame in frames) == FRAME_BYTES
    (chunk,) = await parse(frames, len(data))
    assert np.array_equal(chunk.data, data)


HEADERS = (st.integers(0, 6) | st.just(2**60)).map(lambda size: KvFrame(header=KvHeader(size_bytes=size)))


@given(st.lists(HEADERS | st.binary(max_size=3).map(lambda data: KvFrame(data=data)), max_size=6))
async def test_any_frames_give_whole_chunks_or_a_transfer_error(frames):
    try:
        chunks = await parse(frames, limit=4)
    except TransferError:
        return
    assert [len(chunk.data) for chunk in chunks] == [f.header.size_bytes for f in frames if f.HasField("header")]
    assert b"".join(chunk.data.tobytes() for chunk in chunks) == b"".join(frame.data for frame in frames)
