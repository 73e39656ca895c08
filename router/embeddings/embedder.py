"""The entry point for every API's embedding requests: it admits one, runs it, and accounts for it."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import numpy as np
from grpc import StatusCode

from kvbaton_core.embeddings.results import Embeddings, Vectors
from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Priority
from kvbaton_core.results import Timings, Usage
from router.embeddings.inputs import InputReader, RawEmbedRequest
from router.embeddings.run import EmbeddingRun
from router.errors import is_overload, overloaded
from router.insight.record import Outcome, Record
from router.lifecycle.call import Call, this_call
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel
from router.processing.offload import off_loop_if_large

_MOST_HELD_BYTES = 512 << 20  # for each model
_TENANT_SHARE = 0.8  # of what others leave free
_SMALL_BYTES = 64 << 10
_INPUT_BYTES = 64  # what reading an input costs beside its text, as a size


@dataclass(slots=True)
class _Request:
    raw: RawEmbedRequest
    model: ServedModel
    tenant: str
    call: Call
    priority: Priority
    arrived_at: float = field(default_factory=time.monotonic)
    load_seconds: float = 0
    run: EmbeddingRun | None = None
    """Set once the request is accepted."""
    holdings: ExitStack = field(default_factory=ExitStack)
    """Gives back its share of the router's memory."""


class Embedder:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._held_bytes = defaultdict[ServedModel, Counter[tuple[str, bool]]](Counter)
        """For each model, by tenant and by whether the work is background."""

    @asynccontextmanager
    async def embed(
        self, raw: RawEmbedRequest, tenant: str, queue_timeout: float | None = None
    ) -> AsyncIterator[Embeddings]:
        """Yields a vector for each input, or raises `KvbatonError`. A fault in any input is raised before any work.

        The request stays open until the block ends, since its vectors take memory until the client has them.
        """
        dispatcher, call, model = self._dispatcher, this_call(), None
        call.priority = dispatcher.tenants.policy(tenant).grant(raw.priority)
        try:
            model = dispatcher.find(raw.model, "embed")
            call.model = model.name
            raw.check()
        except KvbatonError as error:
            dispatcher.history.note_refusal(error, tenant, call.priority, model.name if model else "")
            raise
        request, settings = _Request(raw, model, tenant, call, call.priority), model.settings
        queue_timeout = settings.max_queue_seconds if queue_timeout is None else queue_timeout
        with dispatcher.open_request(model, tenant, call), request.holdings:
            with self._accounting(request):
                try:
                    async with asyncio.timeout(limit := settings.request_timeout_seconds):
                        vectors = await self._run(request, queue_timeout)
                except TimeoutError:
                    message = f"the request ran past the server's limit of {limit:g} s (request_timeout_seconds)"
                    raise KvbatonError(StatusCode.DEADLINE_EXCEEDED, message) from None
            yield Embeddings(raw.client_id or call.id, model.name, vectors, call.usage, request.load_seconds)

    def embed_nothing(self, name: str) -> Embeddings:
        """Returns no vectors, or raises if no embedding model has this name."""
        model, call = self._dispatcher.find(name, "embed"), this_call()
        return Embeddings(call.id, model.name, np.empty((0, 1), np.float32), call.usage)

    async def _run(self, request: _Request, queue_timeout: float) -> Vectors:
        raw, model = request.raw, request.model
        if allowance := self._dispatcher.allowance(request.call, request.tenant):
            await allowance.open()
        self._hold(request, raw.held_bytes)
        request.load_seconds = await model.wait_until_loaded()
        record = next((worker.record for worker in model.directory.usable()), None)
        if not (record and record.embedding):
            raise KvbatonError(StatusCode.UNAVAILABLE, f"no worker of {model.name} is ready")
        shape = len(raw.inputs), raw.width(record.embedding)
        self._hold(request, 4 * shape[0] * shape[1])
        reader = InputReader(raw, model.validator.tokenizer.backend, record.embedding, record.context)
        effort = raw.size_bytes + _INPUT_BYTES * len(raw.inputs)
        inputs = await off_loop_if_large(effort, lambda: reader.read(model.checkpoint.vocab_size))
        run = EmbeddingRun(model, inputs, request.priority, has_prompt=raw.has_texts)
        if allowance:
            await allowance.take_prompt(run.tokens)
        request.run, vectors = run, np.empty(shape, np.float32)
        await run.fill(vectors, raw.unit_length or raw.dimensions is not None, queue_timeout)
        return vectors

    def _hold(self, request: _Request, size_bytes: int) -> None:
        """Counts memory that the request keeps, or raises if that would leave others no room. A little always fits."""
        held, share = self._held_bytes[request.model], (request.tenant, request.priority is Priority.BACKGROUND)
        room = _TENANT_SHARE * (_MOST_HELD_BYTES - (held.total() - held[share])) - held[share]
        if size_bytes > max(room, _SMALL_BYTES):
            limit = f"the router's limit of {_MOST_HELD_BYTES >> 20} MiB"
            raise overloaded(f"open embedding requests leave this one no room within {limit}")
        held[share] += size_bytes
        request.holdings.callback(held.subtract, {share: size_bytes})

    @contextmanager
    def _accounting(self, request: _Request) -> Iterator[None]:
        try:
            yield
        except KvbatonError as error:
            self._note_end(request, "refused" if is_overload(error) else "failed", error)
            raise
        except asyncio.CancelledError:
            self._note_end(request, "cancelled")
            raise
        self._note_end(request, "ok")

    def _note_end(self, request: _Request, outcome: Outcome, error: KvbatonError | None = None) -> None:
        dispatcher, model, call, run = self._dispatcher, request.model, request.call, request.run
        if not run:
            if error:
                dispatcher.history.note_refusal(error, request.tenant, request.priority, model.name)
            return
        seconds = time.monotonic() - request.arrived_at
        record = Record(
            id=request.raw.client_id or call.client_id or call.id,
            arrived_at=time.time() - seconds,
            router=dispatcher.history.router_id,
            outcome=outcome,
            error=error.code.name.lower() if error else "",
            choices=len(run.inputs),
            total_ms=seconds * 1000,
            admission_ms=0,
            waited_for="",
            timings=_timings(request, run, seconds),
            prefixes="",
            server_id=call.id if request.raw.client_id or call.client_id else "",
            priority=request.priority,
            model=model.name,
            task="embed",
        )
        dispatcher.history.note_end(record, request.tenant)
        model.demand.requests += outcome != "refused"
        if outcome == "ok":
            usage = Usage(run.tokens, 0, 0, run.tokens)
            dispatcher.usage.note(request.tenant, 1, usage, model.name)
            call.add_usage(usage, record.timings)
            # A large request takes long on any cluster, so only its wait says that there are too few workers.
            waited = record.timings.queue_ms / 1000 - request.load_seconds
            model.demand.missed += record.has_targets and waited > model.load.ttft
        elif outcome == "cancelled":
            call.abandoned_tokens += run.finished_tokens


def _timings(request: _Request, run: EmbeddingRun, seconds: float) -> Timings:
    waited = seconds if run.started_at is None else run.started_at - request.arrived_at
    worked = seconds - waited
    return Timings(
        cache_n=0,
        prompt_n=run.tokens,
        prompt_ms=worked * 1000,
        prompt_per_second=run.finished_tokens / worked if worked else 0,
        predicted_n=0,
        predicted_ms=0,
        predicted_per_second=0,
        queue_ms=waited * 1000,
        ttft_ms=seconds * 1000,
        transfer_ms=0,
        transfer_bytes=0,
        recomputed_n=0,
        migrations=run.migrations,
        placement="colocated" if run.worker_id else "",
        prefill_worker=run.worker_id,
        decode_worker=run.worker_id,
        priority=request.priority.value,
        load_ms=request.load_seconds * 1000,
    )
