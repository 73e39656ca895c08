"""KV that the decode worker's engine pulls straight out of the prefill worker's pages.

Only a ticket goes through the transport. The pages have no checksum, so after a pull the decode worker asks whether
they are still held. If they are, nothing can have overwritten them while they were read.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

import grpc
import numpy as np

from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.link_meter import LinkMeter
from kvbaton_core.kv.memory import KvMemory, PageSpan
from kvbaton_core.rpc.network import Context
from kvbaton_core.rpc.peers import Channels, Peering
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs import worker_pb2_grpc as services
from kvbaton_core.tasks import Tasks, within

T = TypeVar("T")
_FIRST_POLL_SECONDS = 0.001
_LAST_POLL_SECONDS = 0.05
_PROBE_BYTES = (1 << 20, 32 << 20, 32 << 20)  # for each rank; the first round also opens the connections
_LONG_ENOUGH_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class Pulled:
    """A finished pull. Its time leaves out the handshake, and the wait for a step to start it."""

    shard_bytes: int
    """On each rank."""
    began: float
    ended: float
    well_timed: bool
    """False if it may have ended long before the step that saw it end, so that its time says little about the link."""


class Puller(Protocol):
    """The engine's side of a direct transfer. Any thread may call it, and a pull moves on only while it steps."""

    def ticket(self, job_id: str) -> pb.PageTicket | None:
        """Returns where a prefill job's pages are, or None if they are not held."""

    def probe_ticket(self) -> pb.PageTicket:
        """Returns a ticket that names no pages."""

    def pull(self, span: PageSpan, ticket: pb.PageTicket) -> Future[Pulled]:
        """Fills a reservation's pages, and keeps them from other use until the pull has ended."""

    def probe(self, shard_bytes: int, ticket: pb.PageTicket) -> Future[Pulled]:
        """Pulls up to that much of the peer's memory into each rank's free pages, and drops it."""


class DirectMemory(KvMemory, services.PagesServicer):
    uses_tickets = True

    def __init__(self, kv_format: KvFormat, puller: Puller, peering: Peering, pull_seconds: float) -> None:
        super().__init__(kv_format)
        self.meter = LinkMeter()
        """Times the pulls alone. The transport's meter would also count the wait for a handshake and for steps."""
        self._puller = puller
        self._metadata = peering.metadata
        self._channels = Channels(peering)
        self._pull_seconds = pull_seconds
        self._address = ""
        self._polls = Tasks()

    def add_to(self, server: grpc.aio.Server, address: str) -> None:
        """Answers other workers on `server`, which they reach at `address`."""
        self._address = address
        services.add_PagesServicer_to_server(self, server)

    async def read(self, span: PageSpan) -> list[KvBytes]:
        ticket = self._puller.ticket(span.job_id)
        if ticket is None:
            raise TransferError(f"the lease on job {span.job_id} has ended")
        ticket.holder_address = self._address
        return [np.frombuffer(ticket.SerializeToString(), np.uint8)]

    async def write(self, span: PageSpan, buffers: list[KvBytes]) -> None:
        ticket = pb.PageTicket.FromString(b"".join(buffer.data for buffer in buffers))
        pulled = await self._finish(self._puller.pull(span, ticket))
        await self._ask(self._peer(ticket.holder_address).Confirm, pb.ConfirmRequest(job_id=ticket.job_id))
        if pulled.well_timed:
            self.meter.note(self.size_bytes(span), pulled.began, pulled.ended)

    async def probe_link(self, address: str) -> None:
        """Restarts `meter` from the fastest of a few pulls from the worker at `address`. Raises `TransferError`."""
        ticket: pb.PageTicket = await self._ask(self._peer(address).Probe, pb.ProbeRequest())
        rounds: list[Pulled] = []
        for shard_bytes in _PROBE_BYTES:
            rounds.append(await self._finish(self._puller.probe(shard_bytes, ticket)))
            if len(rounds) > 1 and rounds[-1].ended - rounds[-1].began > _LONG_ENOUGH_SECONDS:
                break
        best = max(rounds, key=lambda pulled: pulled.shard_bytes / (pulled.ended - pulled.began))
        self.meter.restart(best.shard_bytes * self.format.shards, best.began, best.ended)

    async def close(self) -> None:
        if self.for_tiers is not self:
            await self.for_tiers.close()
        await self._polls.stop()
        await self._channels.close()

    async def Confirm(self, request: pb.ConfirmRequest, context: Context) -> pb.Confirmed:
        if self._puller.ticket(request.job_id) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the lease on job {request.job_id} ended during the pull")
        return pb.Confirmed()

    async def Probe(self, request: pb.ProbeRequest, context: Context) -> pb.PageTicket:
        return self._puller.probe_ticket()

    def _peer(self, address: str) -> "services.PagesAsyncStub":
        return services.PagesStub(self._channels.to(address))

    async def _ask(self, call: Callable[..., Awaitable[T]], request: object) -> T:
        try:
            return await call(request, metadata=self._metadata, timeout=self._pull_seconds)
        except grpc.aio.AioRpcError as error:
            raise TransferError(error.details()) from None

    async def _finish(self, pull: Future[Pulled]) -> Pulled:
        """Returns the pull's result, or gives up on it. A started pull cannot be cancelled, so polls go on."""
        await asyncio.wait([self._polls.start(self._poll(pull))], timeout=self._pull_seconds)
        if pull.cancel() or not pull.done():
            raise TransferError(f"NIXL did not finish the pull within {self._pull_seconds:g} s")
        return pull.result()

    async def _poll(self, pull: Future[Pulled]) -> None:
        """Keeps an idle engine stepping until the pull ends, since NIXL has nothing to wait on."""
        ended, event_loop = asyncio.Event(), asyncio.get_running_loop()
        pull.add_done_callback(lambda _: event_loop.call_soon_threadsafe(ended.set))
        began = event_loop.time()
        while not pull.done():
            self.wake()
            pause = min(_LAST_POLL_SECONDS, max(_FIRST_POLL_SECONDS, (event_loop.time() - began) / 16))
            with suppress(TimeoutError):
                await within(ended.wait(), pause)
