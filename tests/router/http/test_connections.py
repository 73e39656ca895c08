"""What surrounds a request: browsers, keys and the socket."""

import asyncio
import socket

import openai
import pytest

from kvbaton import AsyncClient, KvbatonError
from kvbaton_core.tasks import within

CHAT = "/v1/chat/completions"
ORIGINS = ["http://localhost:3000", "app://obsidian.md", "https://example.org", "http://localhost.example.org", "null"]


async def allowed_origins(apis):
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-sdk"}
    replies = [await apis.http.options(CHAT, headers=preflight | {"origin": origin}) for origin in ORIGINS]
    return [reply.headers.get("access-control-allow-origin") for reply in replies]


async def test_with_no_key_only_local_pages_and_apps_may_call(apis):
    assert await allowed_origins(apis) == [*ORIGINS[:2], None, None, None]


async def test_with_a_key_any_page_may_call_and_every_route_needs_the_key(start_apis):
    apis = await start_apis(api_key=["right"])
    assert await allowed_origins(apis) == ORIGINS
    for path in (CHAT, "/api/chat", "/tokenize"):
        reply = await apis.http.post(path, json={}, headers={"origin": ORIGINS[2]})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (401, ORIGINS[2])
    with pytest.raises(openai.AuthenticationError):
        await apis.openai.models.list()
    assert (await apis.openai.with_options(api_key="right").models.list()).data[0].id == "tiny"

    async with AsyncClient(apis.grpc.address, api_key="wrong") as stranger:
        for call in (stranger.tokenize("a"), stranger.detokenize([1]), stranger.chat("a").result()):
            with pytest.raises(KvbatonError, match="the API key is wrong"):
                await call


async def test_a_token_is_sent_without_waiting_for_the_last_ones_ack(apis):
    await apis.http.get("/health")
    (connection,) = apis.cluster.router._http.server_state.connections
    assert connection.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_headers_that_never_end_are_refused(apis):
    reader, writer = await asyncio.open_connection(apis.http.base_url.host, apis.http.base_url.port)
    writer.write(b"GET /health HTTP/1.1\r\nx-long: " + b"a" * 20_000)
    assert (await within(reader.readline(), 20)).startswith(b"HTTP/1.1 400")
    writer.close()
