"""What surrounds a request: browsers, keys and the socket."""

import asyncio
import re
import socket

import openai
import pytest

from kvbaton import AsyncClient, KvbatonError
from kvbaton_core.tasks import within
from router.api.http import reply as reply_module
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
ASK = {"model": "tiny", "messages": HI, "max_tokens": 9}
ORIGINS = ["http://localhost:3000", "app://obsidian.md", "https://example.org", "http://localhost.example.org", "null"]


async def allowed_origins(apis, method="POST"):
    preflight = {"access-control-request-method": method, "access-control-request-headers": "authorization, x-sdk"}
    replies = [await apis.http.options(CHAT, headers=preflight | {"origin": origin}) for origin in ORIGINS]
    return [reply.headers["access-control-allow-origin"] if reply.is_success else None for reply in replies]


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


async def test_the_origins_that_are_set_are_the_only_ones(start_apis):
    apis = await start_apis(cors_origins=["https://Example.org/"], api_key=["right"])
    assert await allowed_origins(apis, "DELETE") == [None, None, ORIGINS[2], None, None]
    assert await allowed_origins(await start_apis(cors_origins="*")) == ["*"] * len(ORIGINS)


async def test_the_key_may_come_in_either_header(start_apis):
    apis = await start_apis(api_key=["right"])
    for bearer, api_key, status in [("", "right", 200), ("wrong", "right", 200), ("right", "no", 200), ("", "no", 401)]:
        headers = {"x-api-key": api_key} | ({"authorization": f"Bearer {bearer}"} if bearer else {})
        for path in ("/v1/models", "/api/tags"):
            assert (await apis.http.get(path, headers=headers)).status_code == status


async def test_a_request_keeps_its_clients_id_if_that_is_usable(apis):
    batch = {"prompt": ["a", "b"], "max_tokens": 2}
    for path, body in [(CHAT, ASK), (CHAT, ASK | {"stream": True}), ("/v1/messages", ASK), ("/v1/completions", batch)]:
        reply = await apis.http.post(path, json=body, headers={"x-request-id": "job-7"})
        assert reply.headers["x-request-id"] == "job-7"
        assert ("-job-7" in reply.text) == (path != "/v1/messages")  # agents merge messages that share an id
        for unusable in (b"a, b", b"x" * 129, b"\xff"):
            reply = await apis.http.post(path, json=body, headers={"x-request-id": unusable})
            assert reply.status_code == 200
            assert reply.headers["x-request-id"] in reply.text
    for path in ("/health", "/v1/models", "/api/tags", "/unknown"):
        assert (await apis.http.get(path, headers={"x-request-id": "job-9"})).headers["x-request-id"] == "job-9"
    refused = await apis.http.post(CHAT, json={}, headers={"x-request-id": "job-8"})
    assert (refused.status_code, refused.headers["x-request-id"]) == (400, "job-8")


async def test_a_stream_that_waits_is_kept_alive_before_and_after_its_first_token(apis, monkeypatch):
    monkeypatch.setattr(reply_module, "KEEP_ALIVE_SECONDS", 0.02)
    fillers = {CHAT: b": keep-alive\n\n", "/v1/messages": b'data: {"type":"ping"}\n\n', "/api/chat": b" "}
    for path, filler in fillers.items():
        apis.recite("abc")
        for worker in apis.cluster.workers:
            worker.gate.allow(0)
        body = {"messages": HI} if path == "/api/chat" else ASK | {"stream": True}
        async with apis.http.stream("POST", path, json=body) as reply:
            assert (reply.status_code, len(reply.headers["x-request-id"])) == (200, 24)
            parts, received = reply.aiter_bytes(), b""
            for worker, has_token in zip(apis.cluster.workers, (False, True), strict=True):
                while not (received.endswith(filler) and (b'"a"' in received) == has_token):
                    received += await anext(parts)
                worker.gate.allow()
            assert b'"c"' in b"".join([part async for part in parts])


async def test_the_official_clients_read_past_keep_alives_to_an_answer_or_an_error(start_apis, monkeypatch):
    monkeypatch.setattr(reply_module, "KEEP_ALIVE_SECONDS", 0.02)

    async def through_openai(apis):
        stream = await apis.openai.chat.completions.create(**ASK, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    async def through_responses(apis):
        async with apis.openai.responses.stream(model="tiny", input="hi") as stream:
            return (await stream.get_final_response()).output_text

    async def through_anthropic(apis):
        async with apis.anthropic.messages.stream(**ASK) as stream:
            return await stream.get_final_text()

    async def through_ollama(apis):
        return "".join([part.message.content async for part in await apis.ollama.chat("tiny", HI, stream=True)])

    async def read_all(apis):
        apis.recite("abc")
        apis.cluster.workers[0].gate.allow(0)
        readers = (through_openai, through_responses, through_anthropic, through_ollama)
        return await asyncio.gather(*(read(apis) for read in readers), return_exceptions=True)

    apis = await start_apis()
    reading = asyncio.create_task(read_all(apis))
    await eventually(lambda: apis.cluster.dispatcher.active_requests == 4)
    await asyncio.sleep(0.1)
    apis.cluster.workers[0].gate.allow()
    assert await reading == ["abc"] * 4
    for error in await read_all(await start_apis(request_timeout_seconds=0.3)):
        assert "request_timeout_seconds" in str(error)
        assert getattr(error, "status_code", None) != 504


async def test_a_stream_that_is_refused_after_it_started_says_why_and_when_to_retry(start_apis, monkeypatch):
    monkeypatch.setattr(reply_module, "KEEP_ALIVE_SECONDS", 0.02)
    apis = await start_apis(max_queue_seconds=0.5)
    apis.cluster.workers[0].gate.allow(0)
    prompts = ({"prompt": str(number) * 300, "max_tokens": 1} for number in range(4))
    held = [asyncio.create_task(apis.http.post("/v1/completions", json=body)) for body in prompts]
    await eventually(lambda: apis.cluster.dispatcher.active_requests == 4)
    await asyncio.sleep(0.1)
    for path, body, kind in [
        (CHAT, ASK, "rate_limit_exceeded"),
        ("/v1/responses", {"input": "hi"}, "rate_limit_exceeded"),
        ("/v1/messages", ASK, "overloaded_error"),
        ("/api/chat", {"messages": HI}, "error"),
    ]:
        reply = await apis.http.post(path, json=body | {"stream": True})
        assert (reply.status_code, f'"{kind}"' in reply.text) == (200, True)
        assert re.search(r'"overloaded: .*try again in (\d+) s".*"retry_after_seconds":\1\b', reply.text)
    apis.cluster.workers[0].gate.allow()
    await asyncio.gather(*held)


async def test_a_full_context_is_named_in_the_words_that_clients_look_for(apis):
    for size in (3000, 40_000):  # too many tokens, and too many characters to tokenize
        messages = [{"role": "user", "content": "a" * size}]
        for path, body in [
            (CHAT, {"messages": messages}),
            ("/v1/completions", {"prompt": "a", "max_tokens": size}),
            ("/v1/responses", {"input": messages}),
            ("/api/chat", {"messages": messages}),
        ]:
            reply = await apis.http.post(path, json=body)
            assert (reply.status_code, "This model's maximum context length is" in reply.text) == (400, True)


async def test_a_token_is_sent_without_waiting_for_the_last_ones_ack(apis):
    await apis.http.get("/health")
    (connection,) = apis.cluster.router._http.server_state.connections
    assert connection.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_headers_that_never_end_are_refused(apis):
    reader, writer = await asyncio.open_connection(apis.http.base_url.host, apis.http.base_url.port)
    writer.write(b"GET /health HTTP/1.1\r\nx-long: " + b"a" * 70_000)
    assert (await within(reader.readline(), 20)).startswith(b"HTTP/1.1 400")
    writer.close()
