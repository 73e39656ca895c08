"""SmolLM2-135M through the split cluster, against `transformers`."""

from functools import cache

import httpx2
import psutil
import pytest
from transformers import AutoTokenizer
from typesafe_sdk import AsyncTypeSafeClient, Choice, Noul, Score

from kvbaton_core.decisions.calibration import softmax
from tests.support.engines import B
from tests.support.models import REAL_MODEL, Reference, downloaded
from tests.support.served import Served
from tests.support.waiting import counters, growth

TOKEN_BYTES = 2 * 30 * 3 * 64 * 4
WEIGHT_BYTES = 269_000_000
KV_BYTES = 200_000_000
NOTES = " ".join(f"On day {day} the river rose by {day * 7 % 31} centimetres." for day in range(1, 25))


@pytest.fixture(scope="module")
def served(redis_url):
    """Over one transport only: the other files show that they all deliver the same bytes."""
    downloaded()
    with Served(REAL_MODEL, redis_url=redis_url, placement="split", kv_cache=KV_BYTES) as served:
        yield served


@cache
def load_reference():
    folder = downloaded()
    return Reference(folder), AutoTokenizer.from_pretrained(folder)


def assert_equals_transformers(messages, answer):
    model, tokenizer = load_reference()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = model.greedy(prompt, answer.usage.completion_tokens)
    assert (answer.usage.prompt_tokens, answer.choices[0].token_ids) == (len(prompt), expected)
    assert answer.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert (answer.timings.placement, answer.timings.recomputed_n) == ("split", 0)


@pytest.mark.parametrize("question", ["Why is the sky blue?", f"{NOTES} Sum this up."], ids=["short", "two chunks"])
async def test_greedy_output_equals_transformers(client, question):
    answer = await client.chat(question, temperature=0, max_tokens=32).result()
    assert answer.usage.completion_tokens > 16
    assert_equals_transformers([{"role": "user", "content": question}], answer)


async def test_the_second_turn_computes_and_ships_only_what_is_new(client):
    messages = [{"role": "user", "content": "Describe, step by step, how one makes a pot of green tea."}]
    first = await client.chat(messages, temperature=0, max_tokens=40).result()
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And coffee?"}]
    before = await counters(client)
    second = await client.chat(messages, temperature=0, max_tokens=16).result()
    after = await counters(client)

    assert_equals_transformers(messages, second)
    on_prefill = first.usage.prompt_tokens // B * B
    on_decode = (first.usage.total_tokens - 1) // B * B  # the decode worker has cached its own answer too
    assert second.usage.cached_tokens == on_prefill
    assert growth(before, after, "prefill", "prompt_tokens_computed") == second.usage.prompt_tokens - on_prefill
    assert growth(before, after, "decode", "prompt_tokens_computed") == 0
    assert second.timings.transfer_bytes == (second.usage.prompt_tokens - on_decode) * TOKEN_BYTES


async def test_a_worker_takes_its_weights_once_its_kv_and_under_a_gigabyte_more(client):
    await client.chat(NOTES, max_tokens=4).result()
    for worker in (await counters(client)).values():
        assert WEIGHT_BYTES < psutil.Process(worker["pid"]).memory_info().rss < WEIGHT_BYTES + KV_BYTES + 1e9


async def test_the_typesafe_sdk_gets_the_probabilities_of_transformers_from_the_prefill_pool(served, client):
    state = "I was charged twice."
    questions = {
        "money": Noul(instructions="Is it about money?"),
        "team": Choice(instructions="Who answers?", criteria={"billing": "Charges", "technical": None}),
        "urgency": Score(instructions="How urgent?", criteria=["very low", "very high"]),
    }
    expected = {
        "money": ("Is it about money?\nAnswer Yes or No.", "", ["Yes", "No"]),
        "team": (
            "Who answers?\nOptions:\n- billing: Charges\n- technical\nAnswer with one option.",
            "Answer:",
            [" billing", " technical"],
        ),
        "urgency": (
            "How urgent?\nLevels:\nA. very low\nB. very high\nAnswer with the letter of one level.",
            "Answer:",
            [" A", " B"],
        ),
    }
    address, direct = f"http://{served.http_address}", httpx2.AsyncClient(trust_env=False)
    before = await counters(client)
    async with AsyncTypeSafeClient(api_key="none", base_url=address, timeout=120, http_client=direct) as sdk:
        reply = await sdk.system_one(state, questions)
    after = await counters(client)

    model, tokenizer = load_reference()
    for name, (asked, lead_in, labels) in expected.items():
        messages = [{"role": "user", "content": f"Text: {state}\n\n{asked}"}]
        prompt = tokenizer.encode(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) + lead_in
        )
        shares = softmax(model.logits(prompt)[-1])[[tokenizer.encode(label)[0] for label in labels]]
        answer = reply.raw_http_response.json()["answers"][name]
        assert list(answer["probabilities"].values()) == pytest.approx(shares / shares.sum(), abs=1e-3)
        assert answer["label_mass"] == pytest.approx(shares.sum(), abs=1e-3)
    assert (len(reply.nouls), len(reply.choices), len(reply.scores), reply.usage.output_tokens) == (1, 1, 1, 0)
    assert growth(before, after, "decode", "steps") == growth(before, after, "prefill", "kv_bytes_sent") == 0
