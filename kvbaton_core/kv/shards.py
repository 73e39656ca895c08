"""KV of a tensor-parallel worker: each rank sends its own shard to its peer, over an endpoint of its own.

What passes between the two workers is then a ticket for each shard, in place of the bytes. A worker reaches its ranks
through the same endpoints, and not through the engine's calls to them, which queue behind the pass that is running.
"""

import asyncio
import secrets
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

import grpc
import numpy as np

from kvbaton_core.kv.buffers import KvBytes
from kvbaton_core.kv.chunk import KvChunk, TransferError
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.frames import call_for_frames, frames_handler, read_chunk, to_frames
from kvbaton_core.kv.memory import KvMemory, PageSpan
from kvbaton_core.kv.page_files import SUFFIX, BadFileError, DiskError, FileSpan
from kvbaton_core.rpc.network import Context
from kvbaton_core.rpc.peers import Channels, Peering, listen_on
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs.worker_pb2_grpc import ShardStub
from kvbaton_core.tasks import Tasks

_SERVICE = "kvbaton.v1.Shard"
_OFFER_SECONDS = 5  # a peer asks at once, and what cancelled requests leave behind takes slots of the ring
T = TypeVar("T")


class ShardedMemory(KvMemory):
    """The KV memory of several ranks, as their worker sees it."""

    uses_tickets = True

    def __init__(self, kv_format: KvFormat, rank_addresses: list[str], peering: Peering) -> None:
        super().__init__(kv_format)
        self._addresses = rank_addresses
        self._metadata = peering.metadata
        self._channels = Channels(peering)

    async def read(self, span: PageSpan) -> list[KvBytes]:
        senders = self._ranks(span)[: self.format.shards]
        tickets = await _on_ranks(rank.Offer(_pack(span), metadata=self._metadata) for rank in senders)
        return [np.frombuffer(pb.ShardTickets(tickets=tickets).SerializeToString(), np.uint8)]

    async def write(self, span: PageSpan, buffers: list[KvBytes]) -> None:
        tickets = pb.ShardTickets.FromString(b"".join(buffer.data for buffer in buffers)).tickets
        ranks = self._ranks(span)
        if self.format.replicated:  # one copy crosses the network, and the other ranks take theirs from that
            first, *ranks = ranks
            (pulled,) = await _on_ranks([self._pull(first, tickets[0], span, pass_on=len(ranks))])
            await _on_ranks(self._pull(rank, pulled.passed_on, span) for rank in ranks)
        else:
            await _on_ranks(self._pull(rank, ticket, span) for rank, ticket in zip(ranks, tickets, strict=True))

    async def save(self, span: PageSpan, file: FileSpan) -> None:
        await self._with_file([rank.Save for rank in self._ranks(span)[: self.format.shards]], span, file)

    async def restore(self, span: PageSpan, file: FileSpan) -> None:
        await self._with_file([rank.Restore for rank in self._ranks(span)], span, file)

    async def close(self) -> None:
        await self._channels.close()

    async def _with_file(self, methods: list[Any], span: PageSpan, file: FileSpan) -> None:
        """Has each rank write or read its own part of a file."""
        shards = (replace(file, shard=rank % self.format.shards) for rank in range(len(methods)))
        requests = (pb.ShardFile(pages=_pack(span), **asdict(shard)) for shard in shards)
        try:
            calls = (method(each, metadata=self._metadata) for method, each in zip(methods, requests, strict=True))
            results: list[pb.ShardFileResult] = await _on_ranks(calls)
        except TransferError as error:
            raise DiskError(str(error)) from None
        for result in results:
            if result.problem:
                raise (BadFileError if result.bad_file else DiskError)(result.problem)

    def _ranks(self, span: PageSpan) -> list[Any]:
        """Returns a stub for each rank. Where all hold the same KV, they take turns to come first."""
        turn = span.start // self.format.chunk_tokens % len(self._addresses) if self.format.replicated else 0
        return [ShardStub(self._channels.to(each)) for each in self._addresses[turn:] + self._addresses[:turn]]

    def _pull(self, rank: Any, ticket: pb.ShardTicket, span: PageSpan, pass_on: int = 0) -> Awaitable[pb.ShardPulled]:
        request = pb.ShardPull(ticket=ticket, into=_pack(span), pass_on=pass_on)
        call: Awaitable[pb.ShardPulled] = rank.Pull(request, metadata=self._metadata)
        return call


@dataclass(slots=True)
class _Offer:
    chunk: KvChunk
    takers: int
    since: float


class ShardEndpoint:
    """Serves one rank's memory. A shard that nobody takes is soon dropped."""

    def __init__(self, memory: KvMemory, peering: Peering, lease_seconds: float) -> None:
        self._memory = memory
        self._metadata = peering.metadata
        self._offer_seconds = min(lease_seconds, _OFFER_SECONDS)
        self._offers: dict[str, _Offer] = {}
        self._peers = Channels(peering, bulk=True)
        self._tasks = Tasks()
        self._server = peering.new_server()
        unary: Any = grpc.unary_unary_rpc_method_handler
        methods = {
            "Offer": unary(self.Offer, pb.ShardPages.FromString, pb.ShardTicket.SerializeToString),
            "Pull": unary(self.Pull, pb.ShardPull.FromString, pb.ShardPulled.SerializeToString),
            "Take": frames_handler(self.Take, pb.ShardTicket),
            "Save": unary(self.Save, pb.ShardFile.FromString, pb.ShardFileResult.SerializeToString),
            "Restore": unary(self.Restore, pb.ShardFile.FromString, pb.ShardFileResult.SerializeToString),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])
        self.address = listen_on(self._server, peering.kv_host)

    @classmethod
    async def start(cls, memory: KvMemory, peering: Peering, lease_seconds: float) -> Self:
        endpoint = cls(memory, peering, lease_seconds)
        await endpoint._server.start()
        endpoint._tasks.start(endpoint._sweep())
        return endpoint

    @classmethod
    def start_on_a_thread(cls, memory: KvMemory, peering: Peering, lease_seconds: float) -> Self:
        """Starts an endpoint that lasts as long as the process, beside the thread that runs the rank's passes."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="shards", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(cls.start(memory, peering, lease_seconds), loop).result()

    async def stop(self) -> None:
        await self._tasks.stop()
        await self._server.stop(grace=None)
        await self._peers.close()
        await self._memory.close()

    async def Offer(self, request: pb.ShardPages, context: Context) -> pb.ShardTicket:
        chunk = KvChunk(pb.KvHeader(), await self._memory.read(_unpack(request)))
        await chunk.seal()
        return self._offer(chunk, takers=1)

    async def Take(self, request: pb.ShardTicket, context: Context) -> AsyncIterator[bytes]:
        if (offer := self._offers.get(request.id)) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the shard's lease has ended")
        offer.takers -= 1
        if not offer.takers:
            del self._offers[request.id]
        for frame in to_frames(offer.chunk):
            yield frame

    async def Pull(self, request: pb.ShardPull, context: Context) -> pb.ShardPulled:
        span = _unpack(request.into)
        try:
            chunk = await self._fetch(request.ticket, span)
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details() or "")
        except TransferError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        await self._memory.write(span, chunk.buffers)
        return pb.ShardPulled(passed_on=self._offer(chunk, request.pass_on) if request.pass_on else None)

    async def Save(self, request: pb.ShardFile, context: Context) -> pb.ShardFileResult:
        return await _use_file(self._memory.save, request)

    async def Restore(self, request: pb.ShardFile, context: Context) -> pb.ShardFileResult:
        return await _use_file(self._memory.restore, request)

    async def _fetch(self, ticket: pb.ShardTicket, span: PageSpan) -> KvChunk:
        def accept(header: pb.KvHeader) -> list[KvBytes]:
            if header.size_bytes != (expected := self._memory.size_bytes(span)):
                raise TransferError(f"a shard of {header.size_bytes} bytes came instead of {expected}")
            header.checksum = ticket.checksum  # the ticket came in a chunk whose header was checked
            return self._memory.buffers_for(span, expected)

        frames = call_for_frames(self._peers.to(ticket.address), f"/{_SERVICE}/Take", ticket, self._metadata)
        async with aclosing(frames):
            return await read_chunk(frames, accept)

    def _offer(self, chunk: KvChunk, takers: int) -> pb.ShardTicket:
        header, name = chunk.header, secrets.token_hex(8)
        self._offers[name] = _Offer(chunk, takers, time.monotonic())
        return pb.ShardTicket(address=self.address, id=name, size_bytes=header.size_bytes, checksum=header.checksum)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._offer_seconds / 2))
            oldest = time.monotonic() - self._offer_seconds
            self._offers = {name: offer for name, offer in self._offers.items() if offer.since > oldest}


async def _on_ranks(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Returns each call's result. A failure is raised only when all have ended, since the others may be writing."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.gather(*tasks, return_exceptions=True)
    try:
        return [task.result() for task in tasks]
    except grpc.aio.AioRpcError as error:
        raise TransferError(error.details()) from None


async def _use_file(
    method: Callable[[PageSpan, FileSpan], Awaitable[None]], request: pb.ShardFile
) -> pb.ShardFileResult:
    if not request.path.endswith(SUFFIX):
        return pb.ShardFileResult(problem=f"a tier's files end in {SUFFIX}")
    file = FileSpan(request.disk, request.path, request.keys, request.file_pages, request.first_page, request.shard)
    try:
        await method(_unpack(request.pages), file)
    except (DiskError, BadFileError) as error:
        return pb.ShardFileResult(problem=str(error), bad_file=isinstance(error, BadFileError))
    return pb.ShardFileResult()


def _pack(span: PageSpan) -> pb.ShardPages:
    return pb.ShardPages(start=span.start, end=span.end, pages=span.pages)


def _unpack(message: pb.ShardPages) -> PageSpan:
    return PageSpan("", message.start, message.end, list(message.pages))
