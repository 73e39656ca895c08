"""The transports on their own, through real servers. Ray's needs a cluster, and is in tests/live."""

import asyncio
import gc
import subprocess
import sys
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from decode_worker.destination import ReservedPages
from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.kv.buffers import BufferRing
from kvbaton_core.kv.chunk import ChunkHeaders, KvChunk, TransferError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.grpc_transport import GrpcTransport, TransferService
from kvbaton_core.kv.link_meter import LinkMeter
from kvbaton_core.kv.memory import PageTable
from kvbaton_core.kv.nixl_agent import NixlAgent, ucx_environment
from kvbaton_core.kv.nixl_transport import NixlTransport
from kvbaton_core.kv.transport import KvSource
from kvbaton_core.rpc.peers import listen_on
from kvbaton_core.stubs.worker_pb2 import Loan
from tests.support.cable import Cable
from tests.support.memories import builtin_memory
from tests.support.peering import PEERING
from tests.support.programs import need_nixl
from tests.support.waiting import eventually

FORMAT = KvFormat("weights", "tokenizer", "builtin", "float32", block_size=4, page_bytes=1 << 20, layout="layout")
CHUNK = FORMAT.chunk_tokens
TOKENS = 3 * CHUNK + 5
PAGES = TOKENS // FORMAT.block_size + 1
JOB = Job("job", list(range(TOKENS)), Sampling(2))
SOURCE, TARGET = PageTable(JOB.id, range(PAGES), TOKENS), PageTable(JOB.id, range(PAGES)[::-1])


class Sender:
    def __init__(self, transport):
        self.memory = transport.memory
        self.service = TransferService(self.chunk, transport, loan_seconds=60)
        self.requests = []

    async def chunk(self, request):
        self.requests.append(start := request.start + request.skip * CHUNK)
        span = SOURCE.span(start, min(start + CHUNK, TOKENS), FORMAT.block_size)
        chunk = KvChunk(ChunkHeaders(JOB, FORMAT).make(span.start, span.end), await self.memory.read(span))
        await chunk.seal()
        return chunk


@pytest.fixture
async def stack():
    gc.disable()  # a buffer that waited for the collector would keep its slot meanwhile
    async with AsyncExitStack() as stack:
        stack.callback(gc.enable)
        yield stack


@pytest.fixture
def new_transport(stack):
    def new(name, peering=PEERING, seed=1, staged=False, **options):
        if name == "nixl":
            need_nixl()
        memory = builtin_memory(FORMAT, PAGES, seed, staged)
        transport = {"grpc": GrpcTransport, "nixl": NixlTransport}[name](memory, peering, **options)
        stack.push_async_callback(memory.close)
        stack.push_async_callback(transport.close)
        return transport

    return new


@pytest.fixture
def new_sender(stack, new_transport):
    async def new(name, staged=False):
        sender, server = Sender(new_transport(name, seed=0, staged=staged)), PEERING.new_server()
        sender.service.add_to(server)
        sender.source = KvSource("sender", listen_on(server, "127.0.0.1"), JOB.id)
        await server.start()
        stack.push_async_callback(server.stop, None)
        return sender

    return new


def fetch(receiver, source):
    return aclosing(receiver.fetch(source, 0, TOKENS, ReservedPages(JOB, TARGET, receiver.memory)))


async def assert_all_arrives(sender, receiver, source=None):
    """The unused slots of the last page do not travel."""
    ours, theirs = receiver.memory.cache, sender.memory.cache
    unused = ours.keys[0, ..., 1:].clone()
    async with fetch(receiver, source or sender.source) as progress:
        assert [end async for end in progress] == [CHUNK, 2 * CHUNK, 3 * CHUNK, TOKENS]
    assert torch.equal(ours.halves[:, 1:].flip(1), theirs.halves[:, :-1])
    assert torch.equal(ours.keys[0], torch.cat([theirs.keys[-1, ..., :1], unused], dim=-1))
    assert torch.equal(ours.values[0, :, :, 0], theirs.values[-1, :, :, 0])


async def assert_nothing_is_held(sender, receiver):
    await eventually(lambda: (sender.service.open_loans, sender.memory.ring.in_use) == (0, 0))
    await eventually(lambda: receiver.memory.ring.in_use == 0)


@pytest.mark.parametrize("receiving", ["grpc", "nixl"])
@pytest.mark.parametrize("sending", ["grpc", "nixl"])
async def test_any_two_ends_pair_over_the_best_that_both_have(new_sender, new_transport, sending, receiving):
    sender, receiver = await new_sender(sending), new_transport(receiving)
    await assert_all_arrives(sender, receiver)
    assert sorted(sender.requests) == [0, CHUNK, 2 * CHUNK, 3 * CHUNK]
    assert sender.service.chunks_lent == (4 if sending == receiving == "nixl" else 0)
    await assert_nothing_is_held(sender, receiver)


@pytest.mark.parametrize("name", ["grpc", "nixl"])
@pytest.mark.parametrize("staged_end", ["sender", "receiver"])
async def test_pages_that_are_staged_as_on_a_gpu_pair_with_pages_that_are_not(
    new_sender, new_transport, name, staged_end
):
    sender = await new_sender(name, staged=staged_end == "sender")
    await assert_all_arrives(sender, receiver := new_transport(name, staged=staged_end == "receiver"))
    await assert_nothing_is_held(sender, receiver)


@pytest.mark.parametrize(("full_end", "lent"), [("sender", 0), ("receiver", 4)])
async def test_a_full_ring_holds_nothing_up(new_sender, new_transport, full_end, lent):
    sender, receiver = await new_sender("nixl", staged=True), new_transport("nixl", staged=True)
    ring = (sender if full_end == "sender" else receiver).memory.ring
    hogs = [ring.take(1) for _ in range(40)]
    await assert_all_arrives(sender, receiver)
    assert (sender.service.chunks_lent, ring.in_use < len(hogs)) == (lent, True)


@pytest.mark.parametrize("name", ["grpc", "nixl"])
async def test_a_fetch_that_is_given_up_or_refused_holds_nothing(new_sender, new_transport, name):
    sender, receiver = await new_sender(name, staged=True), new_transport(name, staged=True)
    async with fetch(receiver, sender.source) as progress:
        await anext(progress)
    await assert_nothing_is_held(sender, receiver)

    with pytest.raises(TransferError, match="its own cluster only"):
        await assert_all_arrives(sender, new_transport(name, replace(PEERING, token="another cluster's")))


@pytest.mark.parametrize("name", ["grpc", "nixl"])
async def test_pages_that_change_after_they_are_sealed_fail_the_checksum(new_sender, new_transport, name):
    sender = await new_sender(name)

    async def overwritten(request):
        chunk = await sender.chunk(request)
        chunk.buffers[-1][-1] ^= 1
        return chunk

    sender.service._chunks = overwritten
    with pytest.raises(TransferError, match="checksum"):
        await assert_all_arrives(sender, new_transport(name))


async def test_chunks_out_of_order_are_a_transfer_error(new_sender, new_transport):
    sender = await new_sender("grpc")
    sender.service._chunks = lambda request: sender.chunk(type(request)(start=CHUNK * (3 - request.skip)))
    with pytest.raises(TransferError, match="when those from 0 were due"):
        await assert_all_arrives(sender, new_transport("grpc"))


async def test_chunks_that_take_several_connections_come_out_in_order(new_sender, new_transport, stack):
    sender = await new_sender("grpc")
    cable = await stack.enter_async_context(Cable(sender.source.address))
    chunk = sender.chunk

    async def the_first_is_slowest(request):
        await eventually(lambda: request.skip or len(sender.requests) == 3)
        return await chunk(request)

    sender.service._chunks = the_first_is_slowest
    await assert_all_arrives(
        sender, new_transport("grpc", connections=3), replace(sender.source, address=cable.address)
    )
    assert (sender.requests[-1], cable.connections) == (0, 3)


_LENDER = """
import sys, numpy
from kvbaton_core.kv.nixl_agent import NixlAgent
agent = NixlAgent("127.0.0.1", [memory := numpy.full(1 << 20, 7, numpy.uint8)])
print(agent.lend([memory]).SerializeToString().hex(), flush=True)
sys.stdin.read()
"""


async def test_nixl_opens_no_port_on_one_machine_and_a_dead_lender_is_a_transfer_error():
    need_nixl()
    lender = await asyncio.create_subprocess_exec(sys.executable, "-c", _LENDER, stdin=-1, stdout=subprocess.PIPE)
    agent = NixlAgent("127.0.0.1", [memory := np.zeros(1 << 20, np.uint8)])
    try:
        loan = Loan.FromString(bytes.fromhex((await lender.stdout.readline()).decode()))
        await agent.read(loan, [memory])
        assert (set(memory), psutil.Process(lender.pid).net_connections()) == ({7}, [])
    finally:
        lender.kill()
        await lender.wait()
    for _ in range(2):  # over the old connection, then in search of a new one
        with pytest.raises(TransferError, match="NIXL could not read"):
            await agent.read(loan, [memory])
    agent.close()


def test_between_hosts_nixl_keeps_to_the_kv_interface_and_active_rdma_ports(tmp_path, monkeypatch):
    for device, state in (("mlx5_0", "4: ACTIVE\n"), ("mlx5_1", "1: DOWN\n")):
        (tmp_path / device / "ports" / "1").mkdir(parents=True)
        (tmp_path / device / "ports" / "1" / "state").write_text(state)
    (entry, *_) = (entry for entries in psutil.net_if_addrs().values() for entry in entries if "." in entry.address)
    interfaces = {"eth0": [entry._replace(address="192.0.2.1")], "ib0": [entry._replace(address="198.51.100.1")]}
    monkeypatch.setattr("kvbaton_core.rpc.network._RDMA_DEVICES", tmp_path)
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    assert ucx_environment("198.51.100.1") == {"UCX_NET_DEVICES": "mlx5_0:1,ib0"}


def test_a_buffer_is_used_again_only_when_no_part_of_it_is_in_use():
    ring = BufferRing(1 << 20)
    piece = ring.take(1_000_000)[:10]
    address = piece.ctypes.data
    other = ring.take(1_000_000)
    assert (other_address := other.ctypes.data) != address
    del piece, other
    assert (ring.in_use, ring.take(900_000).ctypes.data in (address, other_address)) == (0, True)


def test_the_meter_counts_shared_time_once_and_idle_time_never():
    meter = LinkMeter()
    meter.note(1000, 0, 50)  # too small to tell
    assert meter.bytes_per_second == 0
    for began, ended in ((1, 1.5), (0, 2), (100, 101)):
        meter.note(4_000_000, began, ended)
    assert meter.bytes_per_second == 4_000_000
