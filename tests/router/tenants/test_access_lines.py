"""One line for each request and each refusal, with no text and no key."""

import asyncio
import json

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton import KvbatonError
from kvbaton_core.rpc.network import MAX_MESSAGE_BYTES, open_channel
from tests.router.tenants.conftest import CALLS, QUESTIONS
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


def picked(lines, *names):
    return [tuple(line.get(name) for name in names) for line in lines]


async def test_each_answer_has_a_line_with_its_id_and_figures(site, access_lines):
    replies = [await site.post(path) for path in CALLS]
    answer = await site.generate(7, request_id="job-7").result()
    decisions = await site.clients[0].decide("private words", QUESTIONS)
    lines = await access_lines(len(CALLS) + 2)
    apis = ["openai", "openai", "anthropic", "responses", "ollama", "decisions", "grpc", "grpc"]
    priorities = [*["normal"] * 5, "high", "normal", "high"]
    assert picked(lines, "api", "status", "outcome", "tenant", "priority") == [
        (api, 200, "ok", "sales", priority) for api, priority in zip(apis, priorities, strict=True)
    ]
    assert [line["route"] for line in lines[:-1]] == [
        *(f"POST {path}" for path in CALLS),
        "/kvbaton.v1.Inference/Generate",
    ]
    ids = [*(reply.headers["x-request-id"] for reply in replies), "job-7", decisions.request_id]
    assert [line["id"] for line in lines] == ids
    batch = replies[1].json()["usage"]
    assert picked([lines[1], *lines[-2:]], "prompt_tokens", "output_tokens") == [
        (batch["prompt_tokens"], batch["completion_tokens"]),
        (7, answer.usage.completion_tokens),
        (decisions.usage.prompt_tokens, 0),
    ]
    assert all(0 <= line["queue_ms"] <= line["ttft_ms"] <= line["total_ms"] for line in lines)
    assert ("private" in json.dumps(lines), "-key" in json.dumps(lines)) == (False, False)


async def test_each_http_refusal_has_a_line_that_its_client_cannot_write(site, access_lines):
    site.limit(requests_per_minute=1)
    await site.post(CHAT)
    await site.post(CHAT)
    await site.post(CHAT, key="wrong-key")
    await site.post(CHAT, key="own-key", **{"private\nfield": 1})
    await site.post("/v1/responses", key="own-key", previous_response_id="private")
    key = {"x-api-key": "own-key", "x-request-id": 'private" status=200'}
    await site.http.get(site.url("/own-key/private%0Astatus=200?key=own-key"), headers=key)
    await site.http.get(site.url("/v1/models/private"), headers=key)
    await site.http.request("PRIVATE", site.url(CHAT), headers=key)
    await site.http.get(site.url("/metrics"))
    reader, writer = await asyncio.open_connection(*site.routers[0].record.http.split(":"))
    writer.write(b"private words\r\n\r\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 400")
    writer.close()
    _, *lines = await access_lines(10)
    assert picked(lines, "status", "reason", "route") == [
        (429, "RATE_LIMITED", f"POST {CHAT}"),
        (401, "INVALID_API_KEY", f"POST {CHAT}"),
        (400, "INVALID_FIELD", f"POST {CHAT}"),
        (400, "BAD_REQUEST", "POST /v1/responses"),
        (404, "NOT_FOUND", "GET unknown"),
        (404, "MODEL_NOT_FOUND", "GET /v1/models/{name:path}"),
        (405, "METHOD_NOT_ALLOWED", f"OTHER {CHAT}"),
        (401, "INVALID_API_KEY", "GET /metrics"),
        (400, "BAD_REQUEST", "unknown"),
    ]
    assert {line["outcome"] for line in lines} == {"refused"}
    assert [line.get("tenant", "none")[:5].rstrip("0123456789abcdef") for line in lines[:3]] == ["sales", "non", "key:"]
    assert ("private" in json.dumps(lines).lower(), "-key" in json.dumps(lines)) == (False, False)


async def test_each_grpc_refusal_has_a_line_and_probes_have_none(site, access_lines):
    async with open_channel(site.routers[0].record.grpc) as channel:
        await HealthStub(channel).Check(HealthCheckRequest())
        for path in ("/health", "/health/live", "/health/ready", "/metrics", "/ui/live"):
            assert (await site.http.get(site.url(path), headers={"x-api-key": "own-key"})).status_code == 200
        await site.clients[0].status()
        for client in (site.cluster.client_with("wrong"), site.clients[0]):
            with pytest.raises(KvbatonError):
                await client.generate("a", request_id="private\nline").result()
        too_large = bytes(MAX_MESSAGE_BYTES + 1)
        for method, request in [("Private/Words", b""), ("Admin/Scale", b""), ("Inference/Tokenize", too_large)]:
            with pytest.raises(grpc.RpcError):
                await channel.unary_unary(f"/kvbaton.v1.{method}")(request)
    lines = await access_lines(5)
    assert picked(lines, "grpc_status", "status", "reason") == [
        ("UNAUTHENTICATED", 401, "INVALID_API_KEY"),
        ("INVALID_ARGUMENT", 400, "INVALID_FIELD"),
        ("UNIMPLEMENTED", 501, "UNIMPLEMENTED"),
        ("UNAUTHENTICATED", 401, "INVALID_API_KEY"),
        ("RESOURCE_EXHAUSTED", 429, "LIMIT_EXCEEDED"),
    ]
    assert "private" not in json.dumps(lines).lower()


async def test_a_request_that_is_left_or_fails_midway_says_so_with_its_tokens(start_site, access_lines):
    site = await start_site(request_timeout_seconds=1.5)
    site.gate.allow(3)
    async with site.generate(max_tokens=50) as stream:
        chunks = aiter(stream)
        for _ in range(3):
            await anext(chunks)
    assert picked(await access_lines(1), "outcome", "status", "output_tokens") == [("cancelled", 499, 3)]
    waiting = asyncio.create_task(site.post(CHAT))
    await site.has_open(1)
    waiting.cancel()
    assert picked(await access_lines(1), "outcome", "status", "output_tokens") == [("cancelled", 499, 0)]
    await eventually(lambda: not site.cluster.workers[0].loop._listeners or site.gate.waiting)
    site.gate.allow(3)
    assert "request_timeout_seconds" in (await site.post(CHAT, stream=True, max_tokens=50, ignore_eos=True)).text
    assert picked(await access_lines(1), "outcome", "status", "reason") == [("failed", 200, "REQUEST_TIMEOUT")]
