"""What clients see: refusals, health, reflection, and the two Python clients."""

import asyncio
import json
import math
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
import torch
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvbaton import AsyncClient, Client, KvbatonError
from kvbaton.calls import SamplingArguments, chat_request
from kvbaton_core.jobs import Sampling, Started, Token
from kvbaton_core.rpc.network import listen, open_channel
from kvbaton_core.stubs import inference_pb2 as pb
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub
from router.api.grpc.requests import read_chat
from router.lifecycle.timeline import Timeline
from router.processing.options import SamplingOptions
from router.processing.request import Request
from router.scheduling.interface import Candidate, Placement
from tests.support.engines import GREEDY, B, prompt_of
from tests.support.models import save_tiny_model
from tests.support.waiting import assert_idle, eventually


@pytest.fixture
async def cluster(start_cluster):
    return await start_cluster("prefill", "decode")


BAD_REQUESTS = [
    ("hi", {"temperature": -1}, "temperature should be greater than or equal to 0 (got -1.0)"),
    ("hi", {"temperature": math.nan}, "temperature should be a finite number"),
    ("hi", {"top_p": 1.5}, "top_p should be less than or equal to 1"),
    ("hi", {"max_tokens": 0}, "max_tokens should be greater than or equal to 1 (got 0)"),
    ("hi", {"max_tokens": 2**40}, "max_tokens cannot be sent"),
    ("hi", {"max_tokens": 2046}, "the prompt has 3 tokens and max_tokens is 2046, but the context holds 2048"),
    ("hi", {"max_tokens": 2, "min_tokens": 3}, "min_tokens is 3, but at most 2"),
    ("hi", {"n": 129}, "n should be less than or equal to 128"),
    ("hi", {"logprobs": 21}, "logprobs should be less than or equal to 20"),
    ("hi", {"repetition_penalty": 0}, "repetition_penalty should be greater than or equal to 0.01"),
    ("hi", {"stop": [""]}, "stop.0 should have at least 1 character"),
    ("hi", {"stop": ["x"] * 65}, "at most 64 items"),
    ("hi", {"logit_bias": {258: 1}}, "logit_bias has token id 258, but ids go from 0 to 257"),
    ("hi", {"logit_bias": {1: 101}}, "logit_bias.1 should be less than or equal to 100"),
    ("hi", {"stop_token_ids": [999]}, "stop_token_ids has token id 999"),
    ("hi", {"temprature": 1}, "there is no sampling option temprature; did you mean temperature?"),
    ("", {}, "the prompt is empty"),
    ([], {}, "the prompt is empty"),
    ([1, 258], {}, "the prompt has token id 258"),
    ([-1], {}, "prompt cannot be sent"),
    ([1] * 2048, {}, "the prompt has 2048 tokens, but the context holds 2048, answer included"),
    ("x" * 5_000_000, {}, "the prompt has 5000000 characters"),
]


async def first_error(make_stream):
    with pytest.raises(KvbatonError) as refusal:
        await anext(make_stream())
    return refusal.value


async def test_a_bad_request_is_refused_before_any_chunk_with_its_cause_and_limit(cluster):
    for prompt, sampling, message in BAD_REQUESTS:
        error = await first_error(lambda p=prompt, s=sampling: cluster.client.generate(p, **s))
        assert error.code is StatusCode.INVALID_ARGUMENT
        assert message in error.message
    for messages, message in (
        ([], "from 1 to 10000 messages"),
        ([{"content": "hi"}], "message 0 has no role"),
        ([{"role": "wizard", "content": "hi"}], "no such role"),
        ([{"role": "user", "text": "hi"}], "messages cannot be sent"),
    ):
        assert message in (await first_error(lambda m=messages: cluster.client.chat(m))).message
    assert [worker.loop.stats.steps for worker in cluster.workers] == [0, 0]


async def test_another_model_is_not_found(cluster):
    error = await first_error(lambda: cluster.client.chat("hi", model="gpt-9"))
    assert (error.code, error.message) == (StatusCode.NOT_FOUND, "this cluster serves tiny, not 'gpt-9'")
    assert (await cluster.client.chat("hi", model="tiny", max_tokens=1).result()).usage.completion_tokens == 1


async def test_text_and_ids_together_are_refused(cluster):
    async with open_channel(cluster.client.address) as channel:
        call = InferenceStub(channel).Generate(pb.GenerateRequest(prompt="hi", prompt_token_ids=[1]))
        assert (await call.code(), "not both" in await call.details()) == (StatusCode.INVALID_ARGUMENT, True)


async def test_the_context_is_what_the_kv_cache_holds_and_an_answer_may_fill_it(start_cluster):
    cluster = await start_cluster()
    for role in ("prefill", "decode"):
        await cluster.add_worker(role, page_count=8)
    assert "the context holds 128" in (await first_error(lambda: cluster.client.generate([1] * 8 * B))).message
    answer = await cluster.client.generate([1] * (4 * B), n=2, **GREEDY).result()
    assert [(len(choice.token_ids), choice.finish_reason) for choice in answer.choices] == [(4 * B, "length")] * 2


async def test_unset_sampling_comes_from_the_models_generation_config(start_cluster, reference, tmp_path):
    (save_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    client, prompt = (await start_cluster("decode", model=tmp_path)).client, prompt_of(9, 0)
    default, overridden = [
        (await client.generate(prompt, max_tokens=20, ignore_eos=True, seed=1, top_k=top_k).result()).choices[0]
        for top_k in (None, 0)
    ]
    assert default.token_ids == reference.greedy(prompt, 20) != overridden.token_ids


def test_the_proto_the_router_and_the_clients_know_the_same_sampling_options():
    assert set(pb.Sampling.DESCRIPTOR.fields_by_name) == set(SamplingOptions.model_fields)
    assert set(pb.Sampling.DESCRIPTOR.fields_by_name) == set(SamplingArguments.__annotations__)


async def test_a_choice_says_which_stop_string_ended_it(cluster):
    forced = {"logit_bias": {ord("a"): 100}, "max_tokens": 4}
    stopped = await cluster.client.generate("hi", stop=["b", "aa"], n=2, **forced).result()
    assert [(choice.finish_reason, choice.stop_string) for choice in stopped.choices] == [("stop", "aa")] * 2
    for options in ({"stop": "b"}, {"stop_token_ids": [ord("a")]}):
        assert (await cluster.client.generate("hi", **forced, **options).result()).choices[0].stop_string == ""


async def test_an_answer_joins_the_prompts_log_probabilities_once_for_all_choices(cluster, reference):
    prompt = prompt_of(150, "scored")
    answer = await cluster.client.generate(prompt, max_tokens=2, n=2, prompt_logprobs=1).result()
    expected = torch.tensor(reference.logits(prompt)).log_softmax(-1)[range(149), prompt[1:]].tolist()
    assert [entry.chosen.token_id for entry in answer.prompt_logprobs] == prompt[1:]
    assert [entry.chosen.logprob for entry in answer.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
    assert (await cluster.client.generate(prompt, max_tokens=1).result()).prompt_logprobs == []


async def test_each_call_takes_the_clients_own_id(cluster):
    client, question = cluster.client, {"q": {"type": "noul", "instructions": "Is it?"}}
    assert {chunk.request_id async for chunk in client.chat("hi", max_tokens=3, request_id="a:1")} == {"a:1"}
    assert (await client.decide("hi", question, rotations=2, request_id="d" * 128)).request_id == "d" * 128
    for bad in ("two\nlines", "x" * 129):
        assert "from 1 to 128" in (await first_error(lambda id_=bad: client.generate("hi", request_id=id_))).message
        with pytest.raises(KvbatonError, match="from 1 to 128"):
            await client.decide("hi", question, request_id=bad)


@pytest.mark.parametrize("budget", [None, 0, 7])
async def test_a_thinking_budget_of_zero_differs_from_none(budget):
    raw = await read_chat(chat_request("hi", "", {"thinking_budget": budget}).SerializeToString())
    assert raw.chat.thinking_budget == budget


async def test_timings_add_up(cluster):
    timings = (await cluster.client.generate(prompt_of(100, 0), max_tokens=9, **GREEDY).result()).timings
    assert min(timings.queue_ms, timings.prompt_ms, timings.predicted_ms) > 0
    assert timings.ttft_ms == pytest.approx(timings.queue_ms + timings.prompt_ms)
    assert timings.prompt_per_second == pytest.approx(100_000 / timings.prompt_ms)
    assert timings.predicted_per_second == pytest.approx(8_000 / timings.predicted_ms)
    assert 0 <= timings.transfer_ms < timings.predicted_ms


async def test_past_the_limit_on_open_requests_the_router_refuses(start_cluster):
    cluster = await start_cluster("decode", max_requests=1)
    cluster.workers[0].gate.allow(0)
    async with cluster.client.chat("first"):
        await eventually(lambda: cluster.workers[0].gate.waiting)
        error = await first_error(lambda: cluster.client.chat("second"))
    assert (error.code, error.message) == (
        StatusCode.RESOURCE_EXHAUSTED,
        "the router is at its limit of 1 open requests; try again in 1 s",
    )


async def test_health_is_good_only_while_a_request_would_be_served(start_cluster):
    cluster = await start_cluster()

    def http_status():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(f"http://{cluster.router.record.http}/health").status
        except urllib.error.HTTPError as error:
            return error.code

    async def health_is(http, state):
        async with open_channel(cluster.client.address) as channel:
            request = health_pb2.HealthCheckRequest(service="kvbaton.v1.Inference")
            reply = await health_pb2_grpc.HealthStub(channel).Check(request)
        return (await asyncio.to_thread(http_status), reply.status) == (http, getattr(reply, state))

    assert await health_is(503, "NOT_SERVING")
    assert (await first_error(lambda: cluster.client.chat("hi"))).code is StatusCode.UNAVAILABLE
    worker = await cluster.add_worker("decode")
    await eventually(lambda: health_is(200, "SERVING"))
    await worker.stop()
    await eventually(lambda: health_is(503, "NOT_SERVING"))


async def test_reflection_lists_the_public_services_only(cluster):
    async with open_channel(cluster.client.address) as channel:
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        (reply,) = [r async for r in reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo([request])]
    assert {service.name for service in reply.list_services_response.service} == {
        "kvbaton.v1.Inference",
        "grpc.health.v1.Health",
        "grpc.reflection.v1alpha.ServerReflection",
    }


async def test_the_blocking_client_streams_collects_and_cancels(cluster, reference):
    prompt = prompt_of(30, "blocking")

    def use():
        with Client(cluster.client.address) as client:
            stream = client.generate(prompt, max_tokens=6, **GREEDY)
            first = next(stream)
            assert stream.result().choices[0].token_ids == reference.greedy(prompt, 6)
            assert first.token_ids == reference.greedy(prompt, 1)

            cluster.workers[1].gate.allow(0)
            with client.generate(prompt, **GREEDY) as stream:
                next(stream)
            assert list(stream) == []
            with pytest.raises(KvbatonError, match="cancelled"):
                stream.result()
            assert len(client.status()["workers"]) == 2

    await asyncio.to_thread(use)


@pytest.mark.parametrize("blocking", [True, False])
async def test_breaking_out_of_a_loop_cancels_the_request(cluster, blocking):
    cluster.workers[1].gate.allow(0)
    with Client(cluster.client.address) as client:
        if blocking:
            await asyncio.to_thread(lambda: next(iter(client.chat("hi", **GREEDY))))
        else:
            async for _ in cluster.client.chat("hi", **GREEDY):
                break
        await eventually(lambda: cluster.dispatcher.active_requests == 0)
        cluster.workers[1].gate.allow()
        await assert_idle(cluster.client)


async def test_cancelling_wakes_a_reader_that_is_waiting(cluster):
    cluster.workers[0].gate.allow(0)
    stream = cluster.client.chat("hi")
    reader = asyncio.ensure_future(stream.result())
    await eventually(lambda: cluster.workers[0].gate.waiting)
    stream.cancel()
    with pytest.raises(KvbatonError, match="cancelled"):
        await reader


async def test_a_timed_out_read_and_a_closed_client_are_errors_of_ours(cluster):
    cluster.workers[0].gate.allow(0)
    async with AsyncClient(cluster.client.address) as client:
        stream = client.chat("hi")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.05)
        with pytest.raises(KvbatonError, match="a read was cancelled"):
            await stream.result()
    with Client(cluster.client.address) as blocking:
        pass
    for closed in (client, blocking):
        with pytest.raises(KvbatonError, match="closed"):
            closed.chat("hi")


def test_rates_hold_when_events_reach_the_router_in_a_bunch():
    timeline = Timeline(Request("id", time.monotonic() - 5, [0] * 100, False, Sampling(3), 1, [], b""))
    worker = Candidate("w0", "decode", None, 100, 0, 0)
    timeline.placed(Placement(worker, worker))
    for event in (Started("job", 0, at=70.0), *(Token("job", 0, i, 1, at=72 + i / 4) for i in range(3))):
        timeline.note(event)
    timings = timeline.timings(generated=3)
    assert (timings.prompt_per_second, timings.predicted_per_second) == (50, 4)


async def test_with_no_cluster_the_error_names_the_address():
    with listen("127.0.0.1", 0, "") as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    async with AsyncClient(address) as client:
        error = await first_error(lambda: client.chat("hi"))
    assert (error.code, address in error.message) == (StatusCode.UNAVAILABLE, True)


def test_importing_the_clients_loads_neither_torch_nor_ray():
    code = "import sys, kvbaton, kvbaton.cli; print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
