"""The hand-off changes no token, and does no work twice."""

import asyncio
import json
import os
import subprocess
import sys
from functools import partial

import jsonschema
import numpy as np
import ollama
import openai
import pytest
from torch import from_numpy

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.hashing import cache_root
from router.workers.state import PromptBlocks, candidates_for
from tests.support.decisions import label_shares
from tests.support.engines import BLOCK, GREEDY, PAGES, STEP_TOKENS, TOKEN_BYTES, prompt_of, run_alone
from tests.support.models import EOS
from tests.support.served import Served
from tests.support.waiting import counters, eventually, growth

B = BLOCK
HASH_SEED = "1"


@pytest.fixture(scope="module")
def served(tiny_model, redis_url, engine_name, transport):
    settings = {"placement": "split", "block_size": B, "step_tokens": STEP_TOKENS, "kv_cache": PAGES * B * TOKEN_BYTES}
    settings |= {"engine": engine_name, "transport": transport}
    with Served(tiny_model, env={"PYTHONHASHSEED": HASH_SEED}, redis_url=redis_url, **settings) as served:
        yield served


@pytest.fixture
def kv_size(engine_name):
    """vLLM's partial last page travels whole."""
    return lambda tokens: TOKEN_BYTES * (-(-tokens // B) * B if engine_name == "vllm" else tokens)


def tokens_of(answer):
    return [choice.token_ids for choice in answer.choices]


async def test_a_cold_prompt_is_computed_once_and_shipped_whole(client, reference, kv_size):
    prompt, before = prompt_of(300, "cold"), await counters(client)
    answer = await client.generate(prompt, max_tokens=5, **GREEDY).result()
    after = await counters(client)

    assert tokens_of(answer) == [reference.greedy(prompt, 5)]
    assert growth(before, after, "prefill", "prompt_tokens_computed") == 300
    assert growth(before, after, "decode", "prompt_tokens_computed") == 0
    assert growth(before, after, "decode", "kv_bytes_received") == answer.timings.transfer_bytes == kv_size(300)
    assert after["prefill"]["pid"] != after["decode"]["pid"]
    assert (answer.timings.prefill_worker, answer.timings.decode_worker) == (
        after["prefill"]["id"],
        after["decode"]["id"],
    )


@pytest.mark.parametrize("warm", [None, "prefill", "decode"])
@pytest.mark.parametrize("length", [1, 2, B - 1, B, B + 1, 2 * B, 2 * B + 1])
async def test_every_block_boundary_cold_and_warm(served, client, reference, kv_size, length, warm):
    prompt = prompt_of(length, (length, warm))
    if warm:
        await served.warm_only(warm, prompt)
    answer = await client.generate(prompt, max_tokens=B + 2, **GREEDY).result()

    assert tokens_of(answer) == [reference.greedy(prompt, B + 2)]
    assert answer.usage.cached_tokens == ((length - 1) // B * B if warm == "prefill" else 0)
    assert answer.timings.transfer_bytes == kv_size(length % B if warm == "decode" else length)
    assert (answer.timings.placement, answer.timings.recomputed_n) == ("split", 0)


async def test_a_transfer_of_nothing_completes(client, reference):
    prompt = prompt_of(2 * B, "repeated")
    answers = [await client.generate(prompt, max_tokens=6, **GREEDY).result() for _ in range(3)]
    answers += await asyncio.gather(*(client.generate(prompt, max_tokens=6, **GREEDY).result() for _ in range(8)))

    assert [tokens_of(answer) for answer in answers] == [[reference.greedy(prompt, 6)]] * 11
    assert [answer.timings.transfer_bytes for answer in answers] == [2 * B * TOKEN_BYTES] + [0] * 10
    assert {answer.timings.placement for answer in answers} == {"split"}


@pytest.mark.parametrize("max_tokens", [1, 2, 7])
async def test_exactly_max_tokens_and_no_step_after(client, reference, max_tokens):
    prompt, before = prompt_of(20, max_tokens), await counters(client)
    answer = await client.generate(prompt, max_tokens=max_tokens, **GREEDY).result()

    assert tokens_of(answer) == [reference.greedy(prompt, max_tokens)]
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", max_tokens)
    assert growth(before, await counters(client), "decode", "steps") == max_tokens - 1


async def test_end_of_text_as_the_first_token(client):
    before = await counters(client)
    answer = await client.generate(prompt_of(20, "eos"), max_tokens=7, logit_bias={EOS: 100}).result()

    assert (tokens_of(answer), answer.text, answer.choices[0].finish_reason) == ([[EOS]], "", "stop")
    assert growth(before, await counters(client), "decode", "steps") == 0


async def test_min_tokens_counts_across_the_handoff(client):
    answer = await client.generate(prompt_of(20, "min"), max_tokens=9, min_tokens=3, logit_bias={EOS: 100}).result()
    assert [token == EOS for token in answer.choices[0].token_ids] == [False, False, False, True]


async def test_a_seed_gives_the_same_tokens_split_crowded_and_preempted(client, only_engine):
    prompt = prompt_of(3 * STEP_TOKENS, "seeded")
    sampling = {"seed": 11, "temperature": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.1, "max_tokens": 4 * B}
    unsplit = run_alone(only_engine, prompt, n=12, **sampling)

    def generate(prompt, n=1):
        return client.generate(prompt, ignore_eos=True, n=n, **sampling).result()

    assert tokens_of(await generate(prompt)) == unsplit[:1]
    crowded, *_ = await asyncio.gather(generate(prompt), generate([1]), generate([2]))
    assert tokens_of(crowded) == unsplit[:1]

    before = await counters(client)
    preempted = await generate(prompt, n=12)  # together, more than the decode worker has room for
    assert tokens_of(preempted) == unsplit
    assert preempted.timings.recomputed_n > 0
    assert growth(before, await counters(client), "decode", "preemptions") > 0


@pytest.mark.parametrize("in_prompt", [True, False])
async def test_presence_penalty_counts_generated_tokens_only(client, reference, in_prompt):
    favourite, rival = 7, 8

    def leads(prompt):
        """By how much the favourite beats its rival for the first place, and after itself for the second."""
        logits = reference.logits([*prompt, favourite])[-2:]
        return logits[:, favourite] - logits[:, rival]

    # A prompt and a bias under which the favourite wins both places, each by less than the penalty.
    prompts = ([*prompt_of(24, seed), favourite if in_prompt else 0, 1] for seed in range(200))
    prompt = next(p for p in prompts if (favourite in p) == in_prompt and np.ptp(leads(p)) < 1)
    bias = {rival: 50.0, favourite: 51.0 - float(leads(prompt).mean())}

    for penalty, expected in ((0, [favourite, favourite]), (2, [favourite, rival])):
        answer = await client.generate(
            prompt, max_tokens=2, logit_bias=bias, presence_penalty=penalty, **GREEDY
        ).result()
        assert tokens_of(answer) == [expected]


async def test_logprobs_cover_the_first_token_too(client, reference):
    prompt = prompt_of(20, "logprobs")
    (choice,) = (await client.generate(prompt, max_tokens=4, logprobs=3, **GREEDY).result()).choices
    expected = from_numpy(reference.logits(prompt + choice.token_ids[:-1])[-4:]).log_softmax(-1).topk(3)

    assert [entry.chosen for entry in choice.logprobs] == [entry.top[0] for entry in choice.logprobs]
    assert [[top.token_id for top in entry.top] for entry in choice.logprobs] == expected.indices.tolist()
    np.testing.assert_allclose([[top.logprob for top in e.top] for e in choice.logprobs], expected.values, atol=1e-3)


async def test_zero_is_not_read_as_unset(client, reference, only_engine):
    prompt = prompt_of(20, "zero")

    async def generate(**sampling):
        return tokens_of(await client.generate(prompt, max_tokens=24, ignore_eos=True, **sampling).result())

    assert await generate(temperature=0) == await generate(temperature=0, seed=0) == [reference.greedy(prompt, 24)]
    assert await generate(seed=0) == run_alone(only_engine, prompt, max_tokens=24, temperature=1.0, seed=0)
    assert await generate() != await generate()


async def test_cached_tokens_are_the_real_hit_and_not_shipped_kv(client):
    prompt = prompt_of(5 * B, "hit")
    cold, warm = [await client.generate(prompt, max_tokens=3, **GREEDY).result() for _ in range(2)]

    assert (cold.usage.cached_tokens, cold.timings.cache_n, cold.timings.prompt_n) == (0, 0, 5 * B)
    assert (warm.usage.cached_tokens, warm.timings.cache_n, warm.timings.prompt_n) == (4 * B, 4 * B, B)
    assert cold.usage.prompt_tokens == warm.usage.prompt_tokens == 5 * B


async def test_three_choices_share_one_prefill(client, only_engine, engine_name):
    prompts, sampling = [prompt_of(B + 5, ("n", i)) for i in range(10)], {"seed": 5, "temperature": 1, "max_tokens": 6}
    before, answers = await counters(client), []
    # A request takes 4 decode pages and keeps 3 spare. Ten at once would pass PAGES, and a refused one is run again.
    for wave in (prompts[:5], prompts[5:]):
        answers += await asyncio.gather(*(client.generate(p, n=3, ignore_eos=True, **sampling).result() for p in wave))
    after = await counters(client)

    for prompt, answer in zip(prompts, answers, strict=True):
        assert [choice.index for choice in answer.choices] == [0, 1, 2]
        assert tokens_of(answer) == run_alone(only_engine, prompt, n=3, **sampling)
        assert len(set(map(tuple, tokens_of(answer)))) == 3
        assert answer.usage.completion_tokens == 18
    again = 2 * 5 if engine_name == "vllm" else 0  # vLLM shares whole pages only, so each choice redoes the last 5
    assert growth(before, after, "decode", "reservations_refused") == 0
    assert growth(before, after, "prefill", "prompt_tokens_computed") == 10 * (B + 5 + again)
    assert growth(before, after, "decode", "prompt_tokens_computed") == 0


async def test_a_schema_and_a_forced_call_hold_across_the_handoff_in_every_api(served, client):
    schema = {"type": "object", "properties": {"id": {"type": "string", "pattern": "^[a-f]{6}$"}}, "required": ["id"]}
    messages, sampling = [{"role": "user", "content": "hi"}], {"seed": 4, "temperature": 1.5}
    answer = await client.chat(messages, json_schema=schema, **sampling).result()
    jsonschema.validate(json.loads(answer.text), schema)

    status = await client.status()
    url = f"http://{served.http_address}"
    with ollama.Client(url, trust_env=False) as theirs:
        assert theirs.chat(status["model"], messages, format=schema, options=sampling).message.content == answer.text
    with openai.OpenAI(
        base_url=f"{url}/v1", api_key="-", http_client=openai.DefaultHttpxClient(trust_env=False)
    ) as theirs:
        ask = partial(theirs.chat.completions.create, model="", messages=messages, **sampling)
        shaped = ask(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})
        named = {"type": "function", "function": {"name": "f", "parameters": schema}}
        called = ask(tools=[named], tool_choice=named)
    assert shaped.choices[0].message.content == answer.text
    jsonschema.validate(json.loads(called.choices[0].message.tool_calls[0].function.arguments), schema)
    for timings in (shaped.timings, called.timings):
        assert (timings["placement"], timings["recomputed_n"], timings["migrations"]) == ("split", 0, 0)


async def test_a_router_with_another_hash_seed_finds_the_cache(served, client, start_cluster):
    theirs = subprocess.check_output(  # noqa: ASYNC221
        [sys.executable, "-c", "print(hash('a'))"], env=os.environ | {"PYTHONHASHSEED": HASH_SEED}
    )
    assert int(theirs) != hash("a")
    other = await start_cluster(cluster=served.settings["cluster"])
    await eventually(lambda: len(other.dispatcher.model.directory.usable()) == 2)
    prompt = prompt_of(10 * B + 1, "hash seed")
    cold = await other.client.generate(prompt, max_tokens=2, **GREEDY).result()

    workers = other.dispatcher.model.directory.usable()
    blocks = PromptBlocks(prompt, cache_root(Checkpoint.open(served.model).weights_hash))
    await eventually(lambda: {each.uncached_tokens for each in candidates_for(blocks, 2, workers)} == {1})
    warm = await other.client.generate(prompt, max_tokens=2, **GREEDY).result()
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 10 * B)


async def test_a_decision_takes_no_decode_step_and_no_transfer(client, reference):
    before = await counters(client)
    reply = await client.decide("It rains.", {"wet": {"type": "noul", "instructions": "Wet?"}})
    after = await counters(client)
    expected = label_shares(reference, "Wet?\nAnswer Yes or No.\n\nText: It rains.", "", "YN")
    assert reply.answers["wet"].noul == pytest.approx(expected[0] / expected.sum(), abs=1e-3)
    assert growth(before, after, "decode", "steps") == growth(before, after, "prefill", "kv_bytes_sent") == 0
