"""What the front doors call: admits a request, and streams its answer."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Collection

from grpc import StatusCode

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError
from kvbaton_core.registry.interface import Registry
from kvbaton_core.results import Chunk
from kvbaton_core.rpc.peers import Peering
from kvbaton_core.settings import Settings
from router.errors import overloaded
from router.insight.history import History
from router.insight.ledger import Ledger
from router.insight.record import Shortage
from router.lifecycle.generation import Generation, RouterContext
from router.lifecycle.outbox import Outbox
from router.processing.output import OutputProcessor
from router.processing.request import RawRequest, RequestValidator
from router.processing.tokenizer import PromptTokenizer
from router.scheduling.booking import answer_tokens
from router.scheduling.placement import MOST_OVERTAKING, Room, shortage
from router.scheduling.queue import Admission
from router.workers.directory import WorkerDirectory

logger = logging.getLogger(__name__)
_TENANT_SHARE = 0.8  # of the open requests that other tenants leave free


class Dispatcher:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, registry: Registry, peering: Peering) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.model = checkpoint.name
        self.directory = WorkerDirectory(registry, checkpoint, peering)
        self.directory.ttft, self.directory.tpot = settings.ttft, settings.tpot
        self.ledger = Ledger(registry)
        self.history = History(registry)
        self.admission = Admission()
        self.directory.on_room = self.admission.wake
        self.starting = False
        """Set while the first workers load, so that early requests do not all land on whichever is quickest."""
        self._open: Counter[str] = Counter()  # by tenant
        self._placed_decisions = 0
        self._shortage: Shortage = ""  # what last held up the front of the queue, and so those behind it
        self._surroundings = RouterContext(settings, self.directory, self.ledger)
        self._tokenizer = PromptTokenizer(checkpoint)
        self.validator = RequestValidator(checkpoint, self._tokenizer)

    @property
    def context(self) -> int:
        """The most tokens that any worker takes in a prompt and its answer."""
        return max((worker.record.context for worker in self.directory.usable()), default=0)

    @property
    def active_requests(self) -> int:
        return self._open.total()

    def unavailable_reason(self) -> KvbatonError | None:
        """The error that even the smallest request would get now."""
        if self.starting:
            return KvbatonError(StatusCode.UNAVAILABLE, "the workers are still starting")
        if self.active_requests >= (limit := self.settings.max_requests):
            return overloaded(f"the router is at its limit of {limit} open requests")
        if not self.directory.usable():
            return KvbatonError(StatusCode.UNAVAILABLE, "no worker is ready")
        return None

    async def stream(
        self, raw: RawRequest, tenant: str, queue_timeout: float | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Raises `KvbatonError`. Closing it cancels the request. `queue_timeout` replaces `max_queue_seconds`."""
        if error := self.unavailable_reason() or self._over_share(tenant):
            self.history.turned_away(error)
            raise error
        queue_timeout = self.settings.max_queue_seconds if queue_timeout is None else queue_timeout
        outbox = Outbox()
        work = asyncio.create_task(
            self._serve(raw, tenant, queue_timeout, outbox)
        )  # apart, so that it waits for no client
        self._open[tenant] += 1
        work.add_done_callback(lambda _: self._open.subtract([tenant]))
        try:
            async for chunk in outbox:
                yield chunk
        finally:
            work.cancel()

    def _over_share(self, tenant: str) -> KvbatonError | None:
        own = self._open[tenant]
        if tenant and own >= _TENANT_SHARE * (self.settings.max_requests - self.active_requests + own):
            return overloaded(f"this API key has {own} requests open, which is its share of max_requests")
        return None

    async def _serve(self, raw: RawRequest, tenant: str, queue_timeout: float, outbox: Outbox) -> None:
        limit, generation = self.settings.request_timeout_seconds, None
        failure: KvbatonError | None = None
        try:
            async with asyncio.timeout(limit):
                request = await self.validator.validate(raw, self.context, tenant)
                generation = Generation(
                    request, OutputProcessor(request, self._tokenizer.backend), outbox, self._surroundings
                )
                await self._generate(generation, tenant, queue_timeout)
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
                self.history.ended(generation, tenant, failure)
            elif failure:
                self.history.turned_away(failure)
        await outbox.wait_until_read()

    async def _generate(self, generation: Generation, tenant: str, queue_timeout: float) -> None:
        if not generation.request.priority:
            await generation.run(await self._admit(generation, tenant, queue_timeout))
            return
        # In a line of their own, a tenant's decisions do not stand behind its long prompts.
        room = await self._admit(generation, f"decisions of {tenant}", queue_timeout)
        self._placed_decisions += 1
        try:
            await generation.run(room)
        finally:
            self._placed_decisions -= 1

    async def _admit(self, generation: Generation, line: str, queue_timeout: float) -> Room:
        request, began, had_queue = generation.request, time.monotonic(), self.admission.waiting > 0

        def look(kept: Collection[str]) -> Room:
            nonlocal had_queue
            room = generation.look_for_room(kept, request.priority and self._placed_decisions < MOST_OVERTAKING)
            if not room.workers:
                had_queue, self._shortage = True, shortage(self.directory, room)
            return room

        try:
            return await self.admission.wait_for_turn(
                line, len(request.prompt) + answer_tokens(request), queue_timeout, look
            )
        finally:
            if had_queue:
                generation.timeline.queued(time.monotonic() - began, self._shortage)
