"""KV through Ray's object store leaves nothing there, whatever becomes of its sender."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from kvbaton import AsyncClient
from tests.support.engines import GREEDY, prompt_of
from tests.support.models import Reference, save_tiny_model
from tests.support.served import Served
from tests.support.waiting import counters, eventually

pytestmark = pytest.mark.slow

_WITH_A_SMALL_STORE = """
from kvbaton.cli import main
from kvbaton.cluster import local_ray
local_ray._OBJECT_STORE_BYTES = 100 << 20
main()
"""
_ASK_RAY = """
import sys
from ray._private.internal_api import get_memory_info_reply, get_state_from_address
store = get_memory_info_reply(get_state_from_address(sys.argv[1])).store_stats
print(store.object_store_bytes_avail, store.object_store_bytes_used, store.spilled_bytes_total)
print(store.cumulative_created_bytes)
"""


def store_of(served):
    """Its size, and the bytes in use, spilled and ever put."""
    (raylet,) = (process for process in served.descendants() if process.name() == "raylet")
    (address,) = (word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--gcs-address="))
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return [int(n) for n in subprocess.check_output([sys.executable, "-c", _ASK_RAY, address], env=environment).split()]


async def test_ten_times_the_stores_size_passes_through_it_and_a_dead_senders_chunks_are_a_miss(tmp_path):
    shape = {"num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    model = save_tiny_model(tmp_path, hidden_size=32, **shape)  # 128 KiB of KV for each token
    settings = {"transport": "ray", "placement": "split", "kv_cache": "128MiB", "step_tokens": 64}
    with Served(model, (sys.executable, "-c", _WITH_A_SMALL_STORE), **settings) as served:
        async with AsyncClient(served.address) as client:
            size, *_ = store_of(served)
            shipped, requests = 0, 0
            while shipped < 10 * size:
                prompts = [prompt_of(64, requests := requests + 1) for _ in range(4)]
                answers = await asyncio.gather(*(client.generate(p, max_tokens=2, **GREEDY).result() for p in prompts))
                assert all(answer.timings.transfer_bytes for answer in answers)
                shipped += sum(answer.timings.transfer_bytes for answer in answers)
            pools = await counters(client)
            assert pools["decode"]["transfers_failed"] == 0
            assert store_of(served)[3] >= shipped  # and not round it, over gRPC

            async def is_shipping():
                workers = {worker["role"]: worker for worker in (await client.status())["workers"]}
                return workers["decode"]["kv_bytes_received"] > pools["decode"]["kv_bytes_received"]

            prefill, decode = (psutil.Process(pools[role]["pid"]) for role in ("prefill", "decode"))
            prompt = prompt_of(900, "orphaned")
            stream = client.generate(prompt, max_tokens=4, **GREEDY)
            await eventually(is_shipping)
            decode.suspend()
            await asyncio.sleep(0.2)  # the chunk that it has asked for is put, and not got
            prefill.kill()
            decode.resume()
            answer = await stream.result()

        assert (answer.choices[0].token_ids, answer.timings.migrations) == (Reference(model).greedy(prompt, 4), 1)
        await eventually(lambda: store_of(served)[1:3] == [0, 0], 60)
