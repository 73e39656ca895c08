import grpc
import pytest

from kvbaton.connection import Connection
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
            (PinRequest(placement="auto"), connection.admin_metadata, "should be split or colocated"),
            (PinRequest(placement="split", worker_ids=["w9"]), connection.admin_metadata, "there is no worker 'w9'"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                await AdminStub(channel).Pin(request, metadata=metadata).read()
        request = PinRequest(placement="colocated", worker_ids=[chosen])
        await (call := AdminStub(channel).Pin(request, metadata=connection.admin_metadata)).read()
        assert await route() == ("colocated", chosen)
        assert (await cluster.client.status())["placement"] == "colocated"
        call.cancel()
        await eventually(lambda: cluster.dispatcher.view.pinned_mode is None)
    assert (await route())[0] == "split"
