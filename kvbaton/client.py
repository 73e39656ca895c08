"""The two clients. They differ only in whether they wait or are awaited."""

import json
from collections.abc import Sequence
from typing import Any, Self, Unpack

import grpc

from kvbaton.calls import (
    ChatArguments,
    Conversation,
    DecisionArguments,
    GenerateArguments,
    Prompt,
    Questions,
    chat_request,
    decide_request,
    detokenize_request,
    generate_request,
    tokenize_request,
)
from kvbaton.connection import Connection, TlsChoice, translating_errors
from kvbaton.streams import AsyncStream, Stream
from kvbaton_core.decisions.answers import Decisions
from kvbaton_core.decisions.messages import unpack_decisions
from kvbaton_core.decisions.question import Content
from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Model, unpack_models
from kvbaton_core.stubs.admin_pb2 import StatusRequest
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub
from kvbaton_core.stubs.inference_pb2 import ListModelsRequest
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub

_STATUS_TIMEOUT_SECONDS = 10.0
_LOOKUP_TIMEOUT_SECONDS = 60.0


class Client:
    """Talks to the router at `address`, else at $KVBATON_ADDRESS, else on this machine. Threads may share one.

    `api_key` defaults to $KVBATON_API_KEY. `tls` is True, or a file of certificates to trust, or else $KVBATON_TLS.
    A `timeout` is in seconds, and covers the whole answer. Every failure is a `KvbatonError`.
    """

    def __init__(self, address: str | None = None, *, api_key: str | None = None, tls: TlsChoice = None) -> None:
        self._connection = Connection.to(address, api_key, tls)
        self.address = self._connection.address
        self._open_channel: grpc.Channel | None = self._connection.open()

    def chat(
        self,
        messages: Conversation,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[ChatArguments],
    ) -> Stream:
        """Answers a list of `{"role": ..., "content": ...}`, or a string as the user's one message."""
        request = chat_request(messages, model, options)
        call = InferenceStub(self._channel).Chat(request, timeout=timeout, metadata=self._connection.metadata)
        return Stream(call, self.address)

    def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **sampling: Unpack[GenerateArguments]
    ) -> Stream:
        """Continues text or token ids, with no chat template."""
        request = generate_request(prompt, model, sampling)
        call = InferenceStub(self._channel).Generate(request, timeout=timeout, metadata=self._connection.metadata)
        return Stream(call, self.address)

    def decide(
        self,
        state: Content,
        questions: Questions,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[DecisionArguments],
    ) -> Decisions:
        """Answers `{id: {"type": ..., "instructions": ..., "criteria": ...}}` with probabilities."""
        request = decide_request(state, questions, model, options)
        with translating_errors(self.address):
            reply = InferenceStub(self._channel).Decide(request, timeout=timeout, metadata=self._connection.metadata)
        return unpack_decisions(reply, questions)

    def tokenize(
        self, prompt: Conversation, *, add_special_tokens: bool | None = None, **options: Unpack[ChatArguments]
    ) -> list[int]:
        """Returns the tokens that `generate` would give the model for a string, or `chat` for a list of messages."""
        request = tokenize_request(prompt, add_special_tokens, options)
        with translating_errors(self.address):
            reply = InferenceStub(self._channel).Tokenize(
                request, timeout=_LOOKUP_TIMEOUT_SECONDS, metadata=self._connection.metadata
            )
        return list(reply.token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        with translating_errors(self.address):
            reply = InferenceStub(self._channel).Detokenize(
                detokenize_request(token_ids), timeout=_LOOKUP_TIMEOUT_SECONDS, metadata=self._connection.metadata
            )
        return str(reply.text)

    def list_models(self) -> list[Model]:
        with translating_errors(self.address):
            reply = InferenceStub(self._channel).ListModels(
                ListModelsRequest(), timeout=_STATUS_TIMEOUT_SECONDS, metadata=self._connection.metadata
            )
        return unpack_models(reply)

    def status(self) -> dict[str, Any]:
        """Returns what `kvbaton status --json` prints."""
        with translating_errors(self.address):
            reply = AdminStub(self._channel).GetStatus(
                StatusRequest(), timeout=_STATUS_TIMEOUT_SECONDS, metadata=self._connection.status_metadata
            )
        return dict(json.loads(reply.json))

    def close(self) -> None:
        channel, self._open_channel = self._open_channel, None
        if channel:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _channel(self) -> grpc.Channel:
        if self._open_channel is None:
            raise _closed()
        return self._open_channel


class AsyncClient:
    """`Client` for asyncio. It belongs to the event loop that first uses it."""

    def __init__(self, address: str | None = None, *, api_key: str | None = None, tls: TlsChoice = None) -> None:
        self._connection = Connection.to(address, api_key, tls)
        self.address = self._connection.address
        self._open_channel: grpc.aio.Channel | None = None
        self._closed = False

    def chat(
        self,
        messages: Conversation,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[ChatArguments],
    ) -> AsyncStream:
        request = chat_request(messages, model, options)
        call = InferenceStub(self._channel).Chat(request, timeout=timeout, metadata=self._connection.metadata)
        return AsyncStream(call, self.address)

    def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **sampling: Unpack[GenerateArguments]
    ) -> AsyncStream:
        request = generate_request(prompt, model, sampling)
        call = InferenceStub(self._channel).Generate(request, timeout=timeout, metadata=self._connection.metadata)
        return AsyncStream(call, self.address)

    async def decide(
        self,
        state: Content,
        questions: Questions,
        *,
        model: str = "",
        timeout: float | None = None,  # noqa: ASYNC109 - the cluster is told of it
        **options: Unpack[DecisionArguments],
    ) -> Decisions:
        request = decide_request(state, questions, model, options)
        with translating_errors(self.address):
            reply = await InferenceStub(self._channel).Decide(
                request, timeout=timeout, metadata=self._connection.metadata
            )
        return unpack_decisions(reply, questions)

    async def tokenize(
        self, prompt: Conversation, *, add_special_tokens: bool | None = None, **options: Unpack[ChatArguments]
    ) -> list[int]:
        request = tokenize_request(prompt, add_special_tokens, options)
        with translating_errors(self.address):
            reply = await InferenceStub(self._channel).Tokenize(
                request, timeout=_LOOKUP_TIMEOUT_SECONDS, metadata=self._connection.metadata
            )
        return list(reply.token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        with translating_errors(self.address):
            reply = await InferenceStub(self._channel).Detokenize(
                detokenize_request(token_ids), timeout=_LOOKUP_TIMEOUT_SECONDS, metadata=self._connection.metadata
            )
        return str(reply.text)

    async def list_models(self) -> list[Model]:
        with translating_errors(self.address):
            reply = await InferenceStub(self._channel).ListModels(
                ListModelsRequest(), timeout=_STATUS_TIMEOUT_SECONDS, metadata=self._connection.metadata
            )
        return unpack_models(reply)

    async def status(self) -> dict[str, Any]:
        with translating_errors(self.address):
            reply = await AdminStub(self._channel).GetStatus(
                StatusRequest(), timeout=_STATUS_TIMEOUT_SECONDS, metadata=self._connection.status_metadata
            )
        return dict(json.loads(reply.json))

    async def close(self) -> None:
        self._closed = True
        if self._open_channel:
            await self._open_channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _channel(self) -> grpc.aio.Channel:
        if self._closed:
            raise _closed()
        # A channel binds to the current event loop, and a client may be made before its loop runs.
        self._open_channel = self._open_channel or self._connection.open_async()
        return self._open_channel


def _closed() -> KvbatonError:
    return KvbatonError(grpc.StatusCode.CANCELLED, "the client is closed")
