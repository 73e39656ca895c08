"""The entry point for every API: it checks the router's limits, runs a request, and streams its answer."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import replace

from grpc import StatusCode

from kvbaton_core.chat_templates import ChatTemplates
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError
from kvbaton_core.registry.interface import Registry
from kvbaton_core.results import Chunk
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import Settings
from kvbaton_core.tenants import Tenants
from router.errors import overloaded
from router.insight.history import History
from router.lifecycle.generation import Generation
from router.lifecycle.outbox import Outbox
from router.lifecycle.served_model import ServedModel
from router.processing.request import RawRequest

logger = logging.getLogger(__name__)
_TENANT_SHARE = 0.8  # of the open requests that other tenants leave free


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        registry: Registry,
        peering: Peering,
        chat_template: ChatTemplates | None = None,
    ) -> None:
        self.settings = settings
        self.registry = registry
        self.tenants = Tenants()
        self.model = ServedModel(settings, checkpoint, registry, peering, self.tenants, chat_template)
        self.history = History(registry)
        self._open: Counter[str] = Counter()  # by tenant

    @property
    def active_requests(self) -> int:
        return self._open.total()

    async def run(self) -> None:
        """Shares this router's accounts with the others, until it is cancelled."""
        await self.history.run()

    async def close(self) -> None:
        """Sends the last of them."""
        await self.history.close()

    def unavailable_reason(self) -> KvbatonError | None:
        """Returns the error that even the smallest request would get now, if any."""
        if self.model.starting:
            return KvbatonError(StatusCode.UNAVAILABLE, "the workers are still starting")
        if self.active_requests >= (limit := self.settings.max_requests):
            return overloaded(f"the router is at its limit of {limit} open requests")
        if not self.model.directory.usable():
            return KvbatonError(StatusCode.UNAVAILABLE, "no worker is ready")
        return None

    async def stream(
        self, raw: RawRequest, tenant: str, queue_timeout: float | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Yields the answer's chunks, or raises `KvbatonError`. Closing it cancels the request."""
        queue_timeout = self.settings.max_queue_seconds if queue_timeout is None else queue_timeout
        if error := (
            self.unavailable_reason()
            or self._over_share(tenant)
            or self.model.early_refusal(raw, tenant, queue_timeout)
        ):
            self.history.note_refusal(error)
            raise error
        outbox = Outbox()
        work = asyncio.create_task(self._serve(raw, tenant, queue_timeout, outbox))  # so that it waits for no client
        self._open[tenant] += 1
        work.add_done_callback(lambda _: self._open.subtract([tenant]))
        try:
            async for chunk in outbox:
                yield chunk
        finally:
            work.cancel()

    def _over_share(self, tenant: str) -> KvbatonError | None:
        own = self._open[tenant]
        left_by_others = self.settings.max_requests - (self.active_requests - own)
        if tenant and own >= _TENANT_SHARE * left_by_others:
            return overloaded(f"this API key has {own} requests open, which is its share of max_requests")
        return None

    async def _serve(self, raw: RawRequest, tenant: str, queue_timeout: float, outbox: Outbox) -> None:
        limit, generation = self.settings.request_timeout_seconds, None
        failure: KvbatonError | None = None
        try:
            async with asyncio.timeout(limit):
                request = await self.model.validator.validate(raw, self.model.context_len, tenant)
                generation = Generation(request, self.model, self.history, outbox)
                await generation.run(tenant, queue_timeout)
        except KvbatonError as error:
            failure = error
        except TimeoutError:
            message = f"the request ran past the server's limit of {limit:g} s (request_timeout_seconds)"
            failure = KvbatonError(StatusCode.DEADLINE_EXCEEDED, message)
        except Exception:
            logger.exception("request %s failed", generation.request.id if generation else "with no id yet")
            failure = KvbatonError(StatusCode.INTERNAL, "the router failed; its log has the details")
        finally:
            outbox.close(failure)
            if generation:
                server_id = generation.request.job_prefix if raw.client_id else ""
                self.history.note_end(replace(generation.record(failure), server_id=server_id), tenant)
            elif failure:
                self.history.note_refusal(failure)
        await outbox.wait_until_read()
