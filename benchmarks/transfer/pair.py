"""Plays the router for the two processes, and times what passes between them."""

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.rpc.wire import pack_job
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs.worker_pb2_grpc import DecodeStub, PrefillStub

SENDER = "sender"
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, slots=True)
class HandOff:
    size_bytes: int
    prefill_seconds: float
    exposed_seconds: float
    """From the first token until the last of the KV is in the receiver's pages."""
    processor_seconds: float
    """What both processes used in that time. It is measured only without overlap."""


class Pair:
    def __init__(self, sender: Any, receiver: Any, peering: Peering) -> None:
        self.sender, self.receiver = sender, receiver
        self._peering = peering

    async def on_both(self, method: str, *arguments: Any) -> list[Any]:
        calls = [getattr(end, method).remote(*arguments) for end in (self.sender, self.receiver)]
        return list(await asyncio.gather(*calls))

    async def use(self, transport: str, computing: bool) -> None:
        self.address, self._receiver_address = await self.on_both("open", transport)
        await self.on_both("set_computing", computing)

    async def hand_off(self, tokens: int, overlap: bool, through: str | None = None) -> HandOff:
        """Times a new prompt's hand-off. Without `overlap`, the receiver asks for nothing before the first token."""
        job = Job(secrets.token_hex(4), random.choices(range(256), k=tokens), Sampling(2), secrets.token_bytes(16))
        reserve = pb.Command.Reserve(job=pack_job(job), source_id=SENDER, source_address=through or self.address)
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            self._peering.open_channel(self.address) as to_sender,
            self._peering.open_channel(self._receiver_address) as to_receiver,
        ):
            attached = DecodeStub(to_receiver).Attach(metadata=self._peering.metadata)
            messages = aiter(attached)
            await anext(messages)  # the call is up
            from_receiver = _events(messages)
            from_sender = _events(PrefillStub(to_sender).Run(pack_job(job), metadata=self._peering.metadata))
            await _next(from_sender, "started")
            started_at = time.perf_counter()
            if overlap:
                await attached.write(pb.Command(reserve=reserve))
            token = (await _next(from_sender, "token")).token.token_id
            used = 0.0 if overlap else sum(await self.on_both("processor_seconds"))  # or the call would hide some KV
            first_token_at = time.perf_counter()
            if not overlap:
                await attached.write(pb.Command(reserve=reserve))
            await attached.write(pb.Command(resume=pb.Command.Resume(job_id=job.id, first_tokens={0: token})))
            size_bytes = (await _next(from_receiver, "received")).received.size_bytes
            exposed = time.perf_counter() - first_token_at
            used = sum(await self.on_both("processor_seconds")) - used
            result = HandOff(size_bytes, first_token_at - started_at, exposed, used)
            await _next(from_receiver, "token")
        sent, received = await self.on_both("digest", replace(job, id="check"))
        if sent != received or sent[0] != tokens:
            raise SystemExit(f"the receiver's pages differ from the sender's: {received} and {sent}")
        return result


async def _events(messages: AsyncIterable[pb.JobEvents]) -> AsyncIterator[pb.JobEvent]:
    async for message in messages:
        for event in message.events:
            yield event


async def _next(events: AsyncIterator[pb.JobEvent], kind: str) -> pb.JobEvent:
    async for event in events:
        if event.HasField("refused"):
            raise SystemExit(f"the job was refused: {event.refused.reason}")
        if event.WhichOneof("kind") == kind:
            return event
    raise SystemExit(f"a worker hung up before it reported {kind}")
