"""Runs one request's inputs as jobs on the model's workers, and runs again any job whose worker is lost."""

import asyncio
import time
from collections.abc import Iterator

import numpy as np
from grpc import StatusCode
from grpc.aio import AioRpcError

from kvbaton_core.embeddings.results import Vectors
from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Priority
from kvbaton_core.stubs.embedding_pb2 import Encoded, EncodeJob
from router.errors import overloaded
from router.lifecycle.served_model import ServedModel
from router.scheduling.retries import RetryState, WorkerLostError
from router.workers.state import WorkerState

_JOB_STEPS = 4
_JOB_VALUES = 1 << 20
_JOBS_FOR_A_WORKER = 2  # so that it has the next at hand
_RETRY_SECONDS = 0.1  # for the connection to notice a loss too
_LEAST_QUEUE_SECONDS = 0.1


class EmbeddingRun:
    """Only a few of its jobs are at the workers at a time, which bounds their queues and what a loss costs."""

    def __init__(self, model: ServedModel, inputs: list[np.ndarray], priority: Priority, has_prompt: bool) -> None:
        self.inputs = inputs
        self.tokens = sum(map(len, inputs))
        self.finished_tokens = self.migrations = 0
        self.started_at: float | None = None
        self.worker_id = ""
        self._model = model
        self._rank = list(Priority).index(priority)
        self._has_prompt = has_prompt

    async def fill(self, vectors: Vectors, unit_length: bool, queue_timeout: float) -> None:
        """Writes the start of each input's vector to its row, or raises `KvbatonError`."""
        await self._wait_for_worker(set())
        workers = self._model.directory.usable()
        jobs = enumerate(self._divide(workers))

        async def keep_running() -> None:
            for place, numbers in jobs:
                # Only the first may be refused, or finished work would be thrown away.
                rows = (await self._run_job(numbers, None if place else queue_timeout))[:, : vectors.shape[1]]
                norms = np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12) if unit_length else 1
                vectors[numbers] = rows / norms

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(len(self.inputs), _JOBS_FOR_A_WORKER * len(workers))):
                    group.create_task(keep_running())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _divide(self, workers: list[WorkerState]) -> Iterator[list[int]]:
        """Yields the numbers of each job's inputs. Those of one length stay together, and every worker gets some."""
        record = workers[0].record
        assert record.embedding
        most_tokens = min(_JOB_STEPS * record.step_tokens, max(record.step_tokens, self.tokens / len(workers)))
        most_inputs = _JOB_VALUES // record.embedding.dimensions
        numbers, tokens = [], 0
        for number in sorted(range(len(self.inputs)), key=lambda number: -len(self.inputs[number])):
            numbers.append(number)
            tokens += len(self.inputs[number])
            if tokens >= most_tokens or len(numbers) >= most_inputs:
                yield numbers
                numbers, tokens = [], 0
        if numbers:
            yield numbers

    async def _run_job(self, numbers: list[int], queue_timeout: float | None) -> Vectors:
        inputs, settings = [self.inputs[number] for number in numbers], self._model.settings
        job = EncodeJob(
            tokens=np.concatenate(inputs).tobytes(),
            lengths=map(len, inputs),
            rank=self._rank,
            queue_seconds=None if queue_timeout is None else max(queue_timeout, _LEAST_QUEUE_SECONDS),
            has_prompt=self._has_prompt,
            request_tokens=self.tokens - self.finished_tokens,
        )
        retries, failed = RetryState(settings.max_tries, settings.recovery_seconds, self._model.clock), set[str]()
        while True:
            worker = await self._wait_for_worker(failed)
            try:
                return np.frombuffer((await self._send(job, worker)).vectors, "<f4").reshape(len(inputs), -1)
            except AioRpcError as error:
                if error.code() is StatusCode.RESOURCE_EXHAUSTED:
                    self._model.demand.refused += 1
                    problem = f"the workers could not start on the request within {queue_timeout:g} s"
                    raise overloaded(problem, job.queue_seconds) from None
                retries.note_failure(WorkerLostError(worker.record, error.details() or error.code().name), had_job=True)
            failed.add(worker.record.id)
            self.migrations += 1
            job.ClearField("queue_seconds")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _send(self, job: EncodeJob, worker: WorkerState) -> Encoded:
        tokens, sent_at = sum(job.lengths), time.monotonic()
        worker.prefill_load += tokens
        try:
            reply = await worker.connection.encode(job)
        finally:
            worker.prefill_load -= tokens
        started_at = sent_at + reply.queue_seconds
        self.started_at, self.worker_id = min(self.started_at or started_at, started_at), worker.record.id
        self.finished_tokens += tokens
        self._model.demand.prefill += reply.work_seconds
        return reply

    async def _wait_for_worker(self, failed: set[str]) -> WorkerState:
        """Returns the least loaded worker, preferring one that has not failed the job."""
        give_up_at = time.monotonic() + (seconds := self._model.settings.recovery_seconds)
        while not (workers := self._model.directory.usable()):
            if time.monotonic() >= give_up_at:
                message = f"no worker could take the request for {seconds:g} s (recovery_seconds)"
                raise KvbatonError(StatusCode.UNAVAILABLE, message)
            await asyncio.sleep(_RETRY_SECONDS)
        return min(workers, key=lambda each: (each.record.id in failed, each.prefill_load + each.others_prefill_load))
