from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from decode_worker.destination import ReservedPages
from kvbaton_core.hashing import hash_blocks
from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.kv.buffers import fresh_bytes
from kvbaton_core.kv.chunk import ChunkHeaders, KvChunk, TransferError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.frames import FRAME_BYTES, read_chunk, to_frames
from kvbaton_core.kv.memory import NoMemory, PageTable
from kvbaton_core.stubs.worker_pb2 import KvFrame, KvHeader

FORMAT = KvFormat("weights", "tokenizer", "builtin", "float32", block_size=4, page_bytes=32, layout="layout")
JOB = Job("job", list(range(18)), Sampling(2), b"root")


def header(start=8, end=12, job=JOB, kv_format=FORMAT, size_bytes=None):
    written = ChunkHeaders(job, kv_format).make(start, end)
    written.size_bytes = size_bytes or (end - start) * 8
    return written


async def parse(frames, cut_at=()):
    async def arriving():
        for frame in frames:
            yield frame.SerializeToString()

    return await read_chunk(arriving(), lambda header: np.split(fresh_bytes(header.size_bytes), cut_at))


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (header(kv_format=replace(FORMAT, checkpoint="other")), r"checkpoint differs \(weights and other\)"),
        (header(kv_format=replace(FORMAT, kv_dtype="float16")), "kv_dtype differs"),
        (header(job=replace(JOB, prompt=[9, *JOB.prompt[1:]])), "another prompt"),
        (header(job=replace(JOB, cache_root=b"other")), "another prompt"),
        (header(start=0, end=4), "here already"),
        (header(start=4), "here already"),
        (header(end=18), "here already"),
        (header(start=9), "no chunk of a prompt of 18"),
        (header(end=10), "no chunk of a prompt of 18"),
        (header(end=20), "no chunk of a prompt of 18"),
        (header(size_bytes=31), "31 bytes came instead of 32"),
        (header(size_bytes=2**60), "bytes came instead of 32"),
    ],
)
def test_kv_must_prove_what_it_is_before_it_reaches_a_page(wrong, fault):
    pages = ReservedPages(JOB, PageTable(JOB.id, range(5), tokens=4), NoMemory(FORMAT))
    pages.accept(header(4, 8))
    pages.accept(header(16, 18))
    with pytest.raises(TransferError, match=fault):
        pages.accept(wrong)
    pages.accept(header())


async def test_the_checksum_covers_every_byte_in_order_wherever_they_are_cut():
    data = np.arange(32, dtype=np.uint8)
    await (chunk := KvChunk(header(), np.split(data, [5]))).seal()
    await KvChunk(chunk.header, np.split(data, [1, 20])).verify()
    for wrong in (chunk.buffers[::-1], [data[:-1]]):
        with pytest.raises(TransferError, match="checksum"):
            await KvChunk(chunk.header, wrong).verify()


async def test_a_block_larger_than_a_grpc_message_travels_in_bounded_frames():
    wide = replace(FORMAT, page_bytes=(12 << 20) + 4)
    data = np.random.default_rng(0).integers(256, size=wide.page_bytes, dtype=np.uint8)
    await (chunk := KvChunk(KvHeader(), np.split(data, [7, 5 << 20]))).seal()
    frames = list(map(KvFrame.FromString, to_frames(chunk)))

    assert wide.chunk_tokens == wide.block_size
    assert max(len(frame.data) for frame in frames) == FRAME_BYTES
    assert np.array_equal(np.concatenate((await parse(frames, cut_at=[1000, 3 << 20])).buffers), data)


@given(st.lists(st.integers(0, 20), max_size=4))
def test_a_prompt_hashed_in_any_slices_has_the_hashes_of_the_whole(ends):
    job = replace(JOB)
    for end in ends:
        assert len(job.prompt_hashes(4, end)) >= min(end, 18) // 4
    assert job.prompt_hashes(4) == hash_blocks(b"root", JOB.prompt, 4)
    assert replace(job, prompt=[7] * 4).prompt_hashes(4) == hash_blocks(b"root", [7] * 4, 4)


HEADERS = st.integers(0, 6).map(lambda size: KvHeader(size_bytes=size, checksum=xxh3_64_intdigest(b"a" * size)))
DATA = st.text("aab", max_size=3).map(lambda text: KvFrame(data=text.encode()))


@example([KvFrame(header=KvHeader(size_bytes=2, checksum=xxh3_64_intdigest(b"aa"))), *[KvFrame(data=b"a")] * 2])
@given(st.lists(HEADERS.map(lambda header: KvFrame(header=header)) | DATA, max_size=6))
async def test_any_frames_give_a_whole_chunk_or_a_transfer_error(frames):
    try:
        chunk = await parse(frames)
    except TransferError:
        return
    assert (data := chunk.buffers[0].tobytes()) == b"a" * frames[0].header.size_bytes
    assert data == b"".join(frame.data for frame in frames)
