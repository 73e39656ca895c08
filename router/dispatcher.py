"""What the front doors call: admits a request, and streams its answer."""

import asyncio
import logging
from collections.abc import AsyncGenerator

from grpc import StatusCode

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError
from kvbaton_core.mailbox import MailboxFullError
from kvbaton_core.peers import Peering
from kvbaton_core.registry.interface import Registry
from kvbaton_core.results import Chunk
from kvbaton_core.settings import Settings
from router.answer import Answer
from router.generation import Generation
from router.ledger import Ledger
from router.request import Ask, RequestValidator
from router.tokenizer import PromptTokenizer
from router.view import ClusterView

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, registry: Registry, peering: Peering) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.model = checkpoint.name
        self.view = ClusterView(registry, checkpoint, peering)
        self.ledger = Ledger(registry)
        self.active_requests = 0
        self.starting = False
        """Set while the first workers load, so that early requests do not all land on whichever is quickest."""
        self._tokenizer = PromptTokenizer(checkpoint)
        self.validator = RequestValidator(checkpoint, self._tokenizer)

    @property
    def context(self) -> int:
        """The most tokens that any worker takes in a prompt and its answer."""
        return max((member.record.context for member in self.view.usable()), default=0)

    def obstacle(self) -> KvbatonError | None:
        """The error that even the smallest request would get now."""
        if self.starting:
            return KvbatonError(StatusCode.UNAVAILABLE, "the workers are still starting")
        if self.active_requests >= (limit := self.settings.max_requests):
            return KvbatonError(StatusCode.RESOURCE_EXHAUSTED, f"the router is at its limit of {limit} open requests")
        if not self.view.usable():
            return KvbatonError(StatusCode.UNAVAILABLE, "no worker is ready")
        return None

    async def stream(self, ask: Ask, tenant: str) -> AsyncGenerator[Chunk, None]:
        """Raises `KvbatonError`. Closing the generator cancels the request."""
        if error := self.obstacle():
            raise error
        self.active_requests += 1
        work = None
        try:
            request = await self.validator.validate(ask, self.context, tenant)
            generation = Generation(request, Answer(request, self._tokenizer.backend), self.view, self.ledger)
            work = asyncio.create_task(self._run(generation))  # apart, so that it keeps going while the client reads
            async for chunks in generation.chunks:
                for chunk in chunks:
                    yield chunk
        except MailboxFullError as error:
            raise KvbatonError(StatusCode.RESOURCE_EXHAUSTED, f"the client reads too slowly: {error}") from None
        finally:
            self.active_requests -= 1
            if work:
                work.cancel()

    async def _run(self, generation: Generation) -> None:
        limit = self.settings.request_timeout_seconds
        try:
            async with asyncio.timeout(limit):
                await generation.run(self.settings.placement)
        except KvbatonError as error:
            generation.chunks.close(error)
        except TimeoutError:
            message = f"the request ran past the server's limit of {limit:g} s (request_timeout_seconds)"
            generation.chunks.close(KvbatonError(StatusCode.DEADLINE_EXCEEDED, message))
        except Exception:
            logger.exception("a request failed")
            generation.chunks.close(KvbatonError(StatusCode.INTERNAL, "the router failed; its log has the details"))
        else:
            generation.chunks.close()
