"""Shards going from rank to rank, through real endpoints."""

import asyncio

import numpy as np
import pytest

from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.kv.shards import ShardedTransport, ShardEndpoint, join_tickets
from kvbaton_core.stubs.worker_pb2 import KvHeader
from tests.support.peering import PEERING


class OneChunk:
    def __init__(self, tickets):
        self._data = join_tickets([ticket.SerializeToString() for ticket in tickets])

    async def fetch(self, source, start, end):
        yield KvChunk(KvHeader(), self._data)

    async def close(self):
        pass


async def pull(tickets, receivers):
    transport = ShardedTransport(OneChunk(tickets), [receiver.address for receiver in receivers], PEERING)
    try:
        return [chunk async for chunk in transport.fetch(None, 0, 1)]
    finally:
        await transport.close()


@pytest.fixture
async def endpoints():
    opened = []

    async def open_endpoints(count, lease_seconds=60):
        opened.extend([await ShardEndpoint.start(PEERING, lease_seconds) for _ in range(count)])
        return opened[-count:]

    yield open_endpoints
    for endpoint in opened:
        await endpoint.stop()


async def test_each_rank_gets_its_own_shard_once(endpoints):
    senders, receivers = await endpoints(2), await endpoints(2)
    shards = [np.random.default_rng(rank).integers(256, size=5 << 20, dtype=np.uint8) for rank in range(2)]
    tickets = [sender.offer(shard) for sender, shard in zip(senders, shards, strict=True)]
    (chunk,) = await pull(tickets, receivers)

    assert chunk.data.nbytes < 200
    assert receivers[0].claim(tickets[1]) is None
    for receiver, ticket, shard in zip(receivers, tickets, shards, strict=True):
        assert np.array_equal(receiver.claim(ticket), shard)
        assert receiver.claim(ticket) is None


async def test_a_damaged_shard_is_a_transfer_error(endpoints):
    sender, receiver = await endpoints(2)
    ticket = sender.offer(shard := np.zeros(100, np.uint8))
    shard[50] = 1
    with pytest.raises(TransferError, match="checksum"):
        await pull([ticket], [receiver])
    assert receiver.claim(ticket) is None


async def test_a_shard_that_nobody_takes_is_dropped(endpoints):
    sender, receiver = await endpoints(2, lease_seconds=0.1)
    ticket = sender.offer(np.zeros(100, np.uint8))
    await asyncio.sleep(0.5)
    with pytest.raises(TransferError, match="lease has ended"):
        await pull([ticket], [receiver])
