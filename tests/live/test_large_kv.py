"""KV far beyond gRPC's usual 4 MiB message limit."""

import pytest

from tests.support.engines import GREEDY, prompt_of
from tests.support.models import Reference, save_tiny_model
from tests.support.served import Served
from tests.support.waiting import counters

TOKEN_BYTES = 64 << 10


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    shape = {"num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    return save_tiny_model(tmp_path_factory.mktemp("wide"), **shape)


@pytest.fixture(scope="module")
def served(wide_model, redis_url, transport):
    settings = {"placement": "split", "block_size": 128, "kv_cache": "128MiB", "step_tokens": 2048}
    with Served(wide_model, redis_url=redis_url, transport=transport, **settings) as served:
        yield served


async def test_blocks_of_8_mib_and_80_mib_in_all_arrive_whole(served, client, wide_model, transport):
    prompt = prompt_of(1281, "large")
    probed = (await counters(client))["prefill"]["chunks_lent"]
    answer = await client.generate(prompt, max_tokens=4, **GREEDY).result()

    assert answer.choices[0].token_ids == Reference(wide_model).greedy(prompt, 4)
    assert (answer.timings.transfer_bytes, answer.timings.recomputed_n) == (1281 * TOKEN_BYTES, 0)
    lent = (await counters(client))["prefill"]["chunks_lent"]
    assert lent - probed == 6 if transport == "nixl" else lent == 0  # eleven pages, two to a chunk
    served.wait_for(rf"KV travels from \S+ to \S+ at [\d.]+ .B/s over {transport}, and prefill makes it at")
