"""One placement of a request: the commands that it takes, and everything that it holds."""

import asyncio
from contextlib import aclosing
from typing import Self

from kvbaton_core.jobs import Job, JobEvent, Received, Refused, Started, Token
from kvbaton_core.mailbox import Mailbox
from kvbaton_core.stubs.worker_pb2 import Command
from kvbaton_core.wire import pack_job
from router.link import WorkerError
from router.view import Member

_UNREAD_EVENTS = 65_536
_USUAL_ANSWER_TOKENS = 256  # max_tokens is often the whole context, which says nothing about the load to come


class Attempt:
    """Entering books the load and starts the job. Leaving, for whatever reason, releases it on both workers."""

    def __init__(self, job: Job, prefill: Member, decode: Member, uncached_tokens: int) -> None:
        self.events: Mailbox[JobEvent] = Mailbox(_UNREAD_EVENTS)
        self._job = job
        self._prefill = prefill
        self._decode = decode
        self._prefill_load = uncached_tokens
        self._decode_load = len(job.prompt) + len(job.choices) * min(job.sampling.max_tokens, _USUAL_ANSWER_TOKENS)
        self._prefill_call: asyncio.Task[None] | None = None
        self._on_decode_worker = False
        self.awaiting_resume = prefill is not decode

    def __enter__(self) -> Self:
        self._prefill.prefill_load += self._prefill_load
        self._decode.decode_load += self._decode_load
        self._decode.link.subscribe(self._job.id, self.events)
        if self._prefill is self._decode:
            self._hand_to_decode_worker(Command(run=pack_job(self._job)))
        else:
            self._prefill_call = asyncio.create_task(self._relay_prefill())
        return self

    def __exit__(self, *_: object) -> None:
        self._unbook_prefill()
        self._end_lease()
        self._decode.decode_load -= self._decode_load
        self._decode.link.unsubscribe(self._job.id)
        if self._on_decode_worker:
            self._decode.link.send(Command(release=Command.Release(job_id=self._job.id)))

    def react(self, event: JobEvent) -> None:
        match event:
            case Token():
                self._unbook_prefill()
            case Started() if not self._on_decode_worker and self._job.sampling.max_tokens > 1:
                source = self._prefill.record
                reserve = Command.Reserve(
                    job=pack_job(self._job), source_id=source.id, source_address=source.kv_address
                )
                self._hand_to_decode_worker(Command(reserve=reserve))
            case Received():
                self._end_lease()
            case Refused():
                raise WorkerError(self._decode.record.id, event.reason, event.unsupported)

    def resume(self, first_tokens: dict[int, int]) -> None:
        self.awaiting_resume = False
        self._decode.link.send(Command(resume=Command.Resume(job_id=self._job.id, first_tokens=first_tokens)))

    def end_choice(self, choice: int) -> None:
        if not self.awaiting_resume:  # until then, leaving it out of `resume` is enough
            self._decode.link.send(Command(release=Command.Release(job_id=self._job.id, choice=choice)))

    def _hand_to_decode_worker(self, command: Command) -> None:
        self._on_decode_worker = True
        self._decode.link.send(command)

    def _unbook_prefill(self) -> None:
        self._prefill.prefill_load -= self._prefill_load
        self._prefill_load = 0

    def _end_lease(self) -> None:
        if self._prefill_call:
            self._prefill_call.cancel()

    async def _relay_prefill(self) -> None:
        worker_id, has_sampled = self._prefill.record.id, False
        try:
            async with aclosing(self._prefill.link.prefill(self._job)) as batches:
                async for events in batches:
                    if isinstance(last := events[-1], Refused):
                        raise WorkerError(worker_id, last.reason, last.unsupported)
                    has_sampled |= isinstance(last, Token)
                    self.events.put(events)
            raise WorkerError(worker_id, "its call ended before the first token")
        except WorkerError as error:
            if not has_sampled:  # after that, the decode worker recomputes whatever it could not fetch
                self.events.close(error)
