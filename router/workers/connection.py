"""The router's connection to one worker."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

import grpc

from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Job, JobEvent
from kvbaton_core.mailbox import Mailbox, MailboxFullError
from kvbaton_core.registry.interface import WorkerRecord
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.rpc.wire import pack_job, unpack_events
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs.embedding_pb2 import Encoded, EncodeJob
from kvbaton_core.stubs.embedding_pb2_grpc import EncoderStub
from kvbaton_core.stubs.worker_pb2_grpc import DecodeStub, MonitorStub, PrefillStub
from kvbaton_core.tasks import within
from router.scheduling.retries import WorkerLostError

logger = logging.getLogger(__name__)
_RECONNECT_SECONDS = 0.5
_UNSENT_COMMANDS = 16_384
_COUNTERS_TIMEOUT_SECONDS = 2
_CLEAR_TIMEOUT_SECONDS = 660  # longer than the worker gives its disk


class WorkerConnection:
    """Keeps one `Attach` call open, and always drains it: a slow client never holds up a worker."""

    def __init__(self, record: WorkerRecord, peering: Peering) -> None:
        self.record = record
        self.connected = False
        self.scores_prompts = False
        """Whether the worker gives prompt log probabilities. One of an older release ignores the option."""
        self.pauses_background = False
        """Whether background jobs yield to others there. One of an older release runs them like any other."""
        self.takes_images = False
        """Whether the worker takes images. One of an older release would take their tokens for text."""
        self._metadata = peering.metadata
        self._channel = peering.open_channel(record.address)
        self._is_closed = False
        self._prefill = PrefillStub(self._channel)
        self._commands: Mailbox[pb.Command] = Mailbox(_UNSENT_COMMANDS)
        self._inboxes: dict[str, Mailbox[JobEvent]] = {}

    async def run(self) -> None:
        try:
            while True:
                await self._attach()
                await asyncio.sleep(_RECONNECT_SECONDS)
        finally:
            self._is_closed = True
            await self._channel.close()

    def subscribe(self, job_id: str, inbox: Mailbox[JobEvent]) -> None:
        """Sends a job's events to the inbox, and closes that with a `WorkerLostError` if the connection is lost."""
        self._inboxes[job_id] = inbox
        if not self.connected:
            inbox.close(WorkerLostError(self.record, "it is not connected"))

    def unsubscribe(self, job_id: str) -> None:
        self._inboxes.pop(job_id, None)

    def send(self, command: pb.Command) -> None:
        self._commands.put([command])

    async def prefill(self, job: Job) -> AsyncGenerator[list[JobEvent], None]:
        """Runs a job's prefill, and yields its events. The worker holds the KV until this is closed."""
        if not self.connected:
            raise WorkerLostError(self.record, "it is not connected")
        call = self._prefill.Run(pack_job(job), metadata=self._metadata)
        try:
            with self._calling():
                async for message in call:
                    yield unpack_events(message)
        except grpc.aio.AioRpcError as error:
            raise WorkerLostError(self.record, error.details() or error.code().name) from None
        finally:
            call.cancel()

    async def expand(self, request: pb.ImagePrompt) -> pb.ImagePrompt:
        """Has the worker put each image's tokens into a prompt. Raises gRPC's own error."""
        with self._calling():
            return await self._prefill.Expand(request, metadata=self._metadata)

    async def encode(self, job: EncodeJob) -> Encoded:
        """Returns an embedding job's vectors. Raises gRPC's own error."""
        with self._calling():
            return await EncoderStub(self._channel).Encode(job, metadata=self._metadata)

    async def counters(self) -> dict[str, int] | None:
        try:
            with self._calling():
                reply = await MonitorStub(self._channel).GetCounters(
                    pb.CountersRequest(), timeout=_COUNTERS_TIMEOUT_SECONDS, metadata=self._metadata
                )
        except grpc.aio.AioRpcError:
            return None
        return dict(sorted(reply.values.items()))

    async def clear_tier(self, tier_id: str, tenant: str | None, checkpoint: str) -> int:
        """Has the worker remove a tier's KV, or a tenant's or a model's. Returns its size, or raises `KvbatonError`."""
        if not self.connected:
            raise KvbatonError(grpc.StatusCode.UNAVAILABLE, f"worker {self.record.id} is not connected")
        request = pb.ClearTierRequest(tier_id=tier_id, tenant=tenant, checkpoint=checkpoint)
        try:
            with self._calling():
                reply = await MonitorStub(self._channel).ClearTier(
                    request, timeout=_CLEAR_TIMEOUT_SECONDS, metadata=self._metadata
                )
        except grpc.aio.AioRpcError as error:
            raise KvbatonError(error.code(), f"worker {self.record.id}: {error.details()}") from None
        return reply.size_bytes

    @asynccontextmanager
    async def steps_pinned(self, step_tokens: int, tpot: float) -> AsyncIterator[None]:
        request = pb.PinStepsRequest(step_tokens=step_tokens, tpot_seconds=tpot)
        with ExitStack() as stack:
            try:
                with self._calling():
                    call = MonitorStub(self._channel).PinSteps(request, metadata=self._metadata)
                    stack.callback(call.cancel)
                    await within(call.read(), _COUNTERS_TIMEOUT_SECONDS)
            except (grpc.aio.AioRpcError, TimeoutError):
                raise WorkerLostError(self.record, "it did not take the pin") from None
            yield

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Fails a call on a closed channel as gRPC fails one to a dead worker.

        gRPC refuses a new call there, and cancels those under way, which looks as if the caller's task were cancelled.
        """
        try:
            yield
        except (asyncio.CancelledError, grpc.aio.UsageError):
            if not self._is_closed or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            nothing = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, nothing, nothing, "it is not connected") from None

    async def _attach(self) -> None:
        commands = self._commands = Mailbox(_UNSENT_COMMANDS)
        call = DecodeStub(self._channel).Attach(_one_by_one(commands), metadata=self._metadata)
        reason = "it closed the connection"
        try:
            async for message in call:
                if not self.connected:
                    if message.worker_id != self.record.id:
                        return
                    self.connected, self.scores_prompts = True, message.scores_prompts
                    self.pauses_background, self.takes_images = message.pauses_background, message.takes_images
                for event in unpack_events(message):
                    if inbox := self._inboxes.get(event.job_id):  # none for an attempt that was given up
                        inbox.put([event])
        except grpc.aio.AioRpcError as error:
            reason = error.details() or error.code().name
            if self.connected and not self.record.draining:
                logger.warning("lost worker %s: %s", self.record.id, reason)
        finally:
            self.connected = False
            call.cancel()
            commands.close()
            for inbox in self._inboxes.values():
                inbox.close(WorkerLostError(self.record, reason))


async def _one_by_one(commands: Mailbox[pb.Command]) -> AsyncIterator[pb.Command]:
    try:
        async for batch in commands:
            for command in batch:
                yield command
    except MailboxFullError:
        return  # ending the stream makes the worker drop this router's jobs, which are then placed again
