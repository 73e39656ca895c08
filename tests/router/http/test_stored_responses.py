"""Responses that the cluster keeps, and conversations that go on from them."""

import json

import openai
import pytest
from redis import Redis

from kvbaton_core.registry.redis import RedisRegistry, key_prefix

SHORT = {"temperature": 0, "max_output_tokens": 4}


def stored_keys(settings):
    """Returns the size of each stored response in Redis."""
    with Redis.from_url(settings.redis_url) as redis:
        return {key: redis.strlen(key) for key in redis.scan_iter(f"{key_prefix(settings.cluster)}responses:*:data:*")}


async def test_a_conversation_goes_on_at_any_router_and_is_stored_once(start_apis, monkeypatch):
    monkeypatch.setattr("router.api.http.responses.store._READ_AT_ONCE", 2)
    apis = await start_apis(stored_responses="1MiB", cluster="stored-chain")
    other = await apis.cluster.add_router()
    clients = [apis.openai.responses, apis.openai.with_options(base_url=f"http://{other.record.http}/v1").responses]
    history, previous = [], None
    for turn in range(6):
        asked = {"role": "user", "content": f"Question {turn}"}
        options = {"instructions": f"Rule {turn}", "metadata": {"turn": str(turn)}} | SHORT
        stream = await clients[turn % 2].create(input=[asked], previous_response_id=previous, stream=True, **options)
        async for event in stream:
            if event.type == "response.incomplete":  # it is stored by the time that the client hears of its end
                answer = event.response
                assert await clients[1 - turn % 2].retrieve(answer.id) == answer
        expected = await clients[0].create(input=[*history, asked], store=False, **options)
        assert (answer.output_text, answer.usage.input_tokens) == (expected.output_text, expected.usage.input_tokens)
        assert (answer.store, expected.store, answer.previous_response_id) == (True, False, previous)
        history, previous = [*history, asked, *answer.output], answer.id
    sizes = stored_keys(apis.cluster.settings).values()
    assert (len(sizes), max(sizes) < 1.2 * min(sizes)) == (6, True)

    items = [item async for item in clients[0].input_items.list(previous, limit=4, order="asc")]
    assert [item.content[0].text for item in items[::2]] == [f"Question {turn}" for turn in range(6)]
    assert items[1::2] == history[1:-1:2]
    assert (await clients[0].input_items.list(previous, limit=1)).data == items[-1:]
    references = [{"type": "item_reference", "id": item.id} for item in items]
    assert (await clients[0].create(input=references, **options)).output_text == answer.output_text
    counted = await clients[0].input_tokens.count(previous_response_id=previous, input="More")
    assert counted == await clients[0].input_tokens.count(input=[*history, {"role": "user", "content": "More"}])

    await clients[1].delete(answer.previous_response_id)
    with pytest.raises(openai.NotFoundError):
        await clients[0].retrieve(answer.previous_response_id)
    with pytest.raises(openai.BadRequestError, match=f"{answer.previous_response_id}.*continues") as refusal:
        await clients[0].create(input="More", previous_response_id=previous)
    assert refusal.value.code == "previous_response_not_found"


async def test_tools_and_instructions_are_stored_once_and_not_read_to_go_on(start_apis, monkeypatch):
    apis = await start_apis(stored_responses="40KiB", cluster="stored-once")
    registry, read = apis.cluster.dispatcher.registry, []
    real_read = registry.responses

    async def watched_read(owner, ids):
        read.extend(found := await real_read(owner, ids))
        return found

    monkeypatch.setattr(registry, "responses", watched_read)
    asked = {"input": "hi", "tools": [{"name": "f", "description": "d" * 10_000}], "tool_choice": "none"} | SHORT
    answers = []
    for turn in range(8):
        asked |= {"instructions": "ab"[turn % 2] * 300, "previous_response_id": answers[-1].id if answers else None}
        answers.append(await apis.openai.responses.create(**asked))
    assert all(answer.store for answer in answers)
    assert max(map(len, read)) < len(asked["tools"][0]["description"])
    assert len(stored_keys(apis.cluster.settings)) == len(answers) + len(["tools", "a", "b"])
    await apis.openai.responses.delete(answers[0].id)
    assert [await apis.openai.responses.retrieve(answer.id) for answer in answers[1:]] == answers[1:]


async def test_every_kind_of_item_means_the_same_once_stored(start_apis, qwen):
    apis = await start_apis(model=qwen, stored_responses="1MiB")
    responses, sky = apis.openai.responses, {"type": "namespace", "name": "sky", "tools": [{"name": "weather"}]}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "patch"}]},
        {"role": "user", "content": "hi", "id": 7},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "sky"}},
        {"type": "tool_search_output", "call_id": "a", "tools": [sky]},
        {"type": "function_call", "call_id": "b", "namespace": "sky", "name": "weather", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "+a"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Rain"}]},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
    ]
    first, more = await responses.create(input=items, **SHORT), {"role": "user", "content": "More"}
    stored = await responses.create(input=[more], previous_response_id=first.id, **SHORT)
    sent = await responses.create(input=[*items, *first.output, more], **SHORT)
    assert (stored.output_text, stored.usage.input_tokens) == (sent.output_text, sent.usage.input_tokens)


async def test_a_tenant_can_neither_read_nor_push_out_another_s_responses(start_apis):
    apis = await start_apis(stored_responses="8KiB", api_key="key-a,key-b", cluster="stored-tenants")
    mine, theirs = (apis.openai.with_options(api_key=key).responses for key in ("key-a", "key-b"))
    secret = await mine.create(input="A secret", **SHORT)
    for attempt in (theirs.retrieve, theirs.delete, theirs.input_items.list):
        with pytest.raises(openai.NotFoundError):
            await attempt(secret.id)
    for fields in ({"input": "hi", "previous_response_id": secret.id}, {"input": [{"id": secret.output[0].id}]}):
        with pytest.raises(openai.BadRequestError, match="not found"):
            await theirs.create(**fields)

    flood = [await theirs.create(input="hi", **SHORT) for _ in range(8)]
    too_large = await theirs.create(input="hi", metadata={"note": "a" * 8192}, **SHORT)
    assert too_large.store is False
    assert (await mine.retrieve(secret.id), await theirs.retrieve(flood[-1].id)) == (secret, flood[-1])
    with pytest.raises(openai.NotFoundError, match="8192 bytes"):
        await theirs.retrieve(flood[0].id)
    assert (
        sum(size for key, size in stored_keys(apis.cluster.settings).items() if secret.id.encode() not in key) <= 8192
    )


async def test_only_requests_that_need_the_store_fail_without_it(start_apis, tmp_path):
    apis = await start_apis(stored_responses="1MiB", cluster="stored-away")
    responses, settings = apis.openai.responses, apis.cluster.settings
    first = await responses.create(input="hi", **SHORT)
    apis.cluster.dispatcher.registry = RedisRegistry(f"unix://{tmp_path}/none", settings.cluster)
    assert (await responses.create(input="hi", **SHORT)).store is False
    events = [event async for event in await responses.create(input="hi", stream=True, **SHORT)]
    assert (events[-1].response.output_text, events[-1].response.store) == (first.output_text, False)
    with pytest.raises(openai.InternalServerError, match="registry"):
        await responses.create(input="More", previous_response_id=first.id)

    apis.cluster.dispatcher.registry = apis.cluster.registry
    assert await responses.retrieve(first.id) == first
    with Redis.from_url(settings.redis_url) as redis:
        (key,) = stored_keys(settings)
        assert 0 < redis.ttl(key) <= settings.stored_response_seconds
        redis.set(key, json.dumps(json.loads(redis.get(key)) | {"version": 3}))
    with pytest.raises(openai.InternalServerError, match="newer"):
        await responses.retrieve(first.id)
