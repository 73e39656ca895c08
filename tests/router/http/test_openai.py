"""The official `openai` package against a split cluster."""

import asyncio

import openai
import pytest

from kvbaton import Client
from tests.support.engines import B, prompt_of
from tests.support.models import BOS, EOS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of /v1/completions

HI = [{"role": "user", "content": "hi"}]
LONG = {"ignore_eos": True}


async def test_one_conversation_gives_the_same_tokens_through_every_api(apis, reference):
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    ids = [BOS, *b"system: Be brief.", EOS, *b"user: hi", EOS, *b"assistant: "]
    expected = (len(ids), [bytes([token]) for token in reference.greedy(ids, 12)])
    options = {"temperature": 0, "num_predict": 12}
    sampling = {"model": "tiny", "temperature": 0, "max_tokens": 12}

    grpc = await apis.grpc.chat(messages, logprobs=0, **sampling).result()
    assert (grpc.usage.prompt_tokens, [entry.chosen.utf8 for entry in grpc.choices[0].logprobs]) == expected
    chat = await apis.openai.chat.completions.create(messages=messages, logprobs=True, **sampling)
    assert (chat.usage.prompt_tokens, [bytes(entry.bytes) for entry in chat.choices[0].logprobs.content]) == expected
    body = {"messages": messages, "options": options, "logprobs": True, "stream": False}
    ollama = (await apis.http.post("/api/chat", json=body)).json()
    assert (ollama["prompt_eval_count"], [bytes(entry["bytes"]) for entry in ollama["logprobs"]]) == expected
    assert grpc.text == chat.choices[0].message.content == ollama["message"]["content"]
    assert {grpc.timings.placement, chat.timings["placement"], ollama["timings"]["placement"]} == {"split"}

    written = "<s>system: Be brief.</s>user: hi</s>assistant: "
    for prompt in (written, written.removeprefix("<s>"), ids):
        completion = await apis.openai.completions.create(prompt=prompt, **sampling)
        assert (completion.usage.prompt_tokens, completion.choices[0].text) == (len(ids), grpc.text)
    for given in ({"prompt": written, "raw": True}, {"prompt": "hi", "system": "Be brief."}):
        generated = await apis.ollama.generate("tiny", options=options, **given)
        assert (generated.prompt_eval_count, generated.response) == (len(ids), grpc.text)
    for given in ({"messages": messages}, {"prompt": written}):
        assert (await apis.http.post("/tokenize", json=given)).json() == {
            "count": len(ids),
            "max_model_len": 2048,
            "tokens": ids,
        }
    assert (await apis.http.post("/detokenize", json={"tokens": ids})).json() == {"prompt": written}
    assert [await apis.grpc.tokenize(given) for given in (messages, written, written[3:])] == [ids] * 3
    assert await apis.grpc.tokenize(written[3:], add_special_tokens=False) == ids[1:]
    assert await apis.grpc.detokenize(ids) == written
    with Client(apis.grpc.address) as blocking:
        assert await asyncio.to_thread(lambda: blocking.detokenize(blocking.tokenize(messages))) == written


async def test_text_parts_nulls_the_developer_role_and_harmless_fields_change_nothing(apis):
    create, sampling = apis.openai.chat.completions.create, {"model": "tiny", "temperature": 0}
    apis.recite("fine")
    plain = await create(messages=[{"role": "system", "content": "a\nb"}, *HI], **sampling)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    nulls = dict.fromkeys(["stop", "seed", "max_tokens", "tools", "tool_choice", "response_format", "audio", "n"])
    dressed = await create(
        messages=[
            {"role": "developer", "content": parts},
            {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        ],
        user="someone",
        metadata={"a": "b"},
        extra_body=nulls | {"top_k": 40.0, "modalities": ["text"]},
        **sampling,
    )
    assert plain.choices[0].message.content == dressed.choices[0].message.content == "fine"
    assert plain.usage.prompt_tokens == dressed.usage.prompt_tokens
    assert dressed.usage.prompt_tokens_details.cached_tokens == (plain.usage.prompt_tokens - 1) // B * B > 0


async def test_a_stream_equals_the_whole_answer_and_ends_with_usage_and_timings(apis):
    request = {"model": "tiny", "messages": HI, "seed": 5, "n": 2, "max_completion_tokens": 9, "extra_body": LONG}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = await apis.openai.chat.completions.create(**request)
    stream = await apis.openai.chat.completions.create(stream=True, stream_options={"include_usage": True}, **request)
    *chunks, last = [chunk async for chunk in stream]

    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * 8
        assert [part.finish_reason for part in parts] == [None] * 8 + ["length"]
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    assert (last.choices, last.usage.completion_tokens, last.timings["predicted_n"]) == ([], 18, 18)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}

    raw = await apis.http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 2, "stream": True})
    *_, final, done, end = raw.text.split("\n\n")
    assert ('"timings"' in final, '"usage"' in final, done, end) == (True, False, "data: [DONE]", "")
    assert raw.headers["content-type"].startswith("text/event-stream")


async def test_cached_tokens_are_zero_and_then_the_real_hit(apis):
    answers = [
        await apis.openai.completions.create(model="tiny", prompt=prompt_of(4 * B, "c"), max_tokens=2) for _ in "12"
    ]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 3 * B]
    assert [(answer.timings["cache_n"], answer.timings["prompt_n"]) for answer in answers] == [(0, 4 * B), (3 * B, B)]
    assert answers[0].timings["transfer_bytes"] > 0


async def test_three_seeded_choices_share_one_prefill_ten_at_once(apis):
    def send(seed):
        prompt = prompt_of(40, seed)
        return apis.openai.completions.create(model="tiny", prompt=prompt, n=3, seed=1, max_tokens=8, extra_body=LONG)

    answers = await asyncio.gather(*map(send, range(10)))
    assert [worker.loop.stats.prompt_tokens_computed for worker in apis.cluster.workers] == [400, 0]
    for answer in answers:
        assert [choice.index for choice in answer.choices] == [0, 1, 2]
        assert (len({choice.text for choice in answer.choices}), answer.usage.completion_tokens) == (3, 24)
    assert (await send(0)).choices == answers[0].choices


async def test_a_list_of_prompts_is_numbered_prompt_by_prompt_and_can_be_echoed(apis):
    request = {"model": "tiny", "seed": 2, "n": 2, "extra_body": LONG}
    alone = [await apis.openai.completions.create(prompt=prompt, **request) for prompt in ("one", "other")]
    expected = [p + choice.text for p, answer in zip(("one", "other"), alone, strict=True) for choice in answer.choices]

    whole = await apis.openai.completions.create(prompt=["one", "other"], echo=True, **request)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4 + 6, 4 * 16)
    prompts = [[BOS, *b"one"], [BOS, *b"other"]]
    stream = await apis.openai.completions.create(prompt=prompts, echo=True, stream=True, **request)
    parts = [chunk.choices[0] async for chunk in stream]
    assert ["".join(p.text for p in parts if p.index == index) for index in range(4)] == [f"<s>{t}" for t in expected]

    with pytest.raises(openai.BadRequestError, match="token id 999"):
        await apis.openai.completions.create(prompt=[[1], [999]], stream=True, max_tokens=2000, **request)


async def test_a_completions_logprobs_name_parts_of_characters_by_their_bytes(apis):
    apis.recite("aéb")
    answer = await apis.openai.completions.create(model="tiny", prompt="x", temperature=0, logprobs=1, max_tokens=4)
    logprobs = answer.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["a", "bytes:\\xc3", "bytes:\\xa9", "b"], [0, 1, 2, 2])
    assert logprobs.top_logprobs == [{token: 0.0} for token in logprobs.tokens]


async def test_refusals_are_the_packages_own_exceptions_and_come_before_the_stream(apis):
    create = apis.openai.chat.completions.create
    with pytest.raises(openai.NotFoundError, match="serves tiny") as refusal:
        await create(model="gpt-9", messages=HI, stream=True)
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="the context holds 2048") as refusal:
        await create(model="tiny", messages=[{"role": "user", "content": "x" * 3000}], stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="web_search_options is not supported") as refusal:
        await create(model="tiny", messages=HI, web_search_options={})
    assert (refusal.value.param, refusal.value.type) == ("web_search_options", "invalid_request_error")

    assert [model.id async for model in apis.openai.models.list()] == ["tiny"]
    assert (await apis.openai.models.retrieve("tiny")).max_model_len == 2048
    with pytest.raises(openai.NotFoundError):
        await apis.openai.models.retrieve("owner/other")
    with pytest.raises(openai.NotFoundError, match="POST /v1/moderations is not supported"):
        await apis.openai.moderations.create(model="tiny", input="x")
    with pytest.raises(openai.BadRequestError, match="tiny gives no embeddings"):
        await apis.openai.embeddings.create(model="tiny", input="x")
