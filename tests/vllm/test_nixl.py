"""Hand-offs through vLLM's NIXL connector. A cluster is slow to start, so each test asks much of one."""

import asyncio
import json
import re
from contextlib import asynccontextmanager, contextmanager

import psutil

from kvbaton import AsyncClient
from kvbaton.bench.cluster import Cluster
from kvbaton.connection import Connection
from kvbaton_core.kv.format import KvFormat, pages_for
from tests.support.architectures import GPT_OSS, NEMOTRON_H, WINDOW
from tests.support.engines import GREEDY, prompt_of
from tests.support.programs import need_nixl
from tests.support.request_kinds import KINDS
from tests.support.served import Served, survivors
from tests.support.waiting import counters, eventually, growth
from tests.vllm.test_pools import assert_streams_outlive

LEASE_SECONDS = 8


def serve(architecture, folder, prefill_ranks, decode_ranks, **settings):
    need_nixl()
    return Served(
        architecture.save(folder),
        engine="vllm",
        placement="split",
        kv_cache="128MiB",
        step_tokens=128,
        vllm_args=json.dumps({"max_model_len": 2048, "max_num_seqs": 16} | architecture.vllm_args),
        prefill_vllm_args=json.dumps({"tensor_parallel_size": prefill_ranks}),
        decode_vllm_args=json.dumps({"tensor_parallel_size": decode_ranks}),
        **settings,
    )


@asynccontextmanager
async def whole_on(client, worker):
    """Has one worker serve whole requests, as a single engine would."""
    async with Cluster(Connection.to(client.address, None, None)) as admin, admin.pinned("colocated", [worker["id"]]):
        yield

    async def is_unpinned():
        return (await client.status())["placement"] == "split"

    await eventually(is_unpinned)


def generate_all(client, cases):
    return asyncio.gather(*(client.generate(prompt, **sampling).result() for prompt, sampling in cases))


async def assert_equal_to_one_engine(client, architecture, folder):
    """Covers each block boundary, every kind of request, and prompts that the decode worker has cached in part."""
    before = await counters(client)
    kv_format = KvFormat(**before["decode"]["kv_format"])
    block = kv_format.block_size
    long = prompt_of(block * pages_for(4 * WINDOW, block) + 5, "long")
    three = KINDS["penalties"] | {"n": 3, "max_tokens": 6}
    cold = [(prompt_of(length, length), three) for length in (1, block - 1, block, 2 * block, 2 * block + 1)]
    cold += [(long, KINDS["greedy"]), (prompt_of(block + 9, "schema"), KINDS["schema"])]
    warm = [(cold[3][0], three), (long, three), (long + prompt_of(block + 3, "turn"), KINDS["min_tokens"])]
    split = [*await generate_all(client, cold), *await generate_all(client, warm)]
    after = await counters(client)
    async with whole_on(client, after["prefill"]):
        whole = await generate_all(client, cold + warm)

    assert [answer.choices for answer in split] == [answer.choices for answer in whole]
    assert {answer.timings.placement for answer in whole} == {"colocated"}
    assert {(answer.timings.placement, answer.timings.recomputed_n) for answer in split} == {("split", 0)}
    assert growth(before, after, "decode", "prompt_tokens_computed") == after["decode"]["transfers_failed"] == 0
    greedy = split[5].choices[0].token_ids
    assert greedy == architecture.logprobs(folder, long, greedy).argmax(-1).tolist()
    assert len(set(greedy)) > 8
    sent = [answer.timings.transfer_bytes for answer in split]
    assert sent[: len(cold)] == [kv_format.size_bytes(len(prompt)) for prompt, _ in cold]
    cached = len(long) - 5 if architecture.vllm_args.get("enable_prefix_caching", True) else 0
    assert sent[-2:] == [kv_format.size_bytes(len(prompt) - cached) for prompt, _ in warm[-2:]]


async def assert_cancelling_frees_everything(client):
    streams = [client.generate(prompt_of(200, ("cancel", index)), max_tokens=500, **GREEDY) for index in range(4)]
    for tokens, stream in enumerate(streams, 1):  # the first is cancelled while its pull has yet to end
        for _ in range(tokens):
            await anext(stream)
        stream.cancel()
    await counters(client)


def rank_processes(worker):
    return [child for child in psutil.Process(worker["pid"]).children() if child.net_connections()]


@contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


async def assert_a_stalled_pull_is_a_counted_recompute(client, rank):
    """The decode worker has the prompt's start cached, but no window that ends there among its reserved pages."""

    async def has_failed():
        return any(worker["transfers_failed"] for worker in (await client.status())["workers"])

    start, two = prompt_of(2 * WINDOW + 1, "stalled"), KINDS["two choices"]
    prompt = start + prompt_of(3 * WINDOW, "rest")
    await client.generate(start, **two).result()
    # This comes between the two, since vLLM ends a request with one more call to its ranks. A rank that was paused
    # during that call would hold up the reservation, and no pull would begin.
    async with whole_on(client, (await counters(client))["prefill"]):
        expected = await client.generate(prompt, **two).result()
    stream = client.generate(prompt, **two)
    with paused(rank):
        await anext(stream)
        await eventually(has_failed, 3 * LEASE_SECONDS)
    answer = await stream.result()
    assert answer.choices == expected.choices
    assert (answer.timings.migrations, answer.timings.transfer_bytes) == (0, 0)
    assert 0 <= answer.timings.recomputed_n - (len(prompt) - 2 * WINDOW) < WINDOW


async def assert_a_pull_from_a_dead_worker_harms_nothing(client, pools):
    prompt = prompt_of(3 * WINDOW, "orphan")
    async with whole_on(client, pools["prefill"]):
        expected = await client.generate(prompt, **KINDS["seeded"]).result()
    with paused(rank_processes(pools["decode"])[1]):
        await anext(stream := client.generate(prompt, **KINDS["seeded"]))
        await asyncio.sleep(0.5)  # for the ticket, which follows the first token
        psutil.Process(pools["prefill"]["pid"]).kill()
    answer = await stream.result()
    assert (answer.choices, answer.timings.decode_worker) == (expected.choices, pools["decode"]["id"])


async def test_one_rank_feeds_two_a_sliding_window_model(tmp_path):
    with serve(GPT_OSS, tmp_path, 1, 2, lease_seconds=LEASE_SECONDS) as served:
        async with AsyncClient(served.address) as client:
            pools = await counters(client)
            await assert_equal_to_one_engine(client, GPT_OSS, tmp_path)
            await assert_cancelling_frees_everything(client)
            processes, ranks = served.descendants(), rank_processes(pools["decode"])
            ours = [psutil.Process(worker["pid"]) for worker in pools.values()] + ranks
            listening = [each.laddr for it in ours for each in it.net_connections() if each.status == "LISTEN"]
            cores = [it.cpu_affinity() for it in ranks]
            await assert_a_stalled_pull_is_a_counted_recompute(client, ranks[0])
            await assert_a_pull_from_a_dead_worker_harms_nothing(client, pools)
        assert re.search(r"KV travels from .* over nixl", served.output)

    kv_format = KvFormat(**pools["decode"]["kv_format"])
    assert (kv_format.window_tokens, 2 * kv_format.window_page_bytes) == (WINDOW, kv_format.page_bytes)
    assert cores == [psutil.Process().cpu_affinity()] * 2
    assert all(address.ip.endswith("127.0.0.1") for address in listening)
    assert survivors(processes) == []


async def test_two_ranks_feed_one_a_state_space_hybrid_and_streams_outlive_it(tmp_path):
    with serve(NEMOTRON_H, tmp_path, 2, 1, transport="nixl") as served:
        async with AsyncClient(served.address) as client:
            await assert_equal_to_one_engine(client, NEMOTRON_H, tmp_path)
            await assert_cancelling_frees_everything(client)
            await assert_streams_outlive(psutil.Process((await counters(client))["decode"]["pid"]), client)
