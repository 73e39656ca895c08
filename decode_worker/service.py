"""The Decode service: one long call from each router, with its commands going in and its jobs' events coming out."""

import asyncio
from collections.abc import AsyncIterator

from decode_worker.handoff import DecodeStats, Handoff, Receiver
from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.image_processor import image_processor_of
from kvbaton_core.jobs import Job, JobEvent
from kvbaton_core.kv.transport import KvSource, Transport
from kvbaton_core.mailbox import Mailbox
from kvbaton_core.rpc.network import Context, when_call_ends
from kvbaton_core.rpc.wire import pack_batches, unpack_job
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs.worker_pb2_grpc import DecodeServicer
from kvbaton_core.tasks import Tasks
from kvbaton_core.tiers.cache import WorkerCache

_UNREAD_EVENTS = 16_384


class DecodeService(DecodeServicer):
    def __init__(
        self,
        worker_id: str,
        loop: EngineLoop,
        transport: Transport,
        stall_seconds: float,
        cache: WorkerCache | None = None,
    ) -> None:
        self.stats = DecodeStats()
        self._worker_id = worker_id
        self._receiver = Receiver(loop, transport, stall_seconds, self.stats)
        self._cache = cache or WorkerCache(loop)

    @property
    def handoffs(self) -> int:
        """The number of hand-offs whose transfer has not ended."""
        return len(self._receiver.transfers)

    async def Attach(self, commands: AsyncIterator[pb.Command], context: Context) -> AsyncIterator[pb.JobEvents]:
        session = _Session(self._receiver, self._cache, commands)
        when_call_ends(context, session.close)
        # The first message tells the router that the call is up.
        images = image_processor_of(self._receiver.loop.engine) is not None
        yield pb.JobEvents(worker_id=self._worker_id, scores_prompts=True, pauses_background=True, takes_images=images)
        async for events in session.events:
            for message in pack_batches(events):
                yield message


class _Session:
    """Owns one router's jobs on this worker."""

    def __init__(self, receiver: Receiver, cache: WorkerCache, commands: AsyncIterator[pb.Command]) -> None:
        self.events: Mailbox[JobEvent] = Mailbox(_UNREAD_EVENTS)
        self._receiver = receiver
        self._cache = cache
        self._loop = receiver.loop
        self._jobs: set[str] = set()
        self._handoffs: dict[str, tuple[Handoff, asyncio.Task[None]]] = {}
        self._tasks = Tasks()
        self._tasks.start(self._read_commands(commands))

    def close(self) -> None:
        self.events.close()
        self._tasks.cancel()
        for job_id in list(self._jobs):
            self._release(job_id)

    async def _read_commands(self, commands: AsyncIterator[pb.Command]) -> None:
        try:
            async for command in commands:
                if not self._dispatch(command):
                    self._receiver.stats.notices_ignored += 1
        finally:
            self.close()

    def _dispatch(self, command: pb.Command) -> bool:
        """Carries out a command. Returns False if it is a repeat, or is about a job that is not here."""
        match command.WhichOneof("kind"):
            case "run" if command.run.id not in self._jobs:
                self._run(unpack_job(command.run))
            case "reserve" if command.reserve.job.id not in self._jobs:
                job = unpack_job(command.reserve.job)
                self._reserve(job, KvSource(command.reserve.source_id, command.reserve.source_address, job.id))
            case "resume" if command.resume.job_id in self._handoffs and command.resume.first_tokens:
                return self._resume(command.resume)
            case "prefetch":
                self._cache.prefetch(unpack_job(command.prefetch))
            case "release" if command.release.job_id in self._jobs:
                job_id, choice = command.release.job_id, command.release.choice
                if command.release.HasField("choice"):
                    self._loop.submit(lambda engine: engine.abort(job_id, choice))
                else:
                    self._release(job_id, command.release.paused)
            case _:
                return False
        return True

    def _run(self, job: Job) -> None:
        if self._accept(job):
            self._cache.start(job, lambda engine: engine.add(job))

    def _reserve(self, job: Job, source: KvSource) -> None:
        if self._accept(job):
            handoff = Handoff(job, source, self._receiver)
            self._handoffs[job.id] = (handoff, self._tasks.start(handoff.run()))

    def _resume(self, command: pb.Command.Resume) -> bool:
        (handoff, _), first_tokens = self._handoffs[command.job_id], dict(command.first_tokens)
        if is_new := handoff.resume(first_tokens):
            self._cache.take_over(handoff.job, first_tokens, command.reused_tokens, command.saved_to)
        return is_new

    def _accept(self, job: Job) -> bool:
        self._jobs.add(job.id)
        self._loop.listen(job.id, self._report)
        if refusal := self._loop.refusal(job, job.sampling.max_tokens):
            self._report([refusal])
        return refusal is None

    def _report(self, events: list[JobEvent]) -> None:
        self.events.put(events)
        if self.events.closed:  # the router has stopped reading
            self.close()

    def _release(self, job_id: str, paused: bool = False) -> None:
        self._jobs.remove(job_id)
        self._cache.release(job_id, paused)
        _, task = self._handoffs.pop(job_id, (None, None))
        if task and task.cancel():  # its pages must not go to another job while a copy may still land in them
            task.add_done_callback(lambda _: self._loop.release(job_id))
        else:
            self._loop.release(job_id)
