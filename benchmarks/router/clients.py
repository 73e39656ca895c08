"""A streamed chat over HTTP or gRPC, read as cheaply as it can be, since the clients have one core too."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp

from kvbaton_core.rpc.network import open_channel
from kvbaton_core.stubs import inference_pb2 as pb
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub

APIS = ("http", "grpc")
_QUESTION = "Say what happened to the village on the day that the river rose, and why. " * 14

Chat = Callable[[int], AsyncGenerator[int, None]]
"""Takes the answer's length, and yields the number of tokens in each arrival."""


@asynccontextmanager
async def start_api(api: str, ports: tuple[int, int]) -> AsyncIterator[Chat]:
    async with (
        open_channel(f"127.0.0.1:{ports[0]}") as channel,
        aiohttp.ClientSession(f"http://127.0.0.1:{ports[1]}", connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        stub = InferenceStub(channel)

        async def over_grpc(length: int) -> AsyncGenerator[int, None]:
            messages = [pb.Message(role="user", content=_QUESTION)]
            call = stub.Chat(pb.ChatRequest(messages=messages, sampling=pb.Sampling(max_tokens=length)))
            try:
                async for chunk in call:
                    yield len(chunk.token_ids)
            finally:
                call.cancel()

        async def over_http(length: int) -> AsyncGenerator[int, None]:
            body = {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": length, "stream": True}
            async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
                unread = b""
                async for data in response.content.iter_any():
                    events, _, unread = (unread + data).rpartition(b"\n\n")
                    yield events.count(b'"content":')  # each token is a word, and so has an event

        yield over_http if api == "http" else over_grpc
