"""An error says what went wrong in a form that programs can read."""

import asyncio

import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from kvbaton import Client, KvbatonError
from kvbaton_core.rpc.error_details import unpack_error
from kvbaton_core.rpc.network import RETRY_TRAILER, open_channel
from kvbaton_core.stubs.inference_pb2 import GenerateRequest
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub
from router.errors import _REASONS, FieldError
from tests.support.checkout import ROOT
from tests.support.waiting import eventually


async def error_of(call):
    with pytest.raises(KvbatonError) as refusal:
        await call()
    return refusal.value


async def test_both_clients_give_the_reason_and_the_field(start_cluster):
    cluster = await start_cluster("decode", api_key="key")
    with Client(cluster.client.address, api_key="key") as blocking:
        for prompt, options, reason, field in (
            ([1] * 2048, {}, "CONTEXT_LENGTH_EXCEEDED", None),
            ("hi", {"max_tokens": 2046}, "CONTEXT_LENGTH_EXCEEDED", None),
            ("hi", {"temperature": -1}, "INVALID_FIELD", "sampling.temperature"),
            ("hi", {"stop": ["a", ""]}, "INVALID_FIELD", "sampling.stop[1]"),
            ("hi", {"max_tokens": 2**40}, "INVALID_FIELD", "sampling.max_tokens"),  # which the client itself finds
            ("hi", {"model": "other"}, "MODEL_NOT_FOUND", None),
            ("", {}, "INVALID_REQUEST", None),
        ):
            errors = [
                await error_of(lambda p=prompt, o=options: cluster.client.generate(p, **o).result()),
                await error_of(
                    lambda p=prompt, o=options: asyncio.to_thread(lambda: blocking.generate(p, **o).result())
                ),
            ]
            assert [(error.reason, error.field) for error in errors] == [(reason, field)] * 2
    stranger = cluster.client_with("wrong")
    assert {(await error_of(call)).reason for call in (stranger.list_models, stranger.status)} == {"INVALID_API_KEY"}


async def test_an_overload_says_when_to_retry_in_both_ways(start_cluster):
    cluster, retry = await start_cluster("decode", max_requests=1), RetryInfo()
    cluster.workers[0].gate.allow(0)
    async with cluster.client.chat("first"), open_channel(cluster.client.address) as channel:
        await eventually(lambda: cluster.workers[0].gate.waiting)
        error = await error_of(cluster.client.chat("second").result)
        trailers = await InferenceStub(channel).Generate(GenerateRequest(prompt="third")).trailing_metadata()
    assert (error.reason, error.retry_after_seconds, trailers[RETRY_TRAILER]) == ("OVERLOADED", 1, "1000")
    assert any(detail.Unpack(retry) for detail in Status.FromString(trailers["grpc-status-details-bin"]).details)
    assert retry.retry_delay.seconds == 1


async def test_the_longest_error_fits_in_a_clients_trailers(start_cluster, monkeypatch):
    cluster, error = await start_cluster(), FieldError("\U0001f600" * 10_000, "")
    error.message = "\ud83d" + "\U0001f600" * 10_000
    monkeypatch.setattr(cluster.dispatcher, "unavailable_reason", lambda: error)
    async with open_channel(cluster.client.address) as channel:
        call = InferenceStub(channel).Generate(GenerateRequest(prompt="hi"))
        code, message, trailers = await call.code(), await call.details(), await call.trailing_metadata()
    monkeypatch.undo()
    assert (code, unpack_error(code, message, trailers).reason) == (StatusCode.INVALID_ARGUMENT, "INVALID_FIELD")
    assert 3 * len(message.encode()) + 4 / 3 * len(trailers["grpc-status-details-bin"]) < 7000  # as they are encoded


@pytest.mark.parametrize("trailers", [[], [("grpc-status-details-bin", b"\xff")], [(RETRY_TRAILER, "-1")]])
def test_an_error_from_elsewhere_has_no_reason(trailers):
    error = unpack_error(StatusCode.UNAVAILABLE, "down", trailers)
    assert (error.message, error.reason, error.field, error.retry_after_seconds) == ("down", None, None, None)


def test_every_reason_is_in_the_manual():
    manual = (ROOT / "docs" / "grpc.md").read_text()
    assert [reason for reason in _REASONS.values() if f"`{reason}`" not in manual] == []
