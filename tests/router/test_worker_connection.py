"""A router closes its channel to a worker that has left. No call on it may end as if its caller had been cancelled."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
from grpc.aio import AioRpcError

from kvbaton_core.errors import KvbatonError
from kvbaton_core.stubs.embedding_pb2 import EncodeJob
from kvbaton_core.stubs.worker_pb2 import ImagePrompt
from router.scheduling.retries import WorkerLostError
from router.workers.connection import WorkerConnection
from tests.support.engines import new_job
from tests.support.peering import PEERING

CALLS = {
    "prefill": (lambda connection: anext(connection.prefill(new_job([1], max_tokens=1))), WorkerLostError),
    "expand": (lambda connection: connection.expand(ImagePrompt()), AioRpcError),
    "encode": (lambda connection: connection.encode(EncodeJob()), AioRpcError),
    "counters": (lambda connection: connection.counters(), type(None)),
    "clear_tier": (lambda connection: connection.clear_tier("store", None, ""), KvbatonError),
    "steps_pinned": (lambda connection: connection.steps_pinned(1, 1).__aenter__(), WorkerLostError),
}


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_fails_like_one_to_a_dead_worker_when_its_channel_closes_and_after(name):
    call, outcome = CALLS[name]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        record = SimpleNamespace(id="w0", address=f"127.0.0.1:{silent.getsockname()[1]}")
        connection = WorkerConnection(record, PEERING)
        connection.connected = True
        running, under_way = asyncio.create_task(connection.run()), asyncio.ensure_future(call(connection))
        await asyncio.sleep(0.05)
        running.cancel()
        await asyncio.wait([running])
        results = await asyncio.gather(under_way, call(connection), return_exceptions=True)

    assert [type(result) for result in results] == [outcome, outcome]
