"""The two clients. They differ only in whether they wait or are awaited."""

import json
from collections.abc import Sequence
from typing import Any, Self, Unpack

from kvbaton.calls import (
    ChatArguments,
    Conversation,
    DecisionArguments,
    EmbedArguments,
    EmbedInputs,
    GenerateArguments,
    Prompt,
    Questions,
    chat_request,
    decide_request,
    detokenize_request,
    embed_request,
    generate_request,
    tokenize_request,
)
from kvbaton.connection import Addresses, Connection, TlsChoice
from kvbaton.failover import RESUME_SECONDS, ResumingCall, Routers
from kvbaton.streams import AsyncStream, Stream
from kvbaton_core.decisions.answers import Decisions
from kvbaton_core.decisions.messages import unpack_decisions
from kvbaton_core.decisions.question import Content
from kvbaton_core.embeddings.results import Embeddings, unpack_embeddings
from kvbaton_core.results import Model, unpack_models
from kvbaton_core.stubs.admin_pb2 import StatusRequest
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub
from kvbaton_core.stubs.inference_pb2 import ListModelsRequest
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub

_STATUS_TIMEOUT_SECONDS = 10.0
_LOOKUP_TIMEOUT_SECONDS = 60.0


class Client:
    """Talks to the router at `address`, else at $KVBATON_ADDRESS, else on this machine. Threads may share one.

    Given several addresses, it uses one until that fails. An answer whose router is lost is resumed, on any of them,
    for up to `resume_seconds` after each break.

    `api_key` defaults to $KVBATON_API_KEY. `tls` is True, or a file of certificates to trust, or else $KVBATON_TLS.
    A `timeout` is in seconds, and covers the whole answer. Every failure is a `KvbatonError`.
    """

    def __init__(
        self,
        address: Addresses = None,
        *,
        api_key: str | None = None,
        tls: TlsChoice = None,
        resume_seconds: float = RESUME_SECONDS,
    ) -> None:
        connection = Connection.to(address, api_key, tls)
        self.address = connection.address
        self._routers = Routers(connection, connection.open, resume_seconds)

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
        return Stream(ResumingCall(self._routers, request, timeout))

    def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **sampling: Unpack[GenerateArguments]
    ) -> Stream:
        """Continues text or token ids, with no chat template."""
        request = generate_request(prompt, model, sampling)
        return Stream(ResumingCall(self._routers, request, timeout))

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
        reply = self._routers.ask(InferenceStub, "Decide", request, timeout)
        return unpack_decisions(reply, questions)

    def embed(
        self, inputs: EmbedInputs, *, model: str = "", timeout: float | None = None, **options: Unpack[EmbedArguments]
    ) -> Embeddings:
        """Returns a vector for each text or list of token ids. A string is one text."""
        return unpack_embeddings(
            self._routers.ask(InferenceStub, "Embed", embed_request(inputs, model, options), timeout)
        )

    def tokenize(
        self,
        prompt: Conversation,
        *,
        model: str = "",
        add_special_tokens: bool | None = None,
        **options: Unpack[ChatArguments],
    ) -> list[int]:
        """Returns the tokens that `generate` would give the model for a string, or `chat` for a list of messages."""
        request = tokenize_request(prompt, model, add_special_tokens, options)
        reply = self._routers.ask(InferenceStub, "Tokenize", request, _LOOKUP_TIMEOUT_SECONDS)
        return list(reply.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        request = detokenize_request(token_ids, model)
        reply = self._routers.ask(InferenceStub, "Detokenize", request, _LOOKUP_TIMEOUT_SECONDS)
        return str(reply.text)

    def list_models(self) -> list[Model]:
        reply = self._routers.ask(InferenceStub, "ListModels", ListModelsRequest(), _STATUS_TIMEOUT_SECONDS)
        return unpack_models(reply)

    def status(self, model: str = "") -> dict[str, Any]:
        """Returns what `kvbaton status --json` prints, for this model or else the default one."""
        request = StatusRequest(model=model)
        reply = self._routers.ask(AdminStub, "GetStatus", request, _STATUS_TIMEOUT_SECONDS, as_operator=True)
        return dict(json.loads(reply.json))

    def close(self) -> None:
        for channel in self._routers.close():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. It belongs to the event loop that first uses it."""

    def __init__(
        self,
        address: Addresses = None,
        *,
        api_key: str | None = None,
        tls: TlsChoice = None,
        resume_seconds: float = RESUME_SECONDS,
    ) -> None:
        connection = Connection.to(address, api_key, tls)
        self.address = connection.address
        self._routers = Routers(connection, connection.open_async, resume_seconds)

    def chat(
        self,
        messages: Conversation,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[ChatArguments],
    ) -> AsyncStream:
        request = chat_request(messages, model, options)
        return AsyncStream(ResumingCall(self._routers, request, timeout))

    def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **sampling: Unpack[GenerateArguments]
    ) -> AsyncStream:
        request = generate_request(prompt, model, sampling)
        return AsyncStream(ResumingCall(self._routers, request, timeout))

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
        reply = await self._routers.ask_async(InferenceStub, "Decide", request, timeout)
        return unpack_decisions(reply, questions)

    async def embed(
        self,
        inputs: EmbedInputs,
        *,
        model: str = "",
        timeout: float | None = None,  # noqa: ASYNC109 - the cluster is told of it
        **options: Unpack[EmbedArguments],
    ) -> Embeddings:
        request = embed_request(inputs, model, options)
        return unpack_embeddings(await self._routers.ask_async(InferenceStub, "Embed", request, timeout))

    async def tokenize(
        self,
        prompt: Conversation,
        *,
        model: str = "",
        add_special_tokens: bool | None = None,
        **options: Unpack[ChatArguments],
    ) -> list[int]:
        request = tokenize_request(prompt, model, add_special_tokens, options)
        reply = await self._routers.ask_async(InferenceStub, "Tokenize", request, _LOOKUP_TIMEOUT_SECONDS)
        return list(reply.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        request = detokenize_request(token_ids, model)
        reply = await self._routers.ask_async(InferenceStub, "Detokenize", request, _LOOKUP_TIMEOUT_SECONDS)
        return str(reply.text)

    async def list_models(self) -> list[Model]:
        reply = await self._routers.ask_async(InferenceStub, "ListModels", ListModelsRequest(), _STATUS_TIMEOUT_SECONDS)
        return unpack_models(reply)

    async def status(self, model: str = "") -> dict[str, Any]:
        reply = await self._routers.ask_async(
            AdminStub, "GetStatus", StatusRequest(model=model), _STATUS_TIMEOUT_SECONDS, as_operator=True
        )
        return dict(json.loads(reply.json))

    async def close(self) -> None:
        for channel in self._routers.close():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
