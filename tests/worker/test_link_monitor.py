"""A worker knows how fast KV reaches it, on a link that the test throttles."""

import asyncio
from dataclasses import replace

import pytest

from kvbaton.cluster.control.link_check import describe_link
from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.kv.probe import PROBE
from kvbaton_core.rates import StepRates
from kvbaton_core.rpc.network import open_channel
from kvbaton_core.rpc.wire import pack_job
from kvbaton_core.stubs.worker_pb2 import ChunkRequest
from kvbaton_core.stubs.worker_pb2_grpc import PrefillStub
from kvbaton_core.tasks import uninterrupted
from tests.support.engines import GREEDY, TOKEN_BYTES, B, prompt_of
from tests.support.peering import PEERING
from tests.support.waiting import eventually

MB = 1_000_000


@pytest.fixture
async def cluster(start_cluster):
    cluster = await start_cluster("decode")
    await cluster.add_worker("prefill", cabled=["kv_address"], step_tokens=1024)
    return cluster


def published(cluster):
    return cluster.dispatcher.model.directory.workers[cluster.workers[0].id].record.link_bytes_per_second


async def test_a_slow_link_is_measured_published_and_warned_of_with_both_figures(cluster):
    decode, prefill = cluster.workers
    prefill.cable.bytes_per_second = 1 * MB
    rate = await decode.link.measure(prefill.record)
    assert 0.1 * MB < rate <= 1 * MB
    await eventually(lambda: published(cluster) == rate)
    assert (prefill.prefill.stats.kv_bytes_sent, decode.decode.stats.kv_bytes_received) == (0, 0)

    def report(kv_per_second):
        sender = replace(prefill.record, step_cost=StepRates(per_token=TOKEN_BYTES / kv_per_second))
        return describe_link(rate, sender, decode.id, cluster.settings)

    assert report(2 * MB).startswith("Warning: the link is too slow for splitting to pay")
    assert f"at {rate / MB:.1f} MB/s over grpc, and prefill makes it at 2.0 MB/s" in report(2 * MB)
    assert report(0.1 * MB).startswith("KV travels")


async def test_real_transfers_give_the_rate_without_the_wait_for_prefill(cluster):
    _, prefill = cluster.workers
    prefill.cable.bytes_per_second = 4 * MB
    prefill.gate.allow(0)
    stream = cluster.client.generate(prompt_of(1000, "rate"), max_tokens=2, **GREEDY)
    await eventually(lambda: any(lease.has_receiver for lease in prefill.prefill._leases.values()))
    await asyncio.sleep(1.5)
    prefill.gate.allow()
    shipped = (await stream.result()).timings.transfer_bytes
    assert shipped / 1.5 < await eventually(lambda: published(cluster)) <= 4 * MB


async def test_a_link_that_looked_too_slow_is_measured_again_though_nothing_uses_it(cluster, monkeypatch):
    decode, _ = cluster.workers
    decode.loop.engine.pace.rates = StepRates(per_token=TOKEN_BYTES / MB)
    decode.transport.meter.restart(1000, 0, 1)
    await eventually(lambda: published(cluster) == 1000)
    monkeypatch.setattr("kvbaton.worker.link_monitor._STALE_SECONDS", 0)
    await eventually(lambda: published(cluster) > MB)


async def test_a_probe_of_a_dead_link_ends_and_says_so(cluster, monkeypatch):
    monkeypatch.setattr("kvbaton_core.kv.probe._ROUND_SECONDS", 0.2)
    decode, prefill = cluster.workers
    prefill.cable.cut()
    with pytest.raises(TransferError, match=r"did not arrive within 0\.2 s"):
        await decode.link.measure(prefill.record)
    assert decode.record.link_bytes_per_second == 0


async def test_a_probe_ends_in_time_though_its_read_cannot_be_cancelled(cluster, monkeypatch):
    monkeypatch.setattr("kvbaton_core.kv.probe._ROUND_SECONDS", 0.2)
    (decode, prefill), read_ends = cluster.workers, asyncio.Event()
    decode.transport.tamper = lambda chunk: uninterrupted(read_ends.wait())
    measuring = asyncio.create_task(decode.link.measure(prefill.record))
    try:
        await eventually(measuring.done)
    finally:
        read_ends.set()
    with pytest.raises(TransferError, match="did not arrive"):
        await measuring


@pytest.mark.parametrize(("accepts_large", "tokens"), [(True, 3 * B), (False, B)])
async def test_a_decode_worker_of_an_earlier_release_gets_chunks_of_its_size(
    cluster, monkeypatch, accepts_large, tokens
):
    monkeypatch.setattr("kvbaton_core.kv.format._SMALL_CHUNK_BYTES", 1)
    prefill, job = cluster.workers[1], Job("old", prompt_of(3 * B, "old"), Sampling(2))
    async with open_channel(prefill.record.address) as channel:
        await (run := PrefillStub(channel).Run(pack_job(job), metadata=PEERING.metadata)).read()
        for name in (job.id, PROBE):
            chunk = await prefill.prefill.take(ChunkRequest(job_id=name, end=3 * B, accepts_large=accepts_large))
            assert chunk.header.end == tokens
        run.cancel()
