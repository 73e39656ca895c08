"""These tests run against `kvbaton serve`, once for each transport."""

import pytest

from kvbaton import AsyncClient
from tests.support.programs import need_nixl
from tests.support.waiting import assert_idle


@pytest.fixture(scope="module", params=["grpc", "ray", "nixl"])
def transport(request):
    if request.param == "nixl":
        need_nixl()
    return request.param


@pytest.fixture
async def client(served):
    async with AsyncClient(served.address) as client:
        yield client
        await assert_idle(client)
        # A failed transfer is recomputed, and would otherwise pass for a good one.
        assert [worker["transfers_failed"] for worker in (await client.status())["workers"]] == [0, 0]
