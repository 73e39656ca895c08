import grpc
import pytest

from kvbaton.bench.cluster import Cluster
from kvbaton.connection import Connection
from kvbaton.workloads.workload import Targets
from kvbaton_core.stubs.admin_pb2 import PinRequest
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub
from tests.support.waiting import eventually


async def test_a_pin_needs_the_secret_and_holds_for_as_long_as_its_call(start_cluster):
    cluster = await start_cluster("prefill", "decode", "decode")
    connection, chosen = Connection.to(cluster.client.address, None, None), cluster.workers[2].id

    async def route():
        timings = (await cluster.client.generate([1, 2, 3], max_tokens=2).result()).timings
        return timings.placement, timings.decode_worker

    async with connection.open_async() as channel:
        for request, metadata, cause in [
            (PinRequest(placement="split"), (), "secret"),
            (PinRequest(placement="both"), connection.admin_metadata, "should be auto, split or colocated"),
            (PinRequest(placement="auto", tpot_seconds=-1), connection.admin_metadata, "should be above 0"),
            (PinRequest(placement="split", worker_ids=["w9"]), connection.admin_metadata, "there is no worker 'w9'"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                await AdminStub(channel).Pin(request, metadata=metadata).read()
        request = PinRequest(placement="colocated", worker_ids=[chosen])
        await (call := AdminStub(channel).Pin(request, metadata=connection.admin_metadata)).read()
        assert await route() == ("colocated", chosen)
        assert (await cluster.client.status())["placement"] == "colocated"
        call.cancel()
        await eventually(lambda: not cluster.dispatcher.model.pinned)
    assert (await route())[0] == "split"


async def test_a_pin_sets_the_targets_and_the_step_and_puts_them_back(start_cluster):
    cluster = await start_cluster("decode")
    load, loop = cluster.dispatcher.model.load, cluster.workers[0].loop
    (worker,) = load.workers.values()

    async def steps_to_read(token):
        before = loop.stats.steps
        await cluster.client.generate([token] * 40, max_tokens=1).result()
        return loop.stats.steps - before

    def settings():
        return load.ttft, load.tpot, loop.engine.pace.tpot, worker.record.step_tokens, worker.record.gap_growth

    usual = settings()
    async with Cluster(Connection.to(cluster.client.address, None, None)) as live:
        for step, steps in ((8, 5), (20, 2)):
            async with live.pinned("auto", targets=Targets(7, 0.5), step_tokens=step):
                assert await steps_to_read(step) == steps
                await eventually(lambda step=step: settings() == (7, 0.5, 0.5, step, 0))
        await eventually(lambda: settings() == usual)
    assert await steps_to_read(1) == 1
