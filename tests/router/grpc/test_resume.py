"""An answer that is resumed on another router, after any chunk, is the answer that was not."""

import asyncio
from dataclasses import replace
from datetime import datetime

import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from kvbaton.calls import chat_request, generate_request
from kvbaton_core.results import join_choices, unpack_chunk
from router.lifecycle import resume
from router.processing.output import OutputProcessor
from tests.support import chat_models
from tests.support.engines import GREEDY, prompt_of
from tests.support.request_kinds import KINDS
from tests.support.resuming import after, chunks_from

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Å"}}\n</tool_call>'


def told(messages):
    """Returns all that a client learns from an answer, but its timings and what the server draws at random."""
    chunks = [unpack_chunk(message) for message in messages]
    choices = [
        replace(
            choice,
            tool_calls=[replace(call, id=bool(call.id)) for call in choice.tool_calls],
            logprobs=[(entry.chosen.token_id, len(entry.top)) for entry in choice.logprobs],
        )
        for choice in join_choices(chunks)
    ]
    scored = [entry.chosen.token_id for chunk in chunks for entry in chunk.prompt_logprobs]
    return choices, scored, {chunk.request_id for chunk in chunks}, [chunk.usage for chunk in chunks if chunk.usage]


async def check_resumes(cluster, other, request, stride=1):
    """Breaks the answer after its first few chunks, its last few, and at each stride. Returns its choices."""
    whole = await chunks_from(cluster.router, request)
    for count in range(1, len(whole)):
        if count <= 3 or count >= len(whole) - 2 or not count % stride:
            rest = await chunks_from(other, after(whole[:count], request))
            assert told(whole[:count] + rest) == told(whole), f"after {count} chunks"
            assert rest[-1].timings.resumed_n == sum(len(chunk.token_ids) for chunk in whole[:count])
    return told(whole)[0]


async def refusal(router, request, key=None):
    with pytest.raises(KvbatonError) as failure:
        await chunks_from(router, request, key)
    return failure.value


async def test_every_kind_of_sampling_is_resumed(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    other = await cluster.add_router()
    for options in KINDS.values():
        await check_resumes(cluster, other, chat_request("Name a river.", "", options), stride=17)

    own_seed = {"max_tokens": 6, "n": 3, "logprobs": 2, "ignore_eos": True, "request_id": "mine"}
    await check_resumes(cluster, other, generate_request("A river", "", own_seed))
    scored = {"max_tokens": 2, "prompt_logprobs": 20}
    await check_resumes(cluster, other, generate_request(prompt_of(60, "scored"), "", scored))
    uneven = {"max_tokens": 12, "n": 4, "seed": 1, "stop_token_ids": range(64)}
    choices = await check_resumes(cluster, other, generate_request("A river", "", uneven))
    assert len({len(choice.token_ids) for choice in choices}) > 1


async def test_an_answer_is_resumed_again_and_again(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    routers = cluster.router, await cluster.add_router()
    request = chat_request("Name a river.", "", KINDS["penalties"] | {"n": 2, "max_tokens": 12})
    chunks = []
    while not (chunks and chunks[-1].HasField("usage")):
        chunks += await chunks_from(routers[len(chunks) % 2], after(chunks, request), most=1)
    assert told(chunks)[0] == told(await chunks_from(cluster.router, request))[0]
    assert (chunks[-1].usage.completion_tokens, chunks[-1].usage.cached_tokens) == (24, 0)
    assert "the answer is complete" in (await refusal(cluster.router, after(chunks, request))).message


async def test_what_the_router_held_back_or_wrote_itself_is_resumed(start_cluster, tmp_path):
    cluster = await start_cluster("decode", model=chat_models.save_chat_model(tmp_path, chat_models.QWEN))
    other, tokenizer = await cluster.add_router(), cluster.dispatcher.model.validator.tokenizer

    async def recited(text, stride=1, **options):
        tokens = tokenizer.backend.encode(text, add_special_tokens=False).ids
        cluster.workers[0].gate.model = chat_models.Reciter(tokens, chat_models.PADDED_VOCAB_SIZE)
        (choice,) = await check_resumes(cluster, other, chat_request("hi", "", options), stride)
        return choice

    choice = await recited("川 ST🌊 STOP no", stop="STOP")
    assert (choice.text, choice.stop_string) == ("川 ST🌊 ", "STOP")
    choice = await recited(f"<think>Hm </think>So{CALL}{CALL}", 7, tools=[{"name": "weather", "parameters": CITY}])
    assert (choice.reasoning, [call.arguments for call in choice.tool_calls]) == ("Hm", ['{"city": "Å"}'] * 2)
    choice = await recited("<think>abc?Yes", thinking_budget=4)  # the router writes </think> in the place of ?
    assert (choice.reasoning, choice.text) == ("abc", "Yes")


async def test_a_template_keeps_its_date_and_a_changed_model_is_refused(start_cluster, tmp_path, monkeypatch):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%d %b %Y') }}{% for each in messages %} {{ each.content }}{% endfor %}")
    cluster = await start_cluster("decode", chat_template=str(template))
    request = chat_request("hi", "", GREEDY | {"max_tokens": 6})

    class LastYear(datetime):
        @classmethod
        def now(cls):
            return datetime(2001, 12, 31, 23, 59, 59)

    with monkeypatch.context() as patched:
        patched.setattr(resume, "datetime", LastYear)
        whole = await chunks_from(cluster.router, request)
    plain = await cluster.client.generate(list(b"31 Dec 2001 hi"), max_tokens=6, **GREEDY).result()
    assert told(whole)[0][0].token_ids == plain.choices[0].token_ids
    resumed = after(whole[:2], request)
    assert told(whole[:2] + await chunks_from(cluster.router, resumed)) == told(whole)

    model = cluster.dispatcher.model
    template.write_text(f"Today: {template.read_text()}")
    errors = [await refusal(await cluster.add_router(), resumed)]
    for name in ("weights_hash", "tokenizer_hash"):
        with monkeypatch.context() as patched:
            patched.setattr(model, "checkpoint", replace(model.checkpoint, **{name: "0" * 64}))
            errors.append(await refusal(cluster.router, resumed))
    monkeypatch.setattr(OutputProcessor, "_text", lambda *_: "as another release reads it")
    errors.append(await refusal(cluster.router, resumed))
    assert {(error.code, error.reason) for error in errors} == {(StatusCode.FAILED_PRECONDITION, "MODEL_CHANGED")}


async def test_a_token_holds_only_for_its_tenant_request_and_tokens(start_cluster):
    cluster = await start_cluster("decode", api_key={"a": ["a-key", "a-key-2"], "b": ["b-key"]})
    request = generate_request("private words", "", {"max_tokens": 4, "n": 2, "ignore_eos": True, "seed": 1})
    chunks = (await chunks_from(cluster.router, request, "a-key"))[:3]
    token = chunks[-1].resume_token
    assert await chunks_from(cluster.router, after(chunks, request), "a-key-2")
    assert (await refusal(cluster.router, after(chunks, request), "b-key")).field == "resume.token"

    flipped = [token[:at] + bytes([token[at] ^ 1]) + token[at + 1 :] for at in range(0, len(token), 4)]
    changes = [
        *(lambda it, bad=bad: setattr(it.resume, "token", bad) for bad in (b"", token[1:], *flipped)),
        lambda it: setattr(it.resume, "token", chunks[0].resume_token),
        lambda it: setattr(it, "prompt", "other words"),
        lambda it: setattr(it.sampling, "max_tokens", 400),
        lambda it: it.resume.token_ids.reverse(),
        lambda it: it.resume.ClearField("choices"),
        lambda it: it.resume.choices.append(2**32 - 1),
    ]
    for change in changes:
        change(resumed := after(chunks, request))
        error = await refusal(cluster.router, resumed, "a-key")
        assert (error.code, error.field.partition(".")[0]) == (StatusCode.INVALID_ARGUMENT, "resume")


async def test_a_long_answer_is_rebuilt_between_other_work(start_cluster, monkeypatch):
    cluster = await start_cluster("decode")
    request = generate_request("A river", "", GREEDY | {"max_tokens": 300})
    whole = await chunks_from(cluster.router, request)
    assert len({len(chunk.resume_token) for chunk in whole}) == 1
    turns, seen, replay = 0, set(), OutputProcessor.replay

    async def count_turns():
        nonlocal turns
        while turns := turns + 1:  # noqa: ASYNC110
            await asyncio.sleep(0)

    monkeypatch.setattr(OutputProcessor, "replay", lambda *given: seen.add(turns) or replay(*given))
    counting = asyncio.create_task(count_turns())
    rest = await chunks_from(cluster.router, after(whole[:-1], request))
    counting.cancel()
    assert (len(seen), rest[0].token_ids) == (3, whole[-1].token_ids)
