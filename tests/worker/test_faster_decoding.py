"""Speculation and lower precision, as a client of a split cluster sees them."""

import pytest

from tests.support.engines import GREEDY, TOKEN_BYTES, prompt_of
from tests.support.waiting import eventually

PROMPT = prompt_of(100, "faster")
REPETITIVE = {"logit_bias": {97: 30}, "temperature": 0.9, "seed": 1, "max_tokens": 60}
ROWS = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 12, "maxItems": 12}


@pytest.mark.parametrize(
    "sampling",
    [REPETITIVE | {"n": 2}, REPETITIVE | {"stop": ["a" * 40]}, {"json_schema": ROWS, "seed": 1, "max_tokens": 300}],
    ids=["two choices", "stop string", "schema"],
)
async def test_a_speculating_decode_worker_gives_the_same_answer_even_if_it_goes(start_cluster, sampling):
    calm, cluster = await start_cluster("decode"), await start_cluster("prefill")
    expected = await calm.client.generate(PROMPT, **sampling).result()
    worker = await cluster.add_worker("decode", draft_tokens=3)
    answer = await cluster.client.generate(PROMPT, **sampling).result()
    assert (answer.choices, answer.timings.placement) == (expected.choices, "split")
    assert answer.timings.draft_n >= answer.timings.draft_n_accepted > expected.timings.draft_n == 0

    steps = worker.loop.stats.steps
    worker.gate.allow(6)
    stream = cluster.client.generate(PROMPT, **sampling)
    await eventually(lambda: worker.loop.stats.steps > steps + 5 and worker.gate.waiting)
    await worker.stop()
    recovered = await stream.result()
    assert (recovered.choices, recovered.timings.migrations) == (expected.choices, 1)


async def test_full_precision_weights_feed_8_bit_ones_with_16_bit_kv(start_cluster):
    cluster = await start_cluster()
    await cluster.add_worker("prefill", kv_dtype="float16")
    await cluster.add_worker("decode", kv_dtype="float16", int8=True)
    timings = (await cluster.client.generate(PROMPT, max_tokens=8, **GREEDY).result()).timings
    assert (timings.placement, timings.predicted_n, timings.recomputed_n) == ("split", 8, 0)
    assert timings.transfer_bytes == len(PROMPT) * TOKEN_BYTES // 2


@pytest.mark.parametrize("int8", [False, True])
async def test_in_bfloat16_a_seed_gives_one_answer_when_split_and_speculating(start_cluster, int8):
    alone, split = await start_cluster(), await start_cluster()
    await alone.add_worker("decode", dtype="bfloat16", int8=int8)
    await split.add_worker("prefill", dtype="bfloat16", int8=int8)
    await split.add_worker("decode", dtype="bfloat16", int8=int8, draft_tokens=3)
    expected, answer = [
        await each.client.generate(PROMPT, logprobs=2, **REPETITIVE).result() for each in (alone, split)
    ]
    assert (answer.choices, answer.timings.placement) == (expected.choices, "split")
