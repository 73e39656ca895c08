"""One placement of a request: the commands that it takes, and everything that it holds."""

import asyncio
from contextlib import aclosing
from typing import Self

from kvbaton_core.jobs import Job, JobEvent, Received, Refused, Started, Token
from kvbaton_core.mailbox import Mailbox
from kvbaton_core.rpc.wire import pack_job
from kvbaton_core.stubs.worker_pb2 import Command
from router.scheduling.booking import Booking
from router.scheduling.least_loaded import Placement
from router.workers.connection import WorkerError, WorkerLostError, WorkerRefusedError
from router.workers.directory import WorkerState

_UNREAD_EVENTS = 65_536


class Attempt:
    """Leaving it, for whatever reason, releases the job on both workers, and the booking."""

    def __init__(self, job: Job, placement: Placement, booking: Booking[WorkerState]) -> None:
        self.events: Mailbox[JobEvent] = Mailbox(_UNREAD_EVENTS)
        self.placement = placement
        self.started = False
        self.awaiting_resume = placement.is_split
        self._job = job
        self._booking = booking
        self._prefill = booking.prefill
        self._decode = booking.decode
        self._prefill_call: asyncio.Task[None] | None = None
        self._on_decode_worker = False

    def __enter__(self) -> Self:
        self._decode.connection.subscribe(self._job.id, self.events)
        return self

    def __exit__(self, *_: object) -> None:
        self._decode.connection.unsubscribe(self._job.id)
        if self._on_decode_worker:
            self._decode.connection.send(Command(release=Command.Release(job_id=self._job.id)))
        self._end_lease()  # second, or the decode worker would take it for a failed transfer and recompute
        self._booking.release()

    async def check_workers(self) -> None:
        """Workers often go together, and are noticed one by one. Those that went before must not cost a try each."""
        for worker in {self._prefill, self._decode}:
            if await worker.connection.counters() is None:
                raise WorkerLostError(worker.record, "it does not answer")

    def start(self) -> None:
        self.started = True
        if self.placement.is_split:
            self._prefill_call = asyncio.create_task(self._relay_prefill())
        else:
            self._hand_to_decode_worker(Command(run=pack_job(self._job)))

    def react(self, event: JobEvent) -> None:
        match event:
            case Token():
                self._booking.note_token(event.position)
            case Started() if not self._on_decode_worker and self._job.sampling.max_tokens > 1:
                source = self._prefill.record
                reserve = Command.Reserve(
                    job=pack_job(self._job), source_id=source.id, source_address=source.kv_address
                )
                self._hand_to_decode_worker(Command(reserve=reserve))
            case Received():
                self._end_lease()
            case Refused():
                raise WorkerRefusedError(self._decode.record, event)

    def resume(self, first_tokens: dict[int, int]) -> None:
        self.awaiting_resume = False
        self._decode.connection.send(Command(resume=Command.Resume(job_id=self._job.id, first_tokens=first_tokens)))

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
        """A worker that is lost after the first token may still owe KV, which would be waited for in vain."""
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
