"""The entry point for every API: it checks the router's limits, runs a request, and streams its answer."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from grpc import StatusCode

from kvbaton_core.chat_templates import ChatTemplates
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError, SetupError
from kvbaton_core.jobs import Priority
from kvbaton_core.registry.interface import Registry
from kvbaton_core.results import Chunk, Usage
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import Settings, Task
from kvbaton_core.tasks import stop_all
from kvbaton_core.tenants import Tenants
from router.errors import model_not_found, router_full, wrong_task
from router.insight.history import History
from router.insight.record import Record
from router.lifecycle.allowance import Allowance
from router.lifecycle.call import Call, this_call
from router.lifecycle.generation import Generation
from router.lifecycle.limiter import Limiter
from router.lifecycle.outbox import Outbox
from router.lifecycle.resume import AnswerLedger, Resumable
from router.lifecycle.served_model import ServedModel
from router.lifecycle.usage import UsageMeter
from router.processing.offload import off_loop_if_large
from router.processing.request import RawRequest, Request
from router.workers.directory import RegistryMirror

logger = logging.getLogger(__name__)
_TENANT_SHARE = 0.8  # of the open requests that other tenants leave free
_MODEL_SHARE = 0.8  # of those that other models leave free
_BACKGROUND_SHARE = 0.5  # of max_requests
_CHARGE_SECONDS = 0.5

_Share = tuple[ServedModel, str, bool]  # a model, a tenant, and whether the requests are background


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
        self.models: list[ServedModel] = []
        self.missing: dict[str, str] = {}
        """Why the router lacks a model of the settings, by each spelling of its names; "" is the default model's."""
        self._by_spelling: dict[str, ServedModel] = {}
        self.model = self.add_model(settings, checkpoint, chat_template)
        """The model for a request that names none: the first that generates, if any does."""
        self.limiter = Limiter(registry, self.tenants, settings.routers)
        self._ledger = AnswerLedger(registry)
        self.usage = UsageMeter(self.model.name, self._ledger)
        self.draining = False
        self._resume_secret = resume_secret or secrets.token_hex(32)
        self.active_requests = 0
        self._open: dict[asyncio.Task[None], tuple[Call, Outbox]] = {}
        self._open_counts: Counter[_Share] = Counter()

    def add_model(
        self, settings: Settings, checkpoint: Checkpoint, chat_template: ChatTemplates | None = None
    ) -> ServedModel:
        """Adds a model, which must be done before the server starts."""
        model = ServedModel(settings, checkpoint, self.mirror, self.tenants, chat_template)
        if taken := model.spellings & self._by_spelling.keys():
            raise SetupError(f"two models are named {min(taken)}; give one of them another served_model_name")
        if settings.model_id in self.mirror.directories:
            raise ValueError(f"two models have the id {settings.model_id!r}")
        self._by_spelling |= dict.fromkeys(model.spellings, model)
        self.mirror.directories[settings.model_id] = model.directory
        self.models.append(model)
        self.model = self._first_for("generate") or self.models[0]
        if len(self.models) > 1:
            self.history.default_model = self.model.name
        return model

    def find(self, name: str, task: Task | None = None) -> ServedModel:
        """Returns the model with this name, alias or adapter. Raises if there is none, or if it has another task."""
        if (problem := self.missing.get(name.lower())) and (name or task != "embed"):
            raise KvbatonError(StatusCode.UNAVAILABLE, problem, reason="LOAD_FAILED")
        if not name:
            model = self._first_for(task) or self.model
        elif found := self._by_spelling.get(name.lower()) or self._with_adapter(name):
            model = found
        else:
            raise model_not_found(name, [each for model in self.models for each in (model.name, *model.adapters)])
        if task and model.task != task:
            able = self._first_for(task)
            raise wrong_task(name or model.name, task, able.name if able else "")
        return model

    def _first_for(self, task: Task | None) -> ServedModel | None:
        return next((model for model in self.models if model.task == task), None)

    def _with_adapter(self, name: str) -> ServedModel | None:
        return next((model for model in self.models if model.adapter_named(name)), None)

    def adapters_in_use(self) -> set[str]:
        """Returns the hashes of the adapters that open requests have, or that new ones would get."""
        named = {adapter for model in self.models for adapter in model.adapters.values()}
        return named | {call.adapter[1] for call, _ in self._open.values() if call.adapter}

    async def run(self) -> None:
        """Shares this router's accounts with the others, until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            for work in (self.history.run(), self.limiter.run(), self.usage.run(), self._charge_output()):
                group.create_task(work)

    async def close(self) -> None:
        """Ends the requests that are still open, and sends the last of the accounts."""
        for _, outbox in self._open.values():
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
        if not (error := self.not_serving_reason()) and self.active_requests >= (limit := self.settings.max_requests):
            return router_full(f"the router is at its limit of {limit} open requests")
        return error

    def model_refusal(self, model: ServedModel) -> KvbatonError | None:
        """Returns the error that even the smallest request for this model would get now, if any."""
        if model.on_demand and model.on_demand.load_error:
            model.on_demand.was_wanted = True  # so that the supervisor goes on trying
        if len(self.models) > 1:
            if error := model.not_serving_reason():
                return KvbatonError(error.code, f"{model.name}: {error.message}", reason=error.reason)
            if (count := model.active_requests) >= self._room_for(model) > 0:
                return router_full(f"{model.name} has {count} requests open, which is its share of max_requests")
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
            call.priority = model.priority_of(raw, tenant)
            share = model, tenant, call.priority is Priority.BACKGROUND
            error = self.model_refusal(model) or self._over_share(*share)
            if error := error or (None if raw.resume else model.early_refusal(raw, tenant, queue_timeout)):
                raise error
        except KvbatonError as refusal:
            self.history.note_refusal(refusal, tenant, call.priority, model.name if model else "")
            raise

        def forget(_: object) -> None:
            del self._open[work]
            self._count_open(share, -1)
            call.prompt_stopped()

        serving = self._serve(raw, model, tenant, queue_timeout, call, outbox)
        work = asyncio.create_task(serving)  # it waits for no client
        self._open[work] = call, outbox
        self._count_open(share, 1)
        call.prompt_began()
        work.add_done_callback(forget)
        try:
            async for chunk in outbox:
                yield chunk
        finally:
            work.cancel()

    @contextmanager
    def open_request(self, model: ServedModel, tenant: str, call: Call) -> Iterator[None]:
        """Counts work that is no stream as an open request, or raises the refusal that a stream would get."""
        share = model, tenant, call.priority is Priority.BACKGROUND
        if error := self.model_refusal(model) or self._over_share(*share):
            self.history.note_refusal(error, tenant, call.priority, model.name)
            raise error
        self._count_open(share, 1)
        call.prompt_began()
        try:
            yield
        finally:
            self._count_open(share, -1)
            call.prompt_stopped()

    def _count_open(self, share: _Share, change: int) -> None:
        self.active_requests += change
        share[0].active_requests += change
        self._open_counts[share] += change

    def _room_for(self, model: ServedModel) -> int:
        """Returns how many requests a model may have open. One of several always leaves room for the others."""
        left = self.settings.max_requests - (self.active_requests - model.active_requests)
        return left if len(self.models) == 1 or left <= 1 else int(_MODEL_SHARE * left)

    def _over_share(self, model: ServedModel, tenant: str, background: bool) -> KvbatonError | None:
        if not (tenant or background):
            return None
        limit = self._room_for(model) * (_BACKGROUND_SHARE if background else 1)
        own, reason = self._open_counts[model, tenant, background], "BACKGROUND_FULL" if background else "ROUTER_FULL"
        if model.active_requests >= limit:
            return router_full("background requests must wait while half of max_requests are open", reason)
        if tenant and own >= _TENANT_SHARE * (limit - (model.active_requests - own)):
            return router_full(f"this API key has {own} requests open, which is its share of max_requests", reason)
        return None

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
            request, load_seconds = await _validate_and_load(raw, model, tenant, call)
        else:
            request, load_seconds = await _validate(raw, model, tenant, call), 0.0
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
            for call, outbox in self._open.values():
                if call.allowance:
                    call.allowance.charge(outbox.uncharged_tokens)
                    outbox.uncharged_tokens = 0


def _validate(raw: RawRequest, model: ServedModel, tenant: str, call: Call) -> Awaitable[Request]:
    if not raw.model or raw.model.lower() in model.spellings:
        return model.validator.validate(raw, model.context_len, tenant)
    call.adapter = call.adapter or model.current_adapter(raw.model)
    return model.validator.validate(raw, model.context_len, tenant, call.adapter[1])


async def _validate_and_load(raw: RawRequest, model: ServedModel, tenant: str, call: Call) -> tuple[Request, float]:
    """Returns a request for a model that may be idle, and the seconds until that had a worker."""
    arrived_at, was_idle = time.monotonic(), model.state != "serving"
    if was_idle:  # bad input wakes nothing; but only the workers know their context and adapters, so it is done again
        await model.validator.validate(replace(raw, model=""), model.context_len, tenant)
    await model.wait_until_loaded()
    load_seconds = time.monotonic() - arrived_at if was_idle else 0.0
    return replace(await _validate(raw, model, tenant, call), arrived_at=arrived_at), load_seconds
