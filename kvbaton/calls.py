"""Python arguments to protobuf requests, and gRPC errors to `KvbatonError`, for both clients."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import grpc

from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.stubs import inference_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"

Conversation = str | Sequence[Mapping[str, str]]
Prompt = str | Sequence[int]


class SamplingArguments(TypedDict, total=False):
    """The fields of `Sampling` in inference.proto. None means unset."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    min_tokens: int | None
    ignore_eos: bool | None
    logprobs: int | None
    n: int | None


def resolve_address(address: str | None) -> str:
    address = address or os.environ.get("KVBATON_ADDRESS") or DEFAULT_ADDRESS
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise invalid(f"the address must be the router's gRPC HOST:PORT, such as {DEFAULT_ADDRESS} (got {address!r})")
    return address


def chat_request(messages: Conversation, model: str, sampling: SamplingArguments) -> pb.ChatRequest:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    with _checking("messages"):
        return pb.ChatRequest(
            messages=[pb.Message(**message) for message in messages], model=model, sampling=_pack(sampling)
        )


def generate_request(prompt: Prompt, model: str, sampling: SamplingArguments) -> pb.GenerateRequest:
    given: dict[str, Any] = {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": prompt}
    with _checking("prompt"):
        return pb.GenerateRequest(**given, model=model, sampling=_pack(sampling))


@contextmanager
def translating_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details() or error.code().name
        if code is grpc.StatusCode.UNAVAILABLE and details.endswith("Connection refused"):
            details = f"nothing listens at {address}; is `kvbaton serve` running?"
        elif code is grpc.StatusCode.UNAVAILABLE:
            details = f"the cluster at {address} is not available: {details}"
        raise KvbatonError(code, details) from None


def _pack(sampling: SamplingArguments) -> pb.Sampling:
    message = pb.Sampling()
    for name, value in sampling.items():
        if name not in SamplingArguments.__annotations__:
            nearest = difflib.get_close_matches(name, SamplingArguments.__annotations__, n=1, cutoff=0)[0]
            raise invalid(f"there is no sampling option {name}; did you mean {nearest}?")
        field: dict[str, Any] = {name: [value] if name == "stop" and isinstance(value, str) else value}
        with _checking(name):
            message.MergeFrom(pb.Sampling(**field))
    return message


@contextmanager
def _checking(argument: str) -> Iterator[None]:
    """Protobuf's own errors do not say which field they are about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise invalid(f"{argument} cannot be sent: {error}") from None
