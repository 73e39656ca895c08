"""The entry point for every API: it checks the router's limits, runs a request, and streams its answer."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from grpc import StatusCode

from kvbaton_core.chat_templates import ChatTemplates
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Priority
from kvbaton_core.registry.interface import Registry
from kvbaton_core.results import Chunk, Usage
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import Settings, Task
from kvbaton_core.tasks import stop_all
from kvbaton_core.tenants import Tenants
from router.insight.history import History
from router.insight.record import Record
from router.lifecycle.allowance import Allowance
from router.lifecycle.call import Call, this_call
from router.lifecycle.catalog import ModelCatalog
from router.lifecycle.generation import Generation
from router.lifecycle.limiter import Limiter
from router.lifecycle.open_requests import OpenRequests, Share
from router.lifecycle.outbox import Outbox
from router.lifecycle.resume import AnswerLedger, Resumable
from router.lifecycle.served_model import ServedModel
from router.lifecycle.usage import UsageMeter
from router.processing.offload import off_loop_if_large
from router.processing.request import RawRequest, Request
from router.workers.directory import RegistryMirror

logger = logging.getLogger(__name__)
_CHARGE_SECONDS = 0.5


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        registry: Registry,
        peering: Peering,
        chat_template: ChatTemplates | None = None,
        resume_secret: str = "",
    ) -> None:
        """Routers that share a `resume_secret` take each other's resume tokens."""
        self.settings = settings
        self.registry = registry
        self.tenants = Tenants()
        self.history = History(registry)
        self.mirror = RegistryMirror(registry, peering)
        self.catalog = ModelCatalog()
        self.models = self.catalog.models
        self.model = self.add_model(settings, checkpoint, chat_template)
        """The default model."""
        self.limiter = Limiter(registry, self.tenants, settings.routers)
        self._ledger = AnswerLedger(registry)
        self.usage = UsageMeter(self.model.name, self._ledger)
        self.draining = False
        self._resume_secret = resume_secret or secrets.token_hex(32)
        self._open: dict[asyncio.Task[None], tuple[Call, Outbox, ServedModel]] = {}
        self._counts = OpenRequests(lambda: self.settings.max_requests, self.models)

    @property
    def active_requests(self) -> int:
        return self._counts.count

    def add_model(
        self, settings: Settings, checkpoint: Checkpoint, chat_template: ChatTemplates | None = None
    ) -> ServedModel:
        """Adds a model, which must be done before the server starts."""
        if settings.model_id in self.mirror.directories:
            raise ValueError(f"two models have the id {settings.model_id!r}")
        model = ServedModel(settings, checkpoint, self.mirror, self.tenants, chat_template)
        self.catalog.add(model)
        self.mirror.directories[settings.model_id] = model.directory
        self.model = self.catalog.default
        if len(self.models) > 1:
            self.history.default_model = self.model.name
        return model

    def find(self, name: str, task: Task | None = None) -> ServedModel:
        """Returns the model with this name, alias or adapter. Raises if there is none, or if it has another task."""
        return self.catalog.find(name, task)

    def adapters_in_use(self, model_id: str = "") -> set[str]:
        """Returns the hashes of a model's adapters that open requests have, or that new ones would get."""
        models = [model for model in self.models if model.settings.model_id == model_id]
        named = {adapter for model in models for adapter in model.adapters.values()}
        return named | {call.adapter[1] for call, _, model in self._open.values() if call.adapter and model in models}

    async def run(self) -> None:
        """Shares this router's accounts with the others, until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            for work in (self.history.run(), self.limiter.run(), self.usage.run(), self._charge_output()):
                group.create_task(work)

    async def close(self) -> None:
        """Ends the requests that are still open, and sends the last of the accounts."""
        for _, outbox, _ in self._open.values():
            outbox.close(KvbatonError(StatusCode.UNAVAILABLE, "the router has stopped"))
        await stop_all(list(self._open))
        await asyncio.gather(self.usage.close(), self.history.close())

    def not_serving_reason(self) -> KvbatonError | None:
        """Returns why no model has a worker to serve a request, if none has. Being busy is no such reason."""
        if not (error := self.model.not_serving_reason()):
            return None
        return error if all(model.not_serving_reason() for model in self.models) else None

    def unready_reason(self) -> KvbatonError | None:
        """Returns why a load balancer should send its requests elsewhere, if it should."""
        draining = KvbatonError(StatusCode.UNAVAILABLE, "the router is draining") if self.draining else None
        return draining or self.not_serving_reason()

    def unavailable_reason(self) -> KvbatonError | None:
        """Returns the error that even the smallest request would get now, if any."""
        return self.not_serving_reason() or self._counts.over_limit()

    def model_refusal(self, model: ServedModel) -> KvbatonError | None:
        """Returns the error that even the smallest request for this model would get now, if any."""
        if model.on_demand and model.load_error:
            model.on_demand.was_wanted = True  # so that the supervisor goes on trying
        if len(self.models) > 1:
            if error := model.not_serving_reason():
                return KvbatonError(error.code, f"{model.name}: {error.message}", reason=error.reason)
            if error := self._counts.over_model_share(model):
                return error
        return self.unavailable_reason()

    def allowance(self, call: Call, tenant: str) -> Allowance | None:
        """Returns the call's allowance, or None if its tenant has no limits."""
        if not call.allowance and self.tenants.policy(tenant).has_limits:
            call.allowance = Allowance(self.limiter, tenant)
        return call.allowance

    async def stream(
        self, raw: RawRequest, tenant: str, queue_timeout: float | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Yields the answer's chunks, or raises `KvbatonError`. Closing it cancels the request."""
        call, outbox = this_call(), Outbox()
        model = None
        try:
            model = self.find(raw.model, "generate")
            queue_timeout = model.settings.max_queue_seconds if queue_timeout is None else queue_timeout
            call.model, call.priority = model.name, model.priority_of(raw, tenant)
            share, image_bytes = (model, tenant, call.priority is Priority.BACKGROUND), _image_bytes(raw)
            error = self._refusal(share, image_bytes)
            if error := error or (None if raw.resume else model.early_refusal(raw, tenant, queue_timeout)):
                raise error
        except KvbatonError as refusal:
            self.history.note_refusal(refusal, tenant, call.priority, model.name if model else "")
            raise

        def forget(_: object) -> None:
            del self._open[work]
            self._counts.add(share, -1, image_bytes)
            call.prompt_stopped()

        serving = self._serve(raw, model, tenant, queue_timeout, call, outbox)
        work = asyncio.create_task(serving)  # it waits for no client
        self._open[work] = call, outbox, model
        self._counts.add(share, 1, image_bytes)
        call.prompt_began()
        work.add_done_callback(forget)
        try:
            async for chunk in outbox:
                yield chunk
        finally:
            work.cancel()

    @contextmanager
    def open_request(
        self, model: ServedModel, tenant: str, call: Call, raw: RawRequest | None = None
    ) -> Iterator[None]:
        """Counts work that is no stream as an open request, or raises the refusal that a stream would get."""
        call.model = model.name
        share, image_bytes = (model, tenant, call.priority is Priority.BACKGROUND), _image_bytes(raw) if raw else 0
        if error := self._refusal(share, image_bytes):
            self.history.note_refusal(error, tenant, call.priority, model.name)
            raise error
        self._counts.add(share, 1, image_bytes)
        call.prompt_began()
        try:
            yield
        finally:
            self._counts.add(share, -1, image_bytes)
            call.prompt_stopped()

    def _refusal(self, share: Share, image_bytes: int) -> KvbatonError | None:
        error = self.model_refusal(share[0]) or self._counts.over_share(share)
        return error or (self._counts.over_image_share(share) if image_bytes else None)

    async def _serve(
        self, raw: RawRequest, model: ServedModel, tenant: str, queue_timeout: float, call: Call, outbox: Outbox
    ) -> None:
        limit, generation = self.settings.request_timeout_seconds, None
        failure: KvbatonError | None = None
        try:
            async with asyncio.timeout(limit):
                request, was_admitted, load_seconds = await self._accept(raw, model, tenant, call)
                adapter_name = call.adapter[0] if call.adapter else ""
                generation = Generation(request, model, self.history, outbox, adapter_name)
                generation.note_load(load_seconds)
                if raw.resume and call.resumable:
                    await generation.replay(raw.resume, call.resumable)
                await generation.run(tenant, queue_timeout, was_admitted)
        except KvbatonError as error:
            failure = error.with_traceback(None)  # which leads back to this frame, and so to the prompt
        except TimeoutError:
            message = f"the request ran past the server's limit of {limit:g} s (request_timeout_seconds)"
            failure = KvbatonError(StatusCode.DEADLINE_EXCEEDED, message)
        except Exception:
            logger.exception("request %s failed", generation.request.id if generation else "with no id yet")
            failure = KvbatonError(StatusCode.INTERNAL, "the router failed; its log has the details")
        finally:
            outbox.close(failure)
            if generation:
                record = generation.record(failure)
                usage = generation.usage(is_decision=bool(raw.label_ids))
                self._count_usage(record, usage, tenant, call, outbox)
                model.note_end(record)
                server_id = generation.request.job_prefix if record.id != generation.request.job_prefix else ""
                self.history.note_end(replace(record, server_id=server_id), tenant)
            elif failure:
                self.history.note_refusal(failure, tenant, call.priority, model.name)
        await outbox.wait_until_read()

    async def _accept(
        self, raw: RawRequest, model: ServedModel, tenant: str, call: Call
    ) -> tuple[Request, bool, float]:
        """Validates the request and charges it to its limits.

        Returns also whether an earlier call had its turn, and the seconds that it waited for an idle model.
        """
        allowance = None if raw.label_ids else self.allowance(call, tenant)  # a decision claims for all its prompts
        was_admitted = False
        if raw.digest:
            size_bytes = raw.size_bytes if raw.resume else 0
            call.resumable = await off_loop_if_large(size_bytes, partial(Resumable, raw, tenant, self._resume_secret))
            raw = call.resumable.pin(raw)
            was_admitted = await self._ledger.redeem(call.resumable, self.settings.request_timeout_seconds)
        if allowance and raw.resume and was_admitted:
            await allowance.reopen(len(raw.resume.token_ids))
        elif allowance:
            await allowance.open()
        if model.on_demand:
            request, load_seconds = await model.validate_and_load(raw, tenant, call)
        else:
            request, load_seconds = await model.validate(raw, tenant, call), 0.0
        if call.resumable:
            await call.resumable.bind(request, model.checkpoint)
        if allowance:
            await allowance.take_prompt(len(request.prompt))
        return request, was_admitted, load_seconds

    def _count_usage(self, record: Record, usage: Usage, tenant: str, call: Call, outbox: Outbox) -> None:
        """Counts a prompt that has ended as its answer's `usage` does, whatever was computed again on the way."""
        timings, name = record.timings, record.adapter or record.model
        if timings.predicted_n or outbox.has_output:  # a prompt's log probabilities come before any token
            if call.resumable:
                self.usage.note_resumable(tenant, usage, call.resumable.counted_mark(usage.total_tokens), name)
            else:
                self.usage.note(tenant, requests=int(not call.usage.total_tokens), usage=usage, model=name)
            call.add_usage(usage, timings)
        elif record.outcome == "cancelled" and timings.prompt_ms:
            call.abandoned_tokens += record.prompt_tokens

    async def _charge_output(self) -> None:
        """Charges the tokens of running answers to their limits, so that a long one counts before it ends."""
        while True:
            await asyncio.sleep(_CHARGE_SECONDS)
            for call, outbox, _ in self._open.values():
                if call.allowance:
                    call.allowance.charge(outbox.uncharged_tokens)
                    outbox.uncharged_tokens = 0


def _image_bytes(raw: RawRequest) -> int:
    return sum(len(image.data) for message in raw.chat.messages for image in message.images) if raw.chat else 0
