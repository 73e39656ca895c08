"""Workers die, hang and are cut off, and Redis comes and goes. The client gets one unbroken answer."""

import asyncio
import contextlib
import tempfile
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from kvbaton.cluster.redis_server import RedisServer
from tests.support.engines import GREEDY, B, make_engine, prompt_of, run_alone
from tests.support.in_process import never_arrive
from tests.support.request_kinds import KINDS
from tests.support.waiting import eventually

PROMPT = prompt_of(200, "recovery")  # four steps of 64 tokens
POISON_TOKENS = 60  # longer than its neighbours ever get
# With a tight TPOT target, a loose TTFT target and chunks of a fixed size, `auto` splits PROMPT by a wide margin.
AUTO = {"placement": "auto", "metered": True, "ttft": 60, "tpot": 0.02, "step_tokens": 64}


@pytest.fixture(params=[{"placement": "split"}, AUTO], ids=["split", "auto"])
def start(request, start_cluster):
    """Starts clusters as `start_cluster` does, under each placement mode in turn."""
    return partial(start_cluster, **request.param)


@pytest.fixture
async def cluster(start):
    return await start("prefill", "decode")


async def held_after(steps, worker, stream):
    await eventually(lambda: worker.loop.stats.steps >= steps and worker.gate.waiting)
    return stream


@pytest.mark.parametrize(("lost", "steps"), [("prefill", 2), ("decode", 4)])
async def test_every_kind_of_request_carries_on_when_a_worker_goes(start, lost, steps):
    calm, cluster = await start("decode"), await start("decode" if lost == "prefill" else "prefill")
    for name, sampling in KINDS.items():
        prompt = prompt_of(200, name)
        expected = await calm.client.generate(prompt, **sampling).result()
        worker = await cluster.add_worker(lost)
        worker.gate.allow(steps)
        stream = await held_after(steps, worker, cluster.client.generate(prompt, **sampling))
        await worker.stop()
        answer = await stream.result()

        assert (name, answer.choices, answer.usage) == (name, expected.choices, expected.usage)
        assert answer.timings.migrations == 1


async def test_in_bfloat16_the_tokens_already_sent_stand(start_cluster, tiny_model):
    cluster, options = await start_cluster(), {"dtype": "bfloat16", "kernels": False}
    _, decode = [await cluster.add_worker(role, **options) for role in ("prefill", "decode")]
    decode.gate.allow(4)
    stream = cluster.client.generate(PROMPT, max_tokens=20, **GREEDY)
    sent = [(await anext(stream)).token_ids[0] for _ in range(5)]
    await decode.stop()
    answer = await stream.result()

    tokens = answer.choices[0].token_ids
    assert (tokens[:5], len(tokens), answer.timings.migrations) == (sent, 20, 1)
    with contextlib.closing(make_engine(tiny_model, **options)) as engine:  # the rest follows from them
        assert tokens[5:8] == run_alone(engine, PROMPT + sent, max_tokens=3, temperature=0)[0]


@pytest.mark.parametrize("fault", ["killed", "paused"])
async def test_a_prefill_worker_lost_in_mid_transfer_holds_up_no_other_stream(start, reference, fault):
    cluster = await start("decode", hang_seconds=12)
    decode, prefill = cluster.workers[0], await cluster.add_worker("prefill", cabled=["address", "kv_address"])
    prefill.gate.allow(0)
    stream = cluster.client.generate(PROMPT, max_tokens=8, **GREEDY)
    await eventually(lambda: any(lease.has_receiver for lease in prefill.prefill._leases.values()))
    prefill.gate.allow(1)
    await eventually(lambda: decode.decode.stats.kv_bytes_received)
    if fault == "killed":
        await prefill.stop()
    else:
        prefill.cable.cut()

    cluster.dispatcher.model.directory.pinned_workers = frozenset({decode.id})
    other = await cluster.client.generate([1, 2], max_tokens=20, **GREEDY).result()
    assert other.choices[0].token_ids == reference.greedy([1, 2], 20)
    assert fault == "killed" or decode.decode.handoffs == 1
    answer = await stream.result()
    assert (answer.choices[0].token_ids, answer.timings.migrations) == (reference.greedy(PROMPT, 8), 1)


async def test_a_worker_that_was_cut_off_drops_its_streams_and_serves_again(start, reference):
    cluster = await start("prefill", hang_seconds=9)
    decode = await cluster.add_worker("decode", cabled=["address"])
    decode.gate.allow(4)
    stream = await held_after(4, decode, cluster.client.generate(PROMPT, max_tokens=20, **GREEDY))
    decode.cable.cut()
    decode.gate.allow()  # so it writes tokens that nobody gets
    answer = await stream.result()
    assert (answer.choices[0].token_ids, answer.timings.migrations) == (reference.greedy(PROMPT, 20), 1)

    decode.cable.heal()
    await eventually(lambda: len(cluster.dispatcher.model.directory.usable()) == 2)
    assert (await cluster.client.generate(PROMPT, max_tokens=2).result()).timings.decode_worker == decode.id


@pytest.mark.parametrize("lost", [None, "holder", "fetcher"])
async def test_a_worker_lost_during_a_prefix_fetch_costs_no_token(start_cluster, reference, lost):
    cluster = await start_cluster("prefill", "decode", **AUTO)
    holder, fetcher = cluster.workers
    await fetcher.link.measure(holder.record)
    await eventually(lambda: cluster.dispatcher.model.directory.workers[fetcher.id].record.link_bytes_per_second)
    prefix = prompt_of(20 * B, "fetched")
    await cluster.client.generate([*prefix, 1], max_tokens=1).result()  # which runs in the prefill pool
    await cluster.index_catches_up()
    in_transit = asyncio.Event()

    async def stall(chunk):
        in_transit.set()
        await never_arrive(chunk)

    fetcher.transport.tamper = stall if lost else None
    busy = cluster.dispatcher.model.directory.workers[holder.id]
    busy.kv_load += 10**6  # with pages to spare, the holder would answer by itself
    stream = cluster.client.generate(prompt := [*prefix, 2], max_tokens=8, **GREEDY)
    if lost:
        await eventually(in_transit.is_set)
        await (holder if lost == "holder" else fetcher).stop()
    answer = await stream.result()
    busy.kv_load -= 10**6

    timings = answer.timings
    assert answer.choices[0].token_ids == reference.greedy(prompt, 8)
    assert (timings.decode_worker, timings.fetched_n, timings.prompt_n, timings.migrations) == {
        None: (fetcher.id, len(prefix), 1, 0),
        "holder": (fetcher.id, 0, len(prompt), 0),
        "fetcher": (holder.id, 0, 1, 1),
    }[lost]
    assert timings.ttft_ms < 10_000  # the loss ended the fetch, and not its time limit


@pytest.mark.parametrize(("held", "steps"), [("prefill", 2), ("decode", 4)])
async def test_workers_swap_roles_under_a_running_stream(cluster, reference, held, steps):
    prefill, decode = cluster.workers
    worker = prefill if held == "prefill" else decode
    worker.gate.allow(steps)
    stream = await held_after(steps, worker, cluster.client.generate(PROMPT, max_tokens=20, **GREEDY))
    prefill.set_role("decode")
    decode.set_role("prefill")
    await cluster.router.wait_for_workers({prefill.id: "decode", decode.id: "prefill"})
    worker.gate.allow()
    running = await stream.result()
    later = await cluster.client.generate(later_prompt := prompt_of(200, "later"), max_tokens=20, **GREEDY).result()

    for answer, prompt, pair in ((running, PROMPT, (prefill, decode)), (later, later_prompt, (decode, prefill))):
        timings = answer.timings
        assert answer.choices[0].token_ids == reference.greedy(prompt, 20)
        assert [timings.prefill_worker, timings.decode_worker] == [each.id for each in pair]
        assert (timings.migrations, timings.recomputed_n) == (0, 0)


async def test_an_engine_that_raises_hands_its_requests_on(cluster, reference):
    cluster.workers[1].gate.model = None
    answer = await cluster.client.generate(PROMPT, max_tokens=8, **GREEDY).result()
    assert (answer.choices[0].token_ids, answer.timings.migrations) == (reference.greedy(PROMPT, 8), 1)


async def test_a_step_that_hangs_loses_the_worker_but_a_long_prefill_does_not(start_cluster, reference):
    cluster = await start_cluster("prefill", "decode", step_timeout_seconds=2)
    prefill, decode = cluster.workers
    for worker in cluster.workers:
        worker.gate.allow(0)
    stream = cluster.client.generate(PROMPT, max_tokens=8, **GREEDY)
    for step in range(3):
        await held_after(step, prefill, stream)
        await asyncio.sleep(0.8)
        prefill.gate.allow(1 if step < 2 else None)
    answer = await stream.result()

    assert (prefill.failure, decode.failure) == (None, "one step of its engine took over 2 s (step_timeout_seconds)")
    assert (answer.choices[0].token_ids, answer.timings.migrations) == (reference.greedy(PROMPT, 8), 1)


async def test_a_call_that_is_silent_for_six_keepalive_periods_lives_on(start_cluster):
    cluster = await start_cluster("prefill", "decode", hang_seconds=6)
    prefill, period = cluster.workers[0], 6 / 9
    prefill.gate.allow(0)
    stream = await held_after(0, prefill, cluster.client.generate(PROMPT, max_tokens=4, **GREEDY))
    await asyncio.sleep(6.5 * period)
    prefill.gate.allow()
    timings = (await stream.result()).timings
    assert (timings.placement, timings.migrations, timings.recomputed_n) == ("split", 0, 0)


async def test_with_no_worker_left_a_stream_waits_for_the_replacement_but_not_for_ever(start, reference):
    async def orphan(**settings):
        cluster = await start("decode", **settings)
        (worker,) = cluster.workers
        worker.gate.allow(6)
        stream = await held_after(6, worker, cluster.client.generate(PROMPT, max_tokens=8, **GREEDY))
        await worker.stop()
        await eventually(lambda: not cluster.dispatcher.model.directory.usable())
        return cluster, stream

    cluster, stream = await orphan()
    await cluster.add_worker("prefill")
    assert (await stream.result()).choices[0].token_ids == reference.greedy(PROMPT, 8)

    _, stream = await orphan(recovery_seconds=0.2)
    with pytest.raises(KvbatonError, match=r"no worker could take the request for 0\.2 s") as failure:
        await stream.result()
    assert failure.value.code is StatusCode.UNAVAILABLE


class Poisoned:
    """It crashes as it reads the poisonous prompt, or as it decodes after it."""

    def __init__(self, phase, model):
        self._phase = phase
        self._model = model

    def forward(self, spans):
        poisonous = [span for span in spans if span.start + len(span.tokens) >= POISON_TOKENS]
        assert not any(self._phase == "prefill" or len(span.tokens) == 1 for span in poisonous), "poisoned"
        return self._model.forward(spans)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
async def test_a_request_that_kills_workers_is_failed_and_its_neighbours_are_not(start, reference, phase):
    cluster = await start("decode")
    (worker,) = cluster.workers
    worker.gate.model = Poisoned(phase, worker.gate.model)
    worker.gate.allow(0)
    prompts = [prompt_of(8, number) for number in range(3)]
    neighbours = [cluster.client.generate(prompt, max_tokens=40, **GREEDY) for prompt in prompts]
    async with httpx.AsyncClient(base_url=f"http://{cluster.router.record.http}", trust_env=False, timeout=60) as http:
        poison = asyncio.create_task(
            http.post("/v1/completions", json={"prompt": [7] * POISON_TOKENS, "temperature": 0})
        )
        await eventually(lambda: len(worker.loop._listeners) == 4)
        for _ in range(3):
            worker.gate.allow()
            await eventually(lambda worker=worker: worker.failure)
            worker = await cluster.add_worker("decode", wrap=partial(Poisoned, phase))
        response = await poison

    assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")
    assert "gave up after losing 3 of the workers that ran this request" in response.json()["error"]["message"]
    for prompt, stream in zip(prompts, neighbours, strict=True):
        assert (await stream.result()).choices[0].token_ids == reference.greedy(prompt, 40)
    assert worker.failure is None


async def test_a_new_worker_at_a_dead_ones_address_gets_no_credit_for_its_cache(start_cluster):
    cluster = await start_cluster("decode")
    old = await cluster.add_worker("prefill", cabled=["address", "kv_address"])
    prefix = prompt_of(8 * B, "warm")
    await cluster.client.generate([*prefix, 1], max_tokens=2, **GREEDY).result()
    await cluster.index_catches_up()
    await old.stop()
    await cluster.registry.announce(old.record, None)  # a killed worker's record stays until it expires

    new, other = await cluster.add_worker("prefill"), await cluster.add_worker("prefill")
    old.cable.target = new.record.address
    await eventually(lambda: old.id in cluster.dispatcher.model.directory.workers)
    await asyncio.sleep(1.5)  # for the router to call that address again
    assert old.id not in {member.record.id for member in cluster.dispatcher.model.directory.usable()}

    for worker in (new, other):
        worker.gate.allow(0)
    streams = [cluster.client.generate([*prefix, number], max_tokens=2, **GREEDY) for number in range(6)]
    await eventually(lambda: (new.prefill.leases, other.prefill.leases) == (3, 3))
    for worker in (new, other):
        worker.gate.allow()
    assert min([(await stream.result()).usage.cached_tokens for stream in streams]) == 0


async def test_no_stream_notices_redis_pause_die_and_return_empty(start, redis_program, reference):
    async def serves(seed):
        prompt = prompt_of(200, seed)  # a new one, since `auto` does not split what the decode worker has cached
        answer = await cluster.client.generate(prompt, max_tokens=8, **GREEDY).result()
        assert answer.choices[0].token_ids == reference.greedy(prompt, 8)
        return (answer.timings.placement, answer.timings.migrations)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, RedisServer(redis_program, Path(folder)) as redis:
        cluster = await start("prefill", "decode", redis_url=redis.url)
        decode = cluster.workers[1]
        (process,) = (each for each in psutil.Process(redis._process.pid).children() if each.name() != "sh")
        decode.gate.allow(2)
        running = await held_after(2, decode, asyncio.create_task(serves("running")))

        process.suspend()
        try:
            assert (await cluster.client.status())["problems"] == ["the registry cannot be reached"]
            decode.gate.allow()
            assert await running == await serves("paused") == ("split", 0)
        finally:
            process.kill()
        assert await serves("dead") == ("split", 0)

        redis.restart()
        await cluster.client.generate(prompt_of(200, "afterwards"), max_tokens=2, **GREEDY).result()
        await cluster.index_catches_up()
        for worker in cluster.workers:
            assert len((await cluster.registry.index(worker.id)).stored) == worker.loop.stats.kv_pages_cached
        assert (await cluster.client.status())["totals"]["requests"] == 4
