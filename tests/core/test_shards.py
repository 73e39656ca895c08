"""Shards going from rank to rank, through real endpoints."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
import torch

from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.page_files import BadFileError, DiskError, FileSpan, file_bytes
from kvbaton_core.kv.shards import ShardedMemory, ShardEndpoint
from tests.support.cable import Cable
from tests.support.memories import rank_memory
from tests.support.peering import PEERING
from tests.support.tiers import flip_a_bit
from tests.support.waiting import eventually

FORMAT = KvFormat("weights", "tokenizer", "vllm", "bfloat16", 16, 3 << 20, "layout", ranks=2, whole_pages=True)
SOURCE, TARGET = PageSpan("job", 0, 40, [4, 1, 2]), PageSpan("job", 0, 40, [0, 3, 5])


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def new_worker(stack):
    async def new(seeds, kv_format=FORMAT, lease_seconds=60):
        ranks = [await ShardEndpoint.start(rank_memory(kv_format, 6, seed), PEERING, lease_seconds) for seed in seeds]
        worker = ShardedMemory(kv_format, [rank.address for rank in ranks], PEERING)
        for close in (worker.close, *(rank.stop for rank in ranks)):
            stack.push_async_callback(close)
        worker.ranks, worker.pages = ranks, [rank._memory.pages for rank in ranks]
        return worker

    return new


def test_a_chunk_has_8_mib_for_each_rank():
    llama_70b = replace(FORMAT, page_bytes=16 * 327_680, ranks=4)
    assert (llama_70b.chunk_tokens, llama_70b.shard_chunk_bytes) == (192, 12 * 16 * 327_680 // 4)
    assert llama_70b.chunk_tokens_for(accepts_large=False) == 16


async def test_each_rank_gets_its_own_shard_once(new_worker):
    sender, receiver = await new_worker([0, 1]), await new_worker([2, 3])
    tickets = await sender.read(SOURCE)
    await receiver.write(TARGET, tickets)

    assert sum(map(len, tickets)) < 200
    for ours, theirs in zip(receiver.pages, sender.pages, strict=True):
        assert torch.equal(ours[TARGET.pages], theirs[SOURCE.pages])
    with pytest.raises(TransferError, match="lease has ended"):
        await receiver.write(TARGET, tickets)
    await eventually(lambda: not any(rank._memory.ring.in_use for rank in sender.ranks + receiver.ranks))


async def test_kv_that_every_rank_holds_crosses_the_network_once(new_worker, stack):
    mla = replace(FORMAT, page_bytes=1 << 20, ranks=3, replicated=True)
    sender, receiver = await new_worker([0, 0, 0], mla), await new_worker([1, 2, 3], mla)
    cables = [await stack.enter_async_context(Cable(rank.address)) for rank in sender.ranks]
    for rank, cable in zip(sender.ranks, cables, strict=True):
        rank.address = cable.address
    await receiver.write(TARGET, await sender.read(SOURCE))

    assert all(torch.equal(ours[TARGET.pages], sender.pages[0][SOURCE.pages]) for ours in receiver.pages)
    assert ([cable.connections for cable in cables], receiver.size_bytes(TARGET)) == ([1, 0, 0], 3 << 20)
    assert not any(rank._offers for rank in sender.ranks + receiver.ranks)


async def test_a_damaged_shard_is_a_transfer_error_and_is_not_written(new_worker):
    sender, receiver = await new_worker([0, 1]), await new_worker([2, 3])
    tickets, before = await sender.read(SOURCE), receiver.pages[0].clone()
    (offer,) = sender.ranks[0]._offers.values()
    offer.chunk.buffers[0][50] ^= 1
    with pytest.raises(TransferError, match="checksum"):
        await receiver.write(TARGET, tickets)
    assert torch.equal(receiver.pages[0], before)
    assert torch.equal(receiver.pages[1][TARGET.pages], sender.pages[1][SOURCE.pages])  # no rank is still writing


@pytest.mark.parametrize("replicated", [False, True])
async def test_each_rank_saves_and_restores_its_own_part_of_a_file(new_worker, tmp_path, replicated):
    kv_format, path = replace(FORMAT, page_bytes=1 << 16, replicated=replicated), tmp_path / "pages.kv"
    saver, restorer = await new_worker([0, 0 if replicated else 1], kv_format), await new_worker([2, 3], kv_format)
    file = FileSpan("store", str(path), [b"a", b"b", b"c"], file_pages=3)
    await saver.save(PageSpan("", 0, 48, [4, 1, 2]), file)
    last_two = PageSpan("", 16, 48, [5, 0]), replace(file, keys=[b"b", b"c"], first_page=1)
    await restorer.restore(*last_two)

    assert path.stat().st_size == file_bytes(3, kv_format.page_bytes, kv_format.shards)
    for ours, theirs in zip(restorer.pages, saver.pages, strict=True):
        assert torch.equal(ours[[5, 0]], theirs[[1, 2]])
    with pytest.raises(BadFileError, match="checksum"):
        await restorer.restore(PageSpan("", 0, 16, [5]), replace(file, keys=[b"b"]))
    flip_a_bit(path, share=1)
    with pytest.raises(BadFileError, match="checksum"):
        await restorer.restore(*last_two)
    with pytest.raises(DiskError, match="No such file"):
        await saver.save(PageSpan("", 0, 48, [4, 1, 2]), replace(file, path=str(tmp_path / "gone" / "pages.kv")))


async def test_a_shard_that_nobody_takes_is_dropped(new_worker):
    sender, receiver = await new_worker([0, 1], lease_seconds=0.1), await new_worker([2, 3])
    tickets = await sender.read(SOURCE)
    await asyncio.sleep(0.5)
    with pytest.raises(TransferError, match="lease has ended"):
        await receiver.write(TARGET, tickets)
