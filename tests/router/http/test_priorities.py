"""Each API's way to ask for a priority reaches the workers, within what the tenant is allowed, and is reported back."""

import pytest

from kvbaton import KvbatonError
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.tenants import TenantFile, TenantPolicy

HI = [{"role": "user", "content": "Hi"}]
QUESTION = {"q": {"type": "noul", "instructions": "Is it a greeting?"}}


@pytest.fixture
async def apis(start_apis, qwen, monkeypatch):
    apis, seen, refusal = await start_apis(model=qwen), set(), EngineLoop.refusal

    def note(loop, job, answer_tokens):
        seen.add(job.priority)
        return refusal(loop, job, answer_tokens)

    def ran_at():
        (priority,) = seen
        seen.clear()
        return priority

    monkeypatch.setattr(EngineLoop, "refusal", note)
    apis.ran_at = ran_at
    allow(apis, "high")
    return apis


def allow(apis, priority):
    apis.cluster.dispatcher.tenants.use(TenantFile(default=TenantPolicy(max_priority=priority)))


async def test_openai_and_vllm(apis):
    cases = [
        ({}, "normal", None),
        ({"service_tier": "auto"}, "normal", "default"),
        ({"service_tier": "priority"}, "high", "priority"),
        ({"service_tier": "flex", "priority": 0}, "background", "flex"),
        ({"service_tier": "auto", "priority": -5}, "high", "priority"),
        ({"priority": 1}, "background", "flex"),
        ({"priority": "background"}, "background", "flex"),
        *(({"service_tier": odd, "priority": odd}, "normal", None) for odd in ("on_demand", "", True, [], {"a": 1})),
    ]
    bodies = {
        "chat/completions": {"messages": HI, "max_tokens": 2},
        "completions": {"prompt": "Hi", "max_tokens": 2},
        "responses": {"input": "Hi", "max_output_tokens": 2},
    }
    for route, body in bodies.items():
        for asked, priority, tier in cases:
            answer = (await apis.http.post(f"/v1/{route}", json=body | asked)).json()
            assert (apis.ran_at(), answer["timings"]["priority"], answer.get("service_tier")) == (
                priority,
                priority,
                tier,
            )


async def test_streams_name_the_tier_that_was_used(apis):
    allow(apis, "normal")
    chunks = await apis.openai.chat.completions.create(
        model="tiny", messages=HI, max_tokens=2, stream=True, service_tier="priority"
    )
    assert ({chunk.service_tier async for chunk in chunks}, apis.ran_at()) == ({"default"}, "normal")
    allow(apis, "background")
    events = await apis.openai.responses.create(model="tiny", input="Hi", max_output_tokens=2, stream=True)
    tiers = [event.response.service_tier async for event in events if hasattr(event, "response")]
    assert (tiers, apis.ran_at()) == (["flex"] * 3, "background")


async def test_anthropic(apis):
    for asked, priority, tier in (
        ("auto", "high", "priority"),
        ("standard_only", "normal", "standard"),
        ("batch", "background", "batch"),
    ):
        async with apis.anthropic.messages.stream(model="tiny", messages=HI, max_tokens=2, service_tier=asked) as it:
            assert ((await it.get_final_message()).usage.service_tier, apis.ran_at()) == (tier, priority)


async def test_ollama(apis):
    await apis.ollama.chat("tiny", HI, options={"num_predict": 2, "priority": "background"})
    assert apis.ran_at() == "background"
    await apis.http.post("/api/generate", json={"prompt": "Hi", "options": {"num_predict": 2}, "priority": -1})
    assert apis.ran_at() == "high"


async def test_grpc(apis):
    for priority, placement in (("high", "split"), ("normal", "split"), ("background", "colocated")):
        for call in (apis.grpc.chat, apis.grpc.generate):
            timings = (await call("Hi", max_tokens=2, priority=priority).result()).timings
            assert (apis.ran_at(), timings.priority, timings.placement) == (priority, priority, placement)
    with pytest.raises(KvbatonError, match="priority cannot be sent: it must be high, normal or background"):
        apis.grpc.chat("Hi", priority="urgent")


async def test_a_decision_is_high_unless_it_or_its_tenant_is_background(apis):
    for allowed, asked, priority in (
        ("normal", None, "high"),
        ("normal", "background", "background"),
        ("background", None, "background"),
    ):
        allow(apis, allowed)
        await apis.grpc.decide("Hi", QUESTION, priority=asked)
        assert apis.ran_at() == priority


async def test_only_answers_that_have_targets_count_as_missing_them(apis):
    model = apis.cluster.dispatcher.model
    for ttft, tpot, priority, missed in (
        (1e6, 1e6, "normal", 0),
        (1e-6, 1e6, "normal", 1),
        (1e6, 1e-9, "high", 1),
        (1e-6, 1e6, "background", 0),
    ):
        model.load.ttft, model.load.tpot = ttft, tpot
        body = {"prompt": "Hi", "max_tokens": 8, "ignore_eos": True, "priority": priority}
        assert (await apis.http.post("/v1/completions", json=body)).is_success
        assert model.demand.take_all().missed == missed
