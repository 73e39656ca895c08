"""The entry point for every API: it checks the router's limits, runs a request, and streams its answer."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import AsyncGenerator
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
from kvbaton_core.settings import Settings
from kvbaton_core.tasks import stop_all
from kvbaton_core.tenants import Tenants
from router.errors import router_full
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

logger = logging.getLogger(__name__)
_TENANT_SHARE = 0.8  # of the open requests that other tenants leave free
_BACKGROUND_SHARE = 0.5  # of max_requests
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
        self.model = ServedModel(settings, checkpoint, registry, peering, self.tenants, chat_template)
        self.history = History(registry)
        self.limiter = Limiter(registry, self.tenants, settings.routers)
        self._ledger = AnswerLedger(registry)
        self.usage = UsageMeter(self.model.name, self._ledger)
        self.draining = False
        self._resume_secret = resume_secret or secrets.token_hex(32)
        self._open: dict[asyncio.Task[None], tuple[Call, Outbox]] = {}
        self._open_counts: Counter[tuple[str, bool]] = Counter()  # by tenant, and whether they are background

    @property
    def active_requests(self) -> int:
        return len(self._open)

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
        """Returns why there is no worker to serve a request, if there is none. Being busy is no such reason."""
        if self.model.starting:
            return KvbatonError(StatusCode.UNAVAILABLE, "the workers are still starting")
        if not self.model.directory.usable():
            return KvbatonError(StatusCode.UNAVAILABLE, "no worker is ready")
        return None

    def unready_reason(self) -> KvbatonError | None:
        """Returns why a load balancer should send its requests elsewhere, if it should."""
        draining = KvbatonError(StatusCode.UNAVAILABLE, "the router is draining") if self.draining else None
        return draining or self.not_serving_reason()

    def unavailable_reason(self) -> KvbatonError | None:
        """Returns the error that even the smallest request would get now, if any."""
        if not (error := self.not_serving_reason()) and self.active_requests >= (limit := self.settings.max_requests):
            return router_full(f"the router is at its limit of {limit} open requests")
        return error

    def allowance(self, call: Call, tenant: str) -> Allowance | None:
        """Returns the call's allowance, or None if its tenant has no limits."""
        if not call.allowance and self.tenants.policy(tenant).has_limits:
            call.allowance = Allowance(self.limiter, tenant)
        return call.allowance

    async def stream(
        self, raw: RawRequest, tenant: str, queue_timeout: float | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Yields the answer's chunks, or raises `KvbatonError`. Closing it cancels the request."""
        queue_timeout = self.settings.max_queue_seconds if queue_timeout is None else queue_timeout
        call, outbox = this_call(), Outbox()
        call.priority = self.model.priority_of(raw, tenant)
        kind = tenant, call.priority is Priority.BACKGROUND
        error = self.unavailable_reason() or self._over_share(*kind)
        if error := error or (None if raw.resume else self.model.early_refusal(raw, tenant, queue_timeout)):
            self.history.note_refusal(error, tenant, call.priority)
            raise error

        def forget(_: object) -> None:
            del self._open[work]
            self._open_counts[kind] -= 1
            call.prompt_stopped()

        work = asyncio.create_task(self._serve(raw, tenant, queue_timeout, call, outbox))  # it waits for no client
        self._open[work] = call, outbox
        self._open_counts[kind] += 1
        call.prompt_began()
        work.add_done_callback(forget)
        try:
            async for chunk in outbox:
                yield chunk
        finally:
            work.cancel()

    def _over_share(self, tenant: str, background: bool) -> KvbatonError | None:
        limit = self.settings.max_requests * (_BACKGROUND_SHARE if background else 1)
        own, reason = self._open_counts[tenant, background], "BACKGROUND_FULL" if background else "ROUTER_FULL"
        if self.active_requests >= limit:
            return router_full("background requests must wait while half of max_requests are open", reason)
        if tenant and own >= _TENANT_SHARE * (limit - (self.active_requests - own)):
            return router_full(f"this API key has {own} requests open, which is its share of max_requests", reason)
        return None

    async def _serve(self, raw: RawRequest, tenant: str, queue_timeout: float, call: Call, outbox: Outbox) -> None:
        limit, generation = self.settings.request_timeout_seconds, None
        failure: KvbatonError | None = None
        try:
            async with asyncio.timeout(limit):
                request, was_admitted = await self._accept(raw, tenant, call)
                generation = Generation(request, self.model, self.history, outbox)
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
                self.model.note_end(record)
                server_id = generation.request.job_prefix if record.id != generation.request.job_prefix else ""
                self.history.note_end(replace(record, server_id=server_id), tenant)
            elif failure:
                self.history.note_refusal(failure, tenant, call.priority)
        await outbox.wait_until_read()

    async def _accept(self, raw: RawRequest, tenant: str, call: Call) -> tuple[Request, bool]:
        """Validates the request and charges it to its limits. Returns also whether an earlier call had its turn."""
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
        request = await self.model.validator.validate(raw, self.model.context_len, tenant)
        if call.resumable:
            await call.resumable.bind(request, self.model.checkpoint)
        if allowance:
            await allowance.take_prompt(len(request.prompt))
        return request, was_admitted

    def _count_usage(self, record: Record, usage: Usage, tenant: str, call: Call, outbox: Outbox) -> None:
        """Counts a prompt that has ended as its answer's `usage` does, whatever was computed again on the way."""
        timings = record.timings
        if timings.predicted_n or outbox.has_output:  # a prompt's log probabilities come before any token
            if call.resumable:
                self.usage.note_resumable(tenant, usage, call.resumable.counted_mark(usage.total_tokens))
            else:
                self.usage.note(tenant, requests=int(not call.usage.total_tokens), usage=usage)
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
