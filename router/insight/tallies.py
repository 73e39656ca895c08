"""What a router sees that leaves no record: requests that it refuses early, and open ones that are overdue."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from grpc import StatusCode
from pydantic import TypeAdapter

from kvbaton_core.errors import KvbatonError
from router.errors import RATE_LIMITED

RefusalKind = Literal["queue", "max_requests", "open_files", "unavailable", "internal", "tenant_limit", "invalid"]
Viewer = tuple[str, str]
"""A tenant, or empty for all, and a model."""

_REASONS: dict[str | None, RefusalKind] = {
    RATE_LIMITED: "tenant_limit",
    "ROUTER_FULL": "max_requests",
    "OPEN_FILES": "open_files",
}
_KINDS: dict[StatusCode, RefusalKind] = {
    StatusCode.RESOURCE_EXHAUSTED: "queue",
    StatusCode.UNAVAILABLE: "unavailable",
    StatusCode.DEADLINE_EXCEEDED: "internal",
    StatusCode.INTERNAL: "internal",
}


@dataclass(slots=True)
class Tally:
    """One router's figures for one model, and for one tenant or all."""

    router: str
    at: float
    """When the last refusal was, if it has any."""
    refusals: dict[str, int] = field(default_factory=dict)
    """Since its last tally, by `RefusalKind`."""
    overdue: int = 0
    """Open requests that have had no token for longer than the TTFT target. It holds until the next tally."""
    longest_wait_ms: float = 0
    version: int = 1


class OpenRequest(NamedTuple):
    tenant: str
    ttft_target: float
    seconds_without_token: Callable[[], float]
    model: str


class Tallier:
    """Makes a router's tallies. While nothing is refused or overdue, it makes none."""

    def __init__(self) -> None:
        self.open: dict[str, OpenRequest] = {}
        self._refusals: dict[Viewer, Counter[str]] = defaultdict(Counter)
        self._refused_at: dict[Viewer, float] = {}
        self._had_overdue: set[Viewer] = set()

    def note_refusal(self, error: KvbatonError, tenant: str, is_background: bool, model: str) -> None:
        kind = _REASONS.get(error.reason) or _KINDS.get(error.code, "invalid")
        if (is_background or error.reason == "BACKGROUND_FULL") and kind in ("queue", "max_requests"):
            return  # it is meant to give way
        for viewer in {("", model), (tenant, model)}:
            self._refusals[viewer][kind] += 1
            self._refused_at[viewer] = time.time()

    def take(self, router: str) -> dict[Viewer, Tally]:
        """Returns a tally for each viewer that has news."""
        waits: dict[Viewer, list[float]] = defaultdict(list)
        for request in self.open.values():
            if (seconds := request.seconds_without_token()) > request.ttft_target:
                for viewer in {("", request.model), (request.tenant, request.model)}:
                    waits[viewer].append(seconds * 1000)
        viewers, self._had_overdue = {*self._refusals, *waits, *self._had_overdue}, set(waits)
        return {
            viewer: Tally(
                router,
                self._refused_at.pop(viewer, time.time()),
                dict(self._refusals.pop(viewer, {})),
                len(waits[viewer]),
                max(waits[viewer], default=0),
            )
            for viewer in viewers
        }


_TALLY = TypeAdapter(Tally)


def pack_tally(tally: Tally) -> bytes:
    return _TALLY.dump_json(tally)


def unpack_tallies(lines: Iterable[bytes]) -> list[Tally]:
    return list(map(_TALLY.validate_json, lines))
