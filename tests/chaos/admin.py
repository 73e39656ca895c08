"""What an operator does in the middle of a fault, through the calls that `kvbaton scale` and `drain` make."""

import json

from kvbaton.connection import Connection, translating_errors
from kvbaton_core.stubs import admin_pb2 as pb
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub

_MOST_RECORDS = 200


class Admin:
    """Its methods raise `KvbatonError`."""

    def __init__(self, address):
        self._connection = Connection.to(address, None, None)
        self._channel = self._connection.open_async()
        self._stub = AdminStub(self._channel)

    async def aclose(self):
        await self._channel.close()

    async def scale(self, **sizes):
        await self._call(self._stub.Scale, pb.ScaleRequest(**sizes))

    async def drain(self, worker_id):
        await self._call(self._stub.Drain, pb.DrainRequest(worker_id=worker_id, replace=True))

    async def routers_by_request(self):
        """Returns the router of each recent request, by the request's id."""
        replies = await self._call(self._stub.ListRequests, pb.RequestsQuery(count=_MOST_RECORDS))
        records = [json.loads(record) for reply in replies for record in reply.records]
        return {record["id"]: record["router"] for record in records}

    async def _call(self, method, request):
        with translating_errors(self._connection.address):
            return [reply async for reply in method(request, metadata=self._connection.admin_metadata)]
