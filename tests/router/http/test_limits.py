"""What one request can cost a router, and what the others notice of it."""

import asyncio
import threading

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton import KvbatonError
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.rpc.network import open_channel
from kvbaton_core.stubs import inference_pb2 as pb
from router.api.grpc import requests as grpc_requests
from router.errors import ContextError
from router.processing import offload
from router.processing.tokenizer import PromptTokenizer
from tests.router.http.test_refusals import CHAT, HI, refusal, send_head
from tests.support.waiting import eventually

MIB = 1 << 20


async def test_grpc_names_the_same_limits(apis):
    tools = [{"name": f"f{number}"} for number in range(513)]
    deep = '{"a": ' * 101 + "1" + "}" * 101
    for options, cause in (
        ({"messages": HI * 10_001}, "from 1 to 10000 messages"),
        ({"tools": tools}, "limit of 512"),
        ({"tools": [tool | {"parameters": " " * 4096} for tool in tools[:512]]}, "the limit is 1048576"),
        ({"json_schema": {"description": "x" * MIB}}, "the limit is 1048576"),
        ({"json_schema": deep}, "limit of 100 levels"),
        ({"chat_template_kwargs": deep}, "limit of 100 levels"),
        ({"stop": "x" * 1025}, "at most 1024 characters"),
        ({"stop_token_ids": [1] * 1_000_001}, "limit of 1000000 values"),
        ({"messages": "x" * 16 * MIB}, "larger than max"),
    ):
        with pytest.raises(KvbatonError, match=cause):
            await apis.grpc.chat(**{"messages": HI} | options).result()

    async with open_channel(apis.grpc.address) as channel:
        for data, cause in ((b"\n\0" * 300_000, "limit of 250000 fields"), (b"\xff", "not a valid kvbaton.v1.Chat")):
            with pytest.raises(grpc.aio.AioRpcError, match=cause) as error:
                await channel.unary_stream("/kvbaton.v1.Inference/Chat")(data).read()
            assert error.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert [worker.loop.stats.steps for worker in apis.cluster.workers] == [0, 0]


@given(st.lists(st.integers(0, 5), max_size=5), st.binary(max_size=12))
def test_fields_are_counted_at_every_depth_and_any_bytes_parse_or_are_refused(call_counts, noise):
    messages = [pb.Message(content="\n\0" * 9, tool_calls=[{"index": -1}] * count) for count in call_counts]
    request = pb.ChatRequest(messages=messages, sampling={"top_p": 0.5, "stop_token_ids": range(300)})
    data, fields = request.SerializeToString(), 3 + sum(2 + 2 * count for count in call_counts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grpc_requests, "MAX_FIELDS", fields)
        assert grpc_requests.parse_message(data, pb.ChatRequest) == request
        try:
            assert grpc_requests.parse_message(data + noise, pb.ChatRequest) == request.FromString(data + noise)
        except KvbatonError as error:
            assert noise and error.code is grpc.StatusCode.INVALID_ARGUMENT
        patch.setattr(grpc_requests, "MAX_FIELDS", fields - 1)
        with pytest.raises(KvbatonError, match="more than the limit"):
            grpc_requests.parse_message(data, pb.ChatRequest)


def test_a_prompt_far_past_the_context_is_never_tokenized_whole(tiny_model, monkeypatch):
    tokenizer, sizes = PromptTokenizer(Checkpoint.open(tiny_model)), []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda text, **kind: sizes.append(len(text)) or encode(text, **kind))
    with pytest.raises(ContextError, match="far more than the context of 65536 tokens"):
        tokenizer.encode_text("a" * MIB, context_len=1 << 16)
    assert (max(sizes), sum(sizes)) == (1 << 15, 5 << 15)


async def test_small_requests_pass_long_prompts_that_take_their_time(apis, monkeypatch):
    template, released, stuck = apis.cluster.dispatcher.model.validator.tokenizer.template, threading.Event(), []
    render = template.render

    def render_slowly(chat):
        if chat.messages[0].content != "hi":
            stuck.append(chat)
            released.wait(60)
        return render(chat)

    monkeypatch.setattr(template, "render", render_slowly)
    prompts = ["x" * 2 * MIB] + ["x" * 100_000] * 40  # more than any pool has threads
    long = asyncio.gather(*(apis.grpc.chat(prompt).result() for prompt in prompts), return_exceptions=True)
    try:
        await eventually(lambda: len(stuck) >= 2)
        await apis.grpc.chat(HI, max_tokens=2, timeout=20).result()
        assert (await apis.http.post(CHAT, json={"messages": HI, "max_tokens": 2})).status_code == 200
        assert not long.done()
    finally:
        released.set()
    assert all("characters, and the limit is" in error.message for error in await long)


async def test_large_requests_share_a_backlog_that_small_ones_ignore(apis, monkeypatch):
    monkeypatch.setattr(offload, "_BACKLOG_BYTES", 3 * MIB)
    large = {"messages": HI, "max_tokens": 1, "user": "x" * 2 * MIB}
    _, writer = await send_head(apis, CHAT, 3 * MIB)
    writer.write(b" " * 2 * MIB)
    await eventually(lambda: offload.Intake._backlog_bytes == 2 * MIB)

    status, message = refusal(await apis.http.post(CHAT, json=large))
    assert (status, "limit of 3 MiB of large requests" in message) == (429, True)
    with pytest.raises(KvbatonError, match="limit of 3 MiB of large requests"):
        await apis.grpc.chat("x" * 2 * MIB).result()
    assert (await apis.http.post(CHAT, json=large | {"user": "x"})).status_code == 200

    writer.close()
    await eventually(lambda: offload.Intake._backlog_bytes == 0)
    assert (await apis.http.post(CHAT, json=large)).status_code == 200
