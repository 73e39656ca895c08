"""The Encoder service: it queues routers' jobs, and runs their inputs in batches on the model's threads."""

import asyncio
import logging
import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from grpc import StatusCode

from kvbaton_core.embeddings.batching import Batcher, EmbeddingJob, Row
from kvbaton_core.embeddings.encoder import Encoder
from kvbaton_core.embeddings.results import Vectors
from kvbaton_core.errors import KvbatonError
from kvbaton_core.rpc.network import Context
from kvbaton_core.stubs.embedding_pb2 import Encoded, EncodeJob
from kvbaton_core.stubs.embedding_pb2_grpc import EncoderServicer
from kvbaton_core.tasks import stop_all, within

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Progress:
    inputs: list[np.ndarray]
    vectors: Vectors
    finished_rows: int = 0
    started_at: float = math.inf
    work_seconds: float = 0
    error: KvbatonError | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class EncoderService(EncoderServicer):
    def __init__(self, encoder: Encoder, step_tokens: int, step_timeout: float) -> None:
        self.encoder = encoder
        self._step_tokens = step_tokens
        self._step_timeout = step_timeout
        self._batcher = Batcher(step_tokens, encoder.lanes)
        self._threads = ThreadPoolExecutor(encoder.lanes, "encoder", encoder.set_threads)
        self._open: dict[EmbeddingJob, _Progress] = {}
        self._job_added = asyncio.Event()
        self._counts = Counter(steps=0, prompt_tokens_computed=0)

    def counters(self) -> dict[str, int]:
        return dict(self._counts, active_requests=len(self._open))

    async def Encode(self, request: EncodeJob, context: Context) -> Encoded:
        arrived_at, lengths = time.monotonic(), list(request.lengths)
        start_by = arrived_at + request.queue_seconds if request.HasField("queue_seconds") else math.inf
        job = EmbeddingJob(lengths, request.rank, request.has_prompt, start_by, request.request_tokens)
        inputs = np.split(np.frombuffer(request.tokens, "<u4"), np.cumsum(lengths)[:-1])
        progress = self._open[job] = _Progress(inputs, np.empty((len(lengths), self.encoder.format.dimensions), "<f4"))
        self._batcher.add(job)
        self._job_added.set()
        try:
            await progress.ended.wait()
        finally:
            self._batcher.remove(job)
            del self._open[job]
        if progress.error:
            await context.abort(progress.error.code, progress.error.message)
        waited = progress.started_at - arrived_at
        return Encoded(vectors=progress.vectors.tobytes(), queue_seconds=waited, work_seconds=progress.work_seconds)

    async def run(self) -> str:
        """Runs batches until the model hangs or breaks, and returns which it was."""
        lanes = [asyncio.create_task(self._run_lane()) for _ in range(self.encoder.lanes)]
        try:
            ended, _ = await asyncio.wait(lanes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop_all(lanes)
            self._threads.shutdown(wait=False)
        if isinstance(error := ended.pop().exception(), TimeoutError):
            return f"one step took over {self._step_timeout:g} s (step_timeout_seconds)"
        return f"its model failed: {error}"

    async def _run_lane(self) -> None:
        while True:
            for job in self._batcher.take_overdue(time.monotonic()):
                self._fail(job, StatusCode.RESOURCE_EXHAUSTED, "other jobs were ahead of it")
            if batch := self._batcher.take_batch():
                await self._run_batch(batch)
            else:
                self._job_added.clear()
                await self._job_added.wait()

    async def _run_batch(self, batch: list[Row]) -> None:
        """Runs a batch, or its halves if it fails. They need less memory, and a bad input then fails only its job."""
        if not (batch := [row for row in batch if self._is_wanted(row.job)]):
            return
        try:
            await self._run_pass(batch)
            return
        except TimeoutError:
            raise
        except Exception as error:  # the next pass must wait until this is dropped, as its frames hold the activations
            tokens, kind = batch[0].job.lengths[batch[0].number], type(error).__name__
            logger.error("a batch of %d inputs of up to %d tokens failed: %s: %s", len(batch), tokens, kind, str(error))
        if half := len(batch) // 2:
            await self._run_batch(batch[:half])
            await self._run_batch(batch[half:])
            return
        await self._encode([self.encoder.sample], has_prompt=False)  # this raises if the device is now of no use
        if self._is_wanted(job := batch[0].job):
            self._fail(job, StatusCode.INTERNAL, f"its model failed on an input of {tokens} tokens with {kind}")

    async def _run_pass(self, batch: list[Row]) -> None:
        rows, began_at = [(self._open[job], number) for job, number in batch], time.monotonic()
        inputs = [progress.inputs[number] for progress, number in rows]
        vectors = await self._encode(inputs, batch[0].job.has_prompt)
        self._counts.update(steps=1, prompt_tokens_computed=sum(map(len, inputs)))
        row_seconds = (time.monotonic() - began_at) / len(rows) / self.encoder.lanes
        for (progress, number), vector in zip(rows, vectors, strict=True):
            progress.vectors[number] = vector
            progress.started_at = min(progress.started_at, began_at)
            progress.work_seconds += row_seconds
            progress.finished_rows += 1
            if progress.finished_rows == len(progress.inputs):
                progress.ended.set()

    async def _encode(self, inputs: list[np.ndarray], has_prompt: bool) -> Vectors:
        running = self._threads.submit(self.encoder.encode, inputs, has_prompt)
        steps = math.ceil(sum(map(len, inputs)) / self._step_tokens)  # a long input cannot be run in chunks
        return await within(asyncio.wrap_future(running), steps * self._step_timeout)

    def _is_wanted(self, job: EmbeddingJob) -> bool:
        return job in self._open and not self._open[job].error

    def _fail(self, job: EmbeddingJob, code: StatusCode, reason: str) -> None:
        self._batcher.remove(job)
        self._open[job].error = KvbatonError(code, reason)
        self._open[job].ended.set()
