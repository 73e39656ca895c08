"""`kvbaton doctor`, with each bottleneck caused in a real cluster. Delays are far from the targets, on either side."""

import asyncio
import json
import socket
import time
from dataclasses import replace

import pytest

from kvbaton import KvbatonError
from kvbaton.checkup import check_machine
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.rates import StepRates
from kvbaton_core.settings import Settings
from tests.support.commands import kvbaton
from tests.support.engines import GREEDY, prompt_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
NO_HURRY = 60


def slowed(step=0.0, token=0.0):
    class Slowed:
        def __init__(self, model):
            self._model = model

        def forward(self, spans):
            time.sleep(step + token * sum(len(span.tokens) for span in spans))
            return self._model.forward(spans)

    return Slowed


@pytest.fixture
def start(start_cluster):
    """Each worker is a role, with the options of `add_worker`."""

    async def start(*workers, **settings):
        cluster = await start_cluster(**{"ttft": NO_HURRY, "tpot": NO_HURRY} | settings)
        for role, options in workers:
            await cluster.add_worker(role, **options)
        return cluster

    return start


async def send(cluster, seeds, length=100, tokens=4):
    streams = [cluster.client.generate(prompt_of(length, seed), max_tokens=tokens, **GREEDY) for seed in seeds]
    return await asyncio.gather(*(stream.result() for stream in streams))


async def verdict(cluster):
    finding = json.loads(await kvbaton("doctor", "--json", at=cluster.router))["findings"][0]
    return finding["name"], " ".join([*finding["evidence"], finding["advice"]])


async def test_a_healthy_cluster(start):
    cluster = await start(("prefill", {}), ("decode", {}), ("decode", {}))
    assert (await verdict(cluster))[0] == "no_requests"
    await send(cluster, range(8))
    assert (await verdict(cluster))[0] == "healthy"
    printed = await kvbaton("doctor", at=cluster.router)
    assert all(words in printed for words in ("1 prefill and 2 decode", "From 8 requests", "Healthy", "9 in 10"))
    assert "No request has ended" in await kvbaton("doctor", "--minutes", 1e-9, at=cluster.router)


async def test_prefill_queue(start):
    cluster = await start(("prefill", {"wrap": slowed(step=0.04)}), ("decode", {}), ttft=0.3)
    await send(cluster, range(20), length=64)
    name, words = await verdict(cluster)
    assert name == "prefill_queue"
    assert "kvbaton scale --prefill 2" in words


async def test_prefill_compute(start):
    cluster = await start(("prefill", {"wrap": slowed(token=0.002)}), ("decode", {}), ttft=0.2)
    for seed in range(2):
        await send(cluster, [seed], length=200)
    name, words = await verdict(cluster)
    assert name == "prefill_compute"
    assert "prefill of 200 uncached tokens" in words


@pytest.mark.parametrize("targets", [{"tpot": 0.05}, {"ttft": 0.4}])
async def test_transfer(start, targets):
    async def crawl(chunk):
        await asyncio.sleep(0.6)
        return chunk

    cluster = await start(("prefill", {}), ("decode", {}), **targets)
    cluster.workers[1].transport.tamper = crawl
    await send(cluster, range(2), length=30)
    name, words = await verdict(cluster)
    assert name == "transfer"
    assert "--placement auto" in words


async def test_decode_memory(start):
    cluster = await start(("prefill", {}), ("decode", {"page_count": 12, "wrap": slowed(step=0.01)}), ttft=0.2)
    await send(cluster, range(6), tokens=20)
    name, words = await verdict(cluster)
    assert name == "decode_memory"
    assert "waited for KV pages" in words


async def test_decode_step(start):
    cluster = await start(("prefill", {}), *2 * [("decode", {"wrap": slowed(step=0.06)})], tpot=0.02)
    await send(cluster, range(8), tokens=4)  # so short that the steps which hold up each hand-off weigh too
    name, words = await verdict(cluster)
    assert name == "decode_step"
    assert "kvbaton scale --decode 3" in words


@pytest.mark.parametrize(
    ("role", "other", "target"), [("decode", "prefill", {"tpot": 0.15}), ("prefill", "decode", {"ttft": 0.45})]
)
async def test_one_slow_worker(start, role, other, target):
    cluster = await start((role, {"wrap": slowed(step=0.25)}), (role, {}), (other, {}), **target)
    for worker in cluster.workers:  # or the quick one would take nearly all
        worker.gate.allow(0)
    sending = asyncio.create_task(send(cluster, range(6), length=64))
    workers = cluster.dispatcher.model.directory.workers.values()
    await eventually(lambda: sum(worker.prompts for worker in workers) >= 4 and cluster.dispatcher.active_requests == 6)
    for worker in cluster.workers:
        worker.gate.allow()
    await sending
    name, words = await verdict(cluster)
    assert name == "slow_worker"
    assert f"kvbaton drain {cluster.workers[0].id}" in words


@pytest.mark.parametrize(("pages", "expected"), [(16, "lost_cache_hits"), (256, "prefill_compute")])
async def test_lost_cache_hits(start, pages, expected):
    cluster = await start(("prefill", {"page_count": pages, "wrap": slowed(token=0.001)}), ("decode", {}), ttft=0.15)
    for seed in 3 * [0, 1]:
        await send(cluster, [seed], length=200)
    assert (await verdict(cluster))[0] == expected


async def test_simply_long_answers(start):
    cluster = await start(("decode", {"wrap": slowed(step=0.01)}), ttft=0.5)
    await send(cluster, [0], length=10, tokens=160)
    name, words = await verdict(cluster)
    assert name == "long_answers"
    assert "160 tokens" in words


async def test_a_cluster_with_no_worker_fails(start):
    report = json.loads(await kvbaton("doctor", "--json", at=(await start()).router, status=1))
    assert {"name": "cluster", "grade": "fail", "detail": "no worker is ready"} in report["checks"]
    assert report["findings"][0]["name"] == "not_serving"


async def test_the_link_is_held_against_the_rate_at_which_kv_is_made(start):
    cluster = await start(("prefill", {}), ("decode", {}))
    prefill, decode = cluster.workers
    prefill.loop.engine.pace.rates = StepRates(base=1e-3, per_token=1e-6)  # a GB of KV a second

    async def link():
        checks = json.loads(await kvbaton("doctor", "--json", at=cluster.router))["checks"]
        return next((check["grade"], check["detail"]) for check in checks if check["name"] == "link")

    for rate, expected in ((2e6, "warn"), (5e9, "ok")):

        async def graded(rate=rate, expected=expected):
            decode._announcer.amend(link_bytes_per_second=rate)
            grade, detail = await link()
            return grade == expected and f"{rate / 1e6:,.1f} MB/s into {decode.id}" in detail

        await eventually(graded)


async def test_the_machine_is_checked_with_the_settings_of_serve(tmp_path, redis_url):
    config = tmp_path / "settings.yaml"

    async def grades(text, status):
        config.write_text(f"grpc_port: 0\nengine: builtin\n{text}")
        report = json.loads(await kvbaton("doctor", "--machine", "--config", config, "--json", status=status))
        return {check["name"]: check["detail"] for check in report["checks"] if check["grade"] == "fail"}

    assert await grades(f"http_port: 0\nredis_url: {redis_url}", 0) == {}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        failed = await grades(f"http_port: {port}\nredis_url: unix://{tmp_path}/none\nkv_interface: none0", 1)
    assert failed.keys() == {"ports", "redis", "link"}
    assert f"port {port} on 127.0.0.1 is already in use" in failed["ports"]
    with pytest.raises(KvbatonError, match="nothing listens"):
        await kvbaton("doctor", "--address", f"127.0.0.1:{port}")


def test_an_engine_that_does_not_suit_the_devices():
    with_gpu = Machine(cores=8, free_memory=10**10, gpu_memory=(8 * 10**10,))
    for engine, machine, grade in (
        ("auto", with_gpu, "warn"),
        ("vllm", with_gpu, "fail"),
        ("auto", replace(with_gpu, has_vllm=True), "ok"),
    ):
        check = next(check_machine(Settings(engine=engine), machine))
        assert (check.grade, "vllm" in check.detail.lower()) == (grade, True)
