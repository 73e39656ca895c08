"""The limits of gRPC, HTTP and the system, and the deadlines of every wait on a client."""

import asyncio
import socket
import ssl
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton_core.rpc import network
from kvbaton_core.rpc.network import RETRY_TRAILER, open_channel, split_address
from kvbaton_core.stubs.inference_pb2 import GenerateRequest, Sampling
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub
from kvbaton_core.tasks import within
from kvbaton_core.tenants import TenantFile
from router.api.grpc import inference, interceptor
from router.api.http import connections
from tests.support.waiting import eventually

SHORT = 0.2
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


@pytest.fixture(autouse=True)
def _quick_sweeps(monkeypatch):
    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.05)


@pytest.fixture
async def http():
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        yield client


async def until_closed(address, *parts):
    """Sends the parts one by one, and returns all that the server sends before it closes."""
    reader, writer = await asyncio.open_connection(*split_address(address))
    with closing(writer), suppress(ConnectionError):
        for part in parts:
            writer.write(part)
            await asyncio.sleep(0.05)
        return await within(reader.read(), 10)
    return b""


async def test_every_one_of_a_burst_of_grpc_calls_is_answered_or_told_when_to_retry(start_cluster):
    cluster = await start_cluster("decode", max_requests=8)
    cluster.workers[0].gate.allow(0)
    request = GenerateRequest(prompt="a", sampling=Sampling(max_tokens=1))
    async with open_channel(cluster.client.address) as channel:
        await channel.channel_ready()
        generate = channel.unary_unary("/kvbaton.v1.Inference/Generate", GenerateRequest.SerializeToString)
        calls = [generate(request) for _ in range(2000)]
        await asyncio.sleep(0)
        time.sleep(0.5)  # noqa: ASYNC251 - they pile up in gRPC, as they do while a router is busy
        await eventually(lambda: sum(call.done() for call in calls) == len(calls) - 8, 100)
        cluster.workers[0].gate.allow()
        ends = Counter([((await call.code()).name, RETRY_TRAILER in await call.trailing_metadata()) for call in calls])
    assert ends == {("OK", False): 8, ("RESOURCE_EXHAUSTED", True): 1992}


async def test_large_headers_are_taken_every_time(start_cluster):
    cluster, cookie = await start_cluster("decode"), "a" * 40_000
    async with open_channel(cluster.client.address) as channel:
        await HealthStub(channel).Check(HealthCheckRequest(), metadata=[("cookie", cookie)])
    parts = b"GET /health HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncookie: " + cookie.encode(), b"\r\n\r\n"
    assert (await until_closed(cluster.router.record.http, *parts)).startswith(b"HTTP/1.1 200")


def test_a_server_raises_its_limit_of_open_files():
    program = """
import asyncio, resource
from kvbaton_core.rpc.network import new_server
async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
    new_server()
    print(*resource.getrlimit(resource.RLIMIT_NOFILE))
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1000", "1000"]


async def test_with_few_files_stalled_connections_give_way_and_requests_get_429(start_cluster, http, monkeypatch):
    monkeypatch.setattr(connections, "raise_open_file_limit", lambda: 16)
    cluster = await start_cluster("decode")
    address, open_connections = cluster.router.record.http, cluster.router._http.server_state.connections
    with ExitStack() as stalled:
        for _ in range(30):
            stalled.enter_context(socket.create_connection(split_address(address))).sendall(b"GET /health HT")
        assert (await http.get(f"http://{address}/health/ready")).status_code == 200
        assert len(open_connections) <= 8

    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 1)
    cluster.workers[0].gate.allow(0)
    url, body, held = f"http://{address}/v1/completions", {"prompt": "a", "max_tokens": 1}, []
    while len(held) < 6:
        held.append(asyncio.create_task(http.post(url, json=body)))
        await eventually(lambda: cluster.dispatcher.active_requests == len(held))
    refusal = await http.post(url, json=body)
    assert (refusal.status_code, refusal.headers["retry-after"], "ulimit -n" in refusal.text) == (429, "1", True)
    assert (await http.get(f"http://{address}/health/live")).status_code == 200
    cluster.workers[0].gate.allow()
    assert {reply.status_code for reply in await asyncio.gather(*held)} == {200}


async def test_a_client_that_never_finishes_its_request_is_closed(start_cluster, monkeypatch):
    monkeypatch.setattr(connections, "_HEADER_SECONDS", 0.5)
    monkeypatch.setattr("router.api.http.body.UPLOAD_SECONDS", SHORT)
    monkeypatch.setattr(network, "HANDSHAKE_SECONDS", 1)
    monkeypatch.setattr(interceptor, "IDLE_SECONDS", 1)
    monkeypatch.setattr(interceptor, "UPLOAD_SECONDS", SHORT)
    cluster = await start_cluster("decode")
    record, whole = cluster.router.record, b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"
    with_body = b"POST %s HTTP/1.1\r\nhost: a\r\ncontent-length: 99\r\n\r\n"
    silent, begun, second, body, unwanted_body, *_ = await asyncio.gather(
        until_closed(record.http),
        until_closed(record.http, b"GET /health HTTP/1.1\r\n", b"a", b"b"),
        until_closed(record.http, whole, b"GET /hea"),
        until_closed(record.http, with_body % b"/tokenize" + b"{", *[b""] * 8, b" "),
        until_closed(record.http, with_body % b"/nowhere", b"a", b"b"),
        until_closed(record.grpc),
        until_closed(record.grpc, HTTP2_PREFACE[:10]),
        until_closed(cluster.workers[0].record.address),
    )
    assert (silent, begun[:12], body[:12], unwanted_body[:12]) == (b"", *[b"HTTP/1.1 408"] * 2, b"HTTP/1.1 404")
    assert (second[:12], b"HTTP/1.1 408" in second) == (b"HTTP/1.1 200", True)
    async with open_channel(record.grpc) as channel:
        for method in ("kvbaton.v1.Inference/Generate", "kvbaton.v1.Admin/GetStatus", "grpc.health.v1.Health/Check"):
            call = channel.stream_stream(f"/{method}")()
            assert (await call.code(), "did not arrive" in await call.details()) == (
                grpc.StatusCode.DEADLINE_EXCEEDED,
                True,
            )
        await within(channel.wait_for_state_change(grpc.ChannelConnectivity.READY), 10)


async def test_a_router_drains_while_a_refused_connection_is_still_closing(start_cluster):
    router = await (await start_cluster()).add_router()
    with socket.create_connection(split_address(router.record.http)):
        (connection,) = await eventually(lambda: router._http.server_state.connections)
        connection.send_400_response("")
        connection.shutdown()  # as a drain does to each
    await router.drain()
    assert router._serving_http.exception() is None


async def test_a_tls_handshake_has_a_deadline(monkeypatch):
    monkeypatch.setattr(connections, "HANDSHAKE_SECONDS", SHORT)
    listener = network.listen("127.0.0.1", 0, "")
    acceptor = connections.Acceptor(listener, lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), set())
    acceptor.start(asyncio.Protocol)
    assert await until_closed(network.join_address(*listener.getsockname()), b"\x16\x03") == b""
    acceptor.stop_accepting()
    await acceptor.stop()


async def test_a_client_that_never_reads_loses_its_place(start_cluster, monkeypatch):
    for module in (connections, inference):
        monkeypatch.setattr(module, "READER_SECONDS", SHORT)
    cluster = await start_cluster("decode")
    cluster.dispatcher.tenants.use(TenantFile(default={"concurrent_requests": 2}))
    limiter, server = cluster.dispatcher.limiter, cluster.router._http
    server._acceptor._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = b'{"prompt": "a", "max_tokens": 200, "ignore_eos": true, "logprobs": 20, "stream": true, "n": 2}'
    request = GenerateRequest(prompt="a", sampling=Sampling(max_tokens=200, ignore_eos=True, logprobs=20))
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with grpc.aio.insecure_channel(cluster.client.address, [*network.CHANNEL_OPTIONS, *small_window]) as channel:
        cluster.workers[0].gate.allow(0)
        with socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            deaf.connect(split_address(cluster.router.record.http))
            deaf.sendall(
                b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
            )
            unread = InferenceStub(channel).Generate(request)
            await eventually(lambda: len(cluster.workers[0].loop._listeners) == 2)
            cluster.workers[0].gate.allow()
            await eventually(lambda: not server.server_state.connections)
            await eventually(lambda: not limiter._tenants[""].open_requests)
        with pytest.raises(grpc.RpcError, match="reads too slowly"):
            [chunk async for chunk in unread]


async def test_busy_is_ready_and_draining_is_not(start_cluster, http):
    cluster = await start_cluster(max_requests=1, api_key=["key"])

    async def probes():
        paths = [f"http://{cluster.router.record.http}/health{end}" for end in ("/live", "/ready", "")]
        async with open_channel(cluster.client.address) as channel:
            checks = [await HealthStub(channel).Check(HealthCheckRequest(service=name)) for name in ("liveness", "")]
        over_grpc = [check.status == HealthCheckResponse.SERVING for check in checks]
        return [(await http.get(path)).status_code for path in paths] + over_grpc

    assert await probes() == [200, 503, 503, True, False]
    worker = await cluster.add_worker("decode")
    worker.gate.allow(0)
    async with cluster.client.generate("a", max_tokens=1):
        await eventually(lambda: worker.gate.waiting)
        assert await probes() == [200, 200, 503, True, True]
        assert (await cluster.client.status())["serving"]
    await eventually(lambda: not cluster.dispatcher.active_requests)
    other = await cluster.add_router()
    await other.drain()
    assert other.dispatcher.unready_reason().message == "the router is draining"
    cluster.dispatcher.draining = True
    assert await probes() == [200, 503, 200, True, False]
