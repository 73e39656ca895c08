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

from kvbaton_core.kv.buffers import BufferPool
from kvbaton_core.kv.chunk import KvChunk, TransferError, chunk_tokens
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.grpc_transport import GrpcTransport, TransferService
from kvbaton_core.kv.meter import LinkMeter
from kvbaton_core.kv.nixl_agent import NixlAgent, ucx_environment
from kvbaton_core.kv.nixl_transport import NixlTransport
from kvbaton_core.kv.transport import KvSource
from kvbaton_core.peers import listen_on
from kvbaton_core.stubs.worker_pb2 import KvHeader, Loan
from tests.support.cable import Cable
from tests.support.peering import PEERING
from tests.support.programs import need_nixl
from tests.support.waiting import eventually

FORMAT = KvFormat("weights", "tokenizer", "builtin", "float32", block_size=4, page_bytes=1 << 20, layout="layout")
CHUNK = chunk_tokens(FORMAT)
TOKENS = 3 * CHUNK + 1
KV = np.random.default_rng(0).integers(256, size=FORMAT.size_bytes(TOKENS), dtype=np.uint8)


class Sender:
    def __init__(self, transport):
        self.transport = transport
        self.service = TransferService(self.chunk, transport, loan_seconds=60)
        self.requests = []
        self.allocate = transport.buffers.take

    async def chunk(self, request):
        self.requests.append(start := request.start + request.skip * CHUNK)
        end = min(start + CHUNK, TOKENS)
        data = self.allocate(FORMAT.size_bytes(end - start))
        data[:] = KV[FORMAT.size_bytes(start) : FORMAT.size_bytes(end)]
        return KvChunk(KvHeader(start=start, end=end, size_bytes=data.nbytes), data)


@pytest.fixture
async def stack():
    gc.disable()  # a buffer that waited for the collector would make its pool grow meanwhile
    async with AsyncExitStack() as stack:
        stack.callback(gc.enable)
        yield stack


@pytest.fixture
def new_transport(stack):
    def new(name, peering=PEERING, **options):
        if name == "nixl":
            need_nixl()
        transport = {"grpc": GrpcTransport, "nixl": NixlTransport}[name](FORMAT, peering, **options)
        stack.push_async_callback(transport.close)
        return transport

    return new


@pytest.fixture
def new_sender(stack, new_transport):
    async def new(name):
        sender, server = Sender(new_transport(name)), PEERING.new_server()
        sender.service.add_to(server)
        sender.source = KvSource("sender", listen_on(server, "127.0.0.1"), "job")
        await server.start()
        stack.push_async_callback(server.stop, None)
        return sender

    return new


async def fetch_all(transport, source):
    return np.concatenate([chunk.data.copy() async for chunk in transport.fetch(source, 0, TOKENS)])


async def assert_nothing_is_held(sender, receiver):
    await eventually(lambda: (sender.service.open_loans, sender.transport.buffers.in_use) == (0, 0))
    await eventually(lambda: receiver.buffers.in_use == 0)


@pytest.mark.parametrize("receiving", ["grpc", "nixl"])
@pytest.mark.parametrize("sending", ["grpc", "nixl"])
async def test_any_two_ends_pair_over_the_best_that_both_have(new_sender, new_transport, sending, receiving):
    sender, receiver = await new_sender(sending), new_transport(receiving)
    assert np.array_equal(await fetch_all(receiver, sender.source), KV)
    assert sorted(sender.requests) == [0, CHUNK, 2 * CHUNK, 3 * CHUNK]
    assert sender.service.chunks_lent == (4 if sending == receiving == "nixl" else 0)
    await assert_nothing_is_held(sender, receiver)


@pytest.mark.parametrize("name", ["grpc", "nixl"])
async def test_a_fetch_that_is_given_up_or_refused_holds_nothing(new_sender, new_transport, name):
    sender, receiver = await new_sender(name), new_transport(name)
    async with aclosing(receiver.fetch(sender.source, 0, TOKENS)) as chunks:
        await anext(chunks)
    await assert_nothing_is_held(sender, receiver)

    sender.allocate = lambda size: np.empty(size, np.uint8)  # as vLLM does, with memory of its own
    assert np.array_equal(await fetch_all(receiver, sender.source), KV)
    await assert_nothing_is_held(sender, receiver)

    with pytest.raises(TransferError, match="its own cluster only"):
        await fetch_all(new_transport(name, replace(PEERING, token="another cluster's")), sender.source)


async def test_chunks_that_take_several_connections_come_out_in_order(new_sender, new_transport, stack):
    sender = await new_sender("grpc")
    cable = await stack.enter_async_context(Cable(sender.source.address))
    last_is_asked_for, chunk = asyncio.Event(), sender.chunk

    async def the_first_is_slowest(request):
        if request.skip == 3:
            last_is_asked_for.set()
        await last_is_asked_for.wait()
        await asyncio.sleep(0.05 * (request.skip == 0))
        return await chunk(request)

    sender.service._chunks = the_first_is_slowest
    received = await fetch_all(new_transport("grpc", connections=3), replace(sender.source, address=cable.address))
    assert (np.array_equal(received, KV), sender.requests[-1], cable.connections) == (True, 0, 3)


_LENDER = """
import sys, numpy
from kvbaton_core.kv.nixl_agent import NixlAgent
agent, memory = NixlAgent("127.0.0.1"), numpy.full(1 << 20, 7, numpy.uint8)
print(agent.register(memory).SerializeToString().hex(), flush=True)
sys.stdin.read()
"""


async def test_nixl_opens_no_port_on_one_machine_and_a_dead_lender_is_a_transfer_error():
    need_nixl()
    lender = await asyncio.create_subprocess_exec(sys.executable, "-c", _LENDER, stdin=-1, stdout=subprocess.PIPE)
    agent, memory = NixlAgent("127.0.0.1"), np.zeros(1 << 20, np.uint8)
    try:
        agent.register(memory)
        loan = Loan.FromString(bytes.fromhex((await lender.stdout.readline()).decode()))
        await agent.read(loan, memory)
        assert (set(memory), psutil.Process(lender.pid).net_connections()) == ({7}, [])
    finally:
        lender.kill()
        await lender.wait()
    for _ in range(2):  # over the old connection, then in search of a new one
        with pytest.raises(TransferError, match="NIXL could not read"):
            await agent.read(loan, memory)
    agent.close()


def test_between_hosts_nixl_keeps_to_the_kv_interface_and_active_rdma_ports(tmp_path, monkeypatch):
    for device, state in (("mlx5_0", "4: ACTIVE\n"), ("mlx5_1", "1: DOWN\n")):
        (tmp_path / device / "ports" / "1").mkdir(parents=True)
        (tmp_path / device / "ports" / "1" / "state").write_text(state)
    (entry, *_) = (entry for entries in psutil.net_if_addrs().values() for entry in entries if "." in entry.address)
    interfaces = {"eth0": [entry._replace(address="192.0.2.1")], "ib0": [entry._replace(address="198.51.100.1")]}
    monkeypatch.setattr("kvbaton_core.network._RDMA_DEVICES", tmp_path)
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    assert ucx_environment("198.51.100.1") == {"UCX_NET_DEVICES": "mlx5_0:1,ib0"}


def test_a_buffer_is_used_again_only_when_no_part_of_it_is_in_use():
    pool = BufferPool(keep_bytes=1 << 20)
    piece = pool.take(1_000_000)[:10]
    address = piece.ctypes.data
    other = pool.take(1_000_000)
    assert other.ctypes.data != address
    del piece, other
    assert (pool.in_use, pool.idle_bytes, pool.take(900_000).ctypes.data) == (0, 1 << 20, address)


def test_the_meter_counts_shared_time_once_and_idle_time_never():
    meter = LinkMeter()
    meter.note(1000, 0, 50)  # too small to tell
    assert meter.bytes_per_second == 0
    for began, ended in ((1, 1.5), (0, 2), (100, 101)):
        meter.note(4_000_000, began, ended)
    assert meter.bytes_per_second == 4_000_000
