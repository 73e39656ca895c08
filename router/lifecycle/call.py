"""One call to an API, from its arrival to its access line. It may have several prompts, or none."""

import logging
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Priority
from kvbaton_core.results import Timings, Usage
from kvbaton_core.tenants import tenant_name
from router.errors import http_status, reason_of
from router.insight.record import Outcome
from router.lifecycle.allowance import Allowance
from router.lifecycle.resume import Resumable
from router.processing.request import CLIENT_ID

logger = logging.getLogger("kvbaton.access")
_CLIENT_LEFT = 499  # as nginx has it
_REFUSALS = (*range(400, 500), 501, 503)


@dataclass(eq=False, slots=True)
class Call:
    """It is settled and logged once its server has ended it and its prompts have stopped, which may be later."""

    api: str = ""
    route: str = ""
    """Never the client's own words."""
    quiet: bool = False
    """Whether it is a probe or a poll, which is worth a line only if it is at fault."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    client_id: str = ""
    tenant: str | None = None
    model: str | None = None
    """The name that the model is listed under, and never the client's spelling of it."""
    priority: Priority | None = None
    status: int = 0
    """The HTTP status that was sent, if any."""
    answered: bool = False
    """Whether all of the answer was sent."""
    error: KvbatonError | None = None
    allowance: Allowance | None = None
    resumable: Resumable | None = None
    adapter: tuple[str, str] | None = None
    """The name and the hash of the LoRA adapter that all its prompts run on, whatever becomes of the name."""
    usage: Usage = field(default_factory=lambda: Usage(0, 0, 0, 0))
    abandoned_tokens: int = 0
    """Those of prompts that a worker had begun when the client left. They count for the limit, and not as usage."""
    _first: Timings | None = None
    _began_at: float = field(default_factory=time.monotonic)
    _prompts: int = 0
    _is_served: bool = True

    def note_client_id(self, given: str) -> None:
        self.client_id = given if CLIENT_ID.fullmatch(given) else ""

    def prompt_began(self) -> None:
        self._prompts += 1

    def prompt_stopped(self) -> None:
        self._prompts -= 1
        self._settle_if_over()

    def end(self) -> None:
        """Notes that its server has no more to send. A second time does nothing."""
        if self._is_served:
            self._is_served = False
            self._settle_if_over()

    def _settle_if_over(self) -> None:
        if self._is_served or self._prompts:
            return
        if self.allowance:
            used_tokens = self.usage.total_tokens + (0 if self.error else self.abandoned_tokens)
            self.allowance.close(used_tokens, counts_as_request=bool(used_tokens or not self.error))
        is_clients_fault = self.error is not None and http_status(self.error) < 500
        level = logging.DEBUG if self.quiet and not is_clients_fault else logging.INFO
        if self.api and logger.isEnabledFor(level):
            logger.log(level, "request", extra={"fields": self._fields()})
        self.error = self.allowance = None  # an idle connection keeps its last call, and a traceback has the prompt

    def add_usage(self, usage: Usage, timings: Timings) -> None:
        """Adds a prompt that has ended, having got a token."""
        self._first, own = self._first or timings, self.usage
        self.usage = Usage(
            own.prompt_tokens + usage.prompt_tokens,
            own.completion_tokens + usage.completion_tokens,
            own.cached_tokens + usage.cached_tokens,
            own.total_tokens + usage.total_tokens,
        )

    def _fields(self) -> dict[str, Any]:
        error, usage, first = self.error, self.usage, self._first
        status = self.status or (http_status(error) if error else 200 if self.answered else _CLIENT_LEFT)
        code = error.code if error else StatusCode.OK if self.answered else StatusCode.CANCELLED
        fields = {
            "id": self.client_id or self.id,
            "server_id": self.id if self.client_id else None,
            "api": self.api,
            "route": self.route,
            "tenant": None if self.tenant is None else tenant_name(self.tenant),
            "model": self.model,
            "adapter": self.adapter and self.adapter[0],
            "status": status,
            "grpc_status": code.name if self.api == "grpc" else None,
            "outcome": self._outcome(),
            "reason": error and reason_of(error),
            "priority": self.priority and self.priority.value,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "resumed_tokens": (first and first.resumed_n) or None,
            "queue_ms": first and round(first.queue_ms, 1),
            "ttft_ms": first and round(first.ttft_ms, 1),
            "total_ms": round((time.monotonic() - self._began_at) * 1000, 1),
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _outcome(self) -> Outcome:
        if not self.error:
            return "ok" if self.answered else "cancelled"
        return "refused" if http_status(self.error) in _REFUSALS and not self._first else "failed"


current_call: ContextVar[Call | None] = ContextVar("call", default=None)
"""The call that this task works for. Each API's server sets it."""


def this_call() -> Call:
    """Returns the current call. Work that no server asked for gets one that ends with its prompt."""
    return current_call.get() or Call(_is_served=False)


def note_error(error: KvbatonError) -> None:
    """Notes the error that the current call's client gets."""
    this_call().error = error


def note_tenant(tenant: str) -> None:
    this_call().tenant = tenant
