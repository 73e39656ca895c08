"""One attempt at a request: the calls and commands that run a job on one placement."""

import asyncio
from contextlib import aclosing
from typing import Self

from kvbaton_core.jobs import Job, JobEvent, Received, Refused, Started, Token
from kvbaton_core.mailbox import Mailbox
from kvbaton_core.rpc.wire import pack_job
from kvbaton_core.stubs.worker_pb2 import Command
from router.scheduling.load import Booking
from router.scheduling.retries import WorkerError, WorkerLostError, WorkerRefusedError
from router.workers.state import WorkerState

_UNREAD_EVENTS = 65_536


class Attempt:
    """A context manager, which releases the job on both workers however the attempt ends."""

    def __init__(self, job: Job, booking: Booking[WorkerState]) -> None:
        self.events: Mailbox[JobEvent] = Mailbox(_UNREAD_EVENTS)
        self.placement = booking.placement
        self.started = False
        self.awaiting_resume = booking.placement.is_split
        self.called_a_tool = False
        self._job = job
        self._reused_tokens = 0
        self._booking = booking
        self._prefill, self._decode = booking.prefill, booking.decode
        self._prefill_call: asyncio.Task[None] | None = None
        self._on_decode_worker = False

    def __enter__(self) -> Self:
        self._decode.connection.subscribe(self._job.id, self.events)
        if self._job.adapter:
            for worker in (self._prefill, self._decode):
                worker.begin_adapter_job(self._job.adapter, self._job.id)
        return self

    def __exit__(self, *_: object) -> None:
        self._decode.connection.unsubscribe(self._job.id)
        if self._job.adapter:
            for worker in (self._prefill, self._decode):
                worker.end_adapter_job(self._job.adapter, self._job.id)
        if self._on_decode_worker:
            release = Command.Release(job_id=self._job.id, paused=self.called_a_tool)
            self._decode.connection.send(Command(release=release))
        self._end_lease()  # second, or the decode worker would take it for a failed transfer and recompute

    async def check_workers(self) -> None:
        """Raises if either worker is dead. Workers on one host die together, and each death must not cost a retry."""
        for worker in {self._prefill, self._decode}:
            if await worker.connection.counters() is None:
                raise WorkerLostError(worker.record, "it does not answer")

    def start(self) -> None:
        self.started = not self.events.closed  # the worker may have gone since it was booked
        if self.placement.is_split:
            self._prefill_call = asyncio.create_task(self._relay_prefill())
        else:
            self._hand_to_decode_worker(Command(run=pack_job(self._job)))

    def react(self, event: JobEvent) -> None:
        """Takes the hand-off's next step: reserves pages when prefill starts, and ends the lease when KV is in."""
        match event:
            case Token():
                self._booking.note_token(event.position)
            case Started() if not self._on_decode_worker and self._job.sampling.max_tokens > 1:
                source, self._reused_tokens = self._prefill.record, event.cached_tokens
                reserve = Command.Reserve(
                    job=pack_job(self._job), source_id=source.id, source_address=source.kv_address
                )
                self._hand_to_decode_worker(Command(reserve=reserve))
            case Received():
                self._end_lease()
                if self._job.adapter:
                    self._prefill.end_adapter_job(self._job.adapter, self._job.id)
            case Refused():
                raise WorkerRefusedError(self._decode.record, event)

    def resume(self, first_tokens: dict[int, int]) -> None:
        """Gives the decode worker each choice's first token, from which it carries on."""
        self.awaiting_resume = False
        resume = Command.Resume(job_id=self._job.id, first_tokens=first_tokens, reused_tokens=self._reused_tokens)
        formats = {tier.format_id for tier in self._decode.record.tiers}
        resume.saved_to.extend(tier.id for tier in self._prefill.record.tiers if tier.format_id in formats)
        self._decode.connection.send(Command(resume=resume))

    def end_choice(self, choice: int) -> None:
        if not self.awaiting_resume:  # until then, leaving it out of `resume` is enough
            self._decode.connection.send(Command(release=Command.Release(job_id=self._job.id, choice=choice)))

    def _hand_to_decode_worker(self, command: Command) -> None:
        self._on_decode_worker = True
        self._decode.connection.send(command)

    def _end_lease(self) -> None:
        if self._prefill_call:
            self._prefill_call.cancel()
            self._prefill_call = None  # its traceback leads back here, and the cycle would keep the prompt in memory

    async def _relay_prefill(self) -> None:
        """Passes on the prefill worker's events, and its loss even after the first token, since it may owe KV."""
        has_sampled = False
        try:
            async with aclosing(self._prefill.connection.prefill(self._job)) as batches:
                async for events in batches:
                    if isinstance(last := events[-1], Refused):
                        raise WorkerRefusedError(self._prefill.record, last)
                    has_sampled |= isinstance(last, Token)
                    self.events.put(events)
            if not has_sampled:
                raise WorkerLostError(self._prefill.record, "its call ended before the first token")
        except WorkerError as error:
            self.events.close(error)
