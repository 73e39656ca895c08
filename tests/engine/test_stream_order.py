"""The order of `CudaLane`'s copies, on a stand-in device that runs work as late as is allowed.

Each test runs on the real lane, and on a control with one wait removed or added, for which the property must not hold.
"""

import asyncio
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvbaton_core.engine.builtin.kv_cache import KvCache
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.staging import CudaLane, HostLane, StagedMemory, WholePages
from tests.support.late_cuda import LateCuda
from tests.support.waiting import eventually

BLOCK, PAGES, PAGE_BYTES = 16, 8, 4096
SHAPE = SimpleNamespace(layers=2, kv_heads=2, head_dim=8, kv_values_per_token=64)
PASS_PAGE = 7  # in no span


class NoFinalWait(CudaLane):
    def _wait(self):
        pass


class NoWaitForLastChunk(CudaLane):
    """Goes on to the next chunk on a new stream, so nothing orders the two."""

    def _wait(self):
        self._stream = self._cuda.Stream(self._cache.device)


class NoWaitAfterError(CudaLane):
    def copy_in(self, span, host):
        with self._cuda.stream(self._stream):
            self._cache.scatter(span.pages, span.tokens, self._staged[: len(host)].copy_(host, non_blocking=True))
        self._wait()


class WaitsForPass(CudaLane):
    def _wait(self):
        self._stream.wait_stream(self._cuda.default_stream())
        super()._wait()


class NoFirstWait(CudaLane):
    def __init__(self, cache, chunk_bytes, cuda):
        with cuda.stream(cuda.Stream(cache.device)):  # the stream that it waits for is then an empty one
            super().__init__(cache, chunk_bytes, cuda)


class SharedStaging(CudaLane):
    """Uses the other direction's buffer on the device, and does not wait for that direction."""

    def __init__(self, cache, chunk_bytes, cuda):
        super().__init__(cache, chunk_bytes, cuda)
        self._staged = vars(cache).setdefault("shared_staging", self._staged)


class NoSetDevice(CudaLane):
    def __init__(self, cache, chunk_bytes, cuda):
        super().__init__(cache, chunk_bytes, cuda)
        self._cuda = SimpleNamespace(stream=cuda.stream, set_device=lambda device: None)


def with_control(control):
    return pytest.mark.parametrize(("lane", "holds"), [(CudaLane, True), (control, False)], ids=["real", "control"])


class OnDevice:
    """Puts whatever a lane does outside its own stream on the default one, as CUDA would."""

    def __init__(self, lane, cuda):
        self._lane, self._cuda = lane, cuda

    def copy_out(self, span, host):
        with self._cuda.on_default_stream():
            self._lane.copy_out(span, host)

    def copy_in(self, span, host):
        with self._cuda.on_default_stream():
            self._lane.copy_in(span, host)


class Rank:
    """A cache of random bytes on the stand-in device. `bytes` is all of it, shaped [layer, page, byte]."""

    def __init__(self, kind, tokens):
        self.cuda = LateCuda()
        self.tokens = tokens
        self.format = KvFormat("", "", kind, "float32", BLOCK, PAGE_BYTES, "", whole_pages=kind == "vllm")
        if kind == "vllm":
            self.bytes = torch.empty(2, PAGES, PAGE_BYTES // 2, dtype=torch.uint8)
            self.cache = WholePages([self.bytes.transpose(0, 1)])
        else:
            self.cache = KvCache(SHAPE, PAGES, BLOCK, torch.float32, "cpu")
            self.bytes = self.cache.halves
        self.bytes.random_(1, 64, generator=torch.Generator().manual_seed(0))
        self.memories = []

    def open(self, lane, strict=True):
        def new_lane():
            made = lane(self.cache, self.format.shard_chunk_bytes, self.cuda)
            return OnDevice(made, self.cuda) if strict else made

        self.memories.append(memory := StagedMemory(self.format, self.cache, new_lane))
        self.cuda.pin(memory.ring.memory)
        # Fresh memory could hold an earlier test's chunk, which would let a control pass.
        memory.ring.memory.reshape(-1, self.format.shard_chunk_bytes)[:, : PAGES * PAGE_BYTES] = 0
        return memory

    def span(self, *pages):
        return PageSpan("job", 0, self.tokens, pages[: -(-self.tokens // BLOCK)])

    def contents(self, span):
        """Returns what a span's pages hold now, whatever is still queued."""
        data = torch.empty(self.format.size_bytes(span.tokens), dtype=torch.uint8)
        HostLane(self.cache).copy_out(span, data)
        return data.numpy()

    def arriving(self, memory, span):
        """Returns a ring slot filled with bytes that no page has."""
        (buffer,) = memory.buffers_for(span, memory.size_bytes(span))
        buffer[:] = np.random.default_rng(0).integers(64, 128, len(buffer))
        return buffer


@pytest.fixture(
    params=[("vllm", 3 * BLOCK - 5), ("builtin", 3 * BLOCK), ("builtin", 3 * BLOCK - 5), ("builtin", 5)],
    ids=["whole pages", "built-in", "built-in with a partial page", "built-in with only a partial page"],
)
async def rank(request):
    yield (rank := Rank(*request.param))
    for memory in rank.memories:
        await memory.close()


@with_control(NoFinalWait)
async def test_a_read_returns_once_the_bytes_are_in_host_memory(rank, lane, holds):
    memory, span = rank.open(lane), rank.span(5, 0, 3)

    (data,) = await memory.read(span)

    assert np.array_equal(data, rank.contents(span)) == holds
    rank.cuda.synchronize()
    assert np.array_equal(data, rank.contents(span))  # the control is only late


@with_control(NoFinalWait)
async def test_a_pass_launched_after_a_write_sees_its_bytes(rank, lane, holds):
    memory, span = rank.open(lane), rank.span(5, 0, 3)
    sent = rank.arriving(memory, span)
    seen = torch.zeros(len(sent), dtype=torch.uint8)

    await memory.write(span, [sent])
    with rank.cuda.on_default_stream():
        rank.cache.gather(span.pages, span.tokens, seen)
    rank.cuda.default_stream().synchronize()

    assert np.array_equal(seen.numpy(), sent) == holds
    rank.cuda.synchronize()
    assert np.array_equal(rank.contents(span), sent)


@with_control(NoFinalWait)
async def test_a_written_slot_is_not_lent_again_before_its_upload_ends(rank, lane, holds):
    memory, span = rank.open(lane), rank.span(5, 0, 3)
    buffers = [rank.arriving(memory, span)]
    sent, address = buffers[0].copy(), buffers[0].ctypes.data

    await memory.write(span, buffers)
    buffers.clear()
    await eventually(lambda: memory.ring.in_use == 0)
    next_chunk = memory.ring.take(len(sent))
    next_chunk[:] = 0
    rank.cuda.synchronize()

    assert next_chunk.ctypes.data == address
    assert np.array_equal(rank.contents(span), sent) == holds


@with_control(NoFinalWait)
async def test_a_cancelled_read_keeps_its_slot_until_its_download_ends(rank, lane, holds):
    memory, span = rank.open(lane), rank.span(5, 0, 3)
    waiting, released = threading.Event(), threading.Event()
    rank.cuda.before_wait = lambda: (waiting.set(), released.wait(20))

    async def read_and_drop():
        await memory.read(span)

    reading = asyncio.create_task(read_and_drop())
    await eventually(lambda: waiting.is_set() or (reading.done() and memory.ring.in_use == 0))
    reading.cancel()
    with suppress(asyncio.CancelledError):
        await reading
    next_chunk = memory.ring.take(memory.size_bytes(span))
    next_chunk[:] = 0
    rank.cuda.synchronize()
    released.set()

    assert (not next_chunk.any()) == holds
    await eventually(lambda: memory.ring.in_use == 1)


@with_control(SharedStaging)
async def test_a_read_and_a_write_at_once_do_not_mix_their_bytes(rank, lane, holds):
    memory, outgoing, incoming = rank.open(lane), rank.span(5, 0, 3), rank.span(1, 6, 2)
    sent = rank.arriving(memory, incoming)
    rank.cuda.before_wait = threading.Barrier(2, rank.cuda.run_in_turns, timeout=20).wait

    (data,), _ = await asyncio.gather(memory.read(outgoing), memory.write(incoming, [sent]))

    intact = np.array_equal(data, rank.contents(outgoing)) and np.array_equal(sent, rank.contents(incoming))
    assert intact == holds


@with_control(NoWaitForLastChunk)
async def test_chunks_in_flight_together_pass_through_one_staging_buffer_intact(rank, lane, holds):
    memory, spans = rank.open(lane), [rank.span(5, 0, 3), rank.span(1, 6, 2), rank.span(4, 3, 0)]

    chunks = await asyncio.gather(*map(memory.read, spans))
    rank.cuda.run_in_turns()

    intact = [np.array_equal(data, rank.contents(span)) for (data,), span in zip(chunks, spans, strict=True)]
    assert all(intact) == holds


@with_control(WaitsForPass)
@pytest.mark.parametrize("direction", ["read", "write"])
async def test_a_copy_does_not_wait_for_the_pass_in_flight(rank, direction, lane, holds):
    memory, span = rank.open(lane), rank.span(5, 0, 3)
    with rank.cuda.on_default_stream():
        rank.bytes[:, PASS_PAGE].zero_()

    if direction == "read":
        (data,) = await memory.read(span)
    else:
        await memory.write(span, [data := rank.arriving(memory, span)])

    assert np.array_equal(data, rank.contents(span))
    assert bool(rank.bytes[:, PASS_PAGE].all()) == holds


@with_control(NoFirstWait)
@pytest.mark.parametrize("direction", ["read", "write"])
async def test_a_copy_waits_for_the_first_zeroing_of_the_cache(rank, direction, lane, holds):
    with rank.cuda.on_default_stream():
        rank.bytes.zero_()
    memory, span = rank.open(lane), rank.span(5, 0, 3)

    if direction == "read":
        (data,) = await memory.read(span)
    else:
        await memory.write(span, [data := rank.arriving(memory, span)])
    rank.cuda.synchronize()

    assert np.array_equal(data, rank.contents(span)) == holds


@with_control(NoWaitAfterError)
async def test_a_write_that_fails_raises_and_leaves_nothing_queued(rank, lane, holds, monkeypatch):
    memory, span, scatter = rank.open(lane), rank.span(5, 0, 3), rank.cache.scatter

    def scatter_and_fail(*arguments):
        scatter(*arguments)
        raise torch.OutOfMemoryError("no room for the next index")

    monkeypatch.setattr(rank.cache, "scatter", scatter_and_fail)
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        await memory.write(span, [rank.arriving(memory, span)])
    rank.bytes.zero_()  # the pages go to another job
    rank.cuda.synchronize()

    assert (not rank.bytes.any()) == holds


@with_control(NoSetDevice)
async def test_the_copying_threads_use_no_device_but_the_cache_s(rank, lane, holds):
    memory, span = rank.open(lane, strict=False), rank.span(5, 0, 3)

    await memory.write(span, await memory.read(span))

    assert (rank.cuda.devices_used == {rank.cache.device}) == holds
