"""Tenants' limits as routers share them. `redis.py` has the same rules in Lua.

A limit per minute is a leaky bucket: what is used drains at a sixtieth of the limit each second. Output tokens are
charged as they come, so the bucket may overflow, and the tenant then waits until it has drained.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

OPEN_TTL_SECONDS = 5
"""How long a router's count of open requests stands, so one that dies holds nothing for longer."""

LimitName = Literal["", "requests_per_minute", "tokens_per_minute", "concurrent_requests"]


class Limits(NamedTuple):
    """0 is no limit."""

    requests_per_minute: int
    tokens_per_minute: int
    concurrent_requests: int


class Amount(NamedTuple):
    requests: float = 0
    tokens: float = 0

    def plus(self, other: "Amount", times: float = 1) -> "Amount":
        return Amount(self.requests + times * other.requests, self.tokens + times * other.tokens)


NOTHING = Amount()


class Verdict(NamedTuple):
    refused_by: LimitName
    used: Amount
    """What is in the buckets, with the claim if it was granted."""


@dataclass(frozen=True, slots=True)
class LimitUpdate:
    """What one router has to tell and to ask about one tenant."""

    tenant_id: str
    limits: Limits
    open_requests: int
    """On this router, without the claims. It replaces the last count, so a lost message leaks nothing."""
    charge: Amount
    """It is added whatever the limits are. A refund is below 0."""
    claims: list[Amount]
    """Each is granted whole or not at all, in order. One that has a request also opens it."""
    known: Amount
    """What the router takes to be in the buckets, for a registry that has lost them."""
    granted_alone: Amount = NOTHING
    """What the router has granted while it was cut off. It is added up to `known`, since it may be sent twice."""


@dataclass(frozen=True, slots=True)
class LimitReply:
    verdicts: list[Verdict]
    used: Amount
    routers: int
    """How many the cluster has."""


@dataclass(slots=True)
class Buckets:
    """One tenant's use of its limits per minute."""

    used: Amount = NOTHING
    at: float = 0
    limits: Limits | None = None

    def drain(self, limits: Limits, now: float) -> None:
        """Moves on to now. A limit that was lowered keeps its share in use, or it could take hours to drain."""
        before, self.limits = self.limits or limits, limits
        shares = (min(1, new / old) if old else 1 for new, old in zip(limits, before, strict=True))
        self.used = Amount(*(used * share for used, share in zip(self.used, shares, strict=False)))
        minutes, self.at = (now - self.at) / 60, now
        self.add(limits, Amount(-minutes * limits.requests_per_minute, -minutes * limits.tokens_per_minute))

    def add(self, limits: Limits, amount: Amount, times: int = 1) -> None:
        self.used = Amount(
            max(0, self.used.requests + times * amount.requests) if limits.requests_per_minute else 0,
            max(0, self.used.tokens + times * amount.tokens) if limits.tokens_per_minute else 0,
        )

    def claim(self, limits: Limits, amount: Amount, open_requests: int, times: int = 1) -> Verdict:
        """Grants the amount if it fits, and then charges it so many `times`."""
        if amount.requests and 0 < limits.requests_per_minute < self.used.requests + amount.requests:
            return Verdict("requests_per_minute", self.used)
        if amount.tokens and 0 < limits.tokens_per_minute < self.used.tokens + amount.tokens:
            return Verdict("tokens_per_minute", self.used)
        if amount.requests and 0 < limits.concurrent_requests <= open_requests:
            return Verdict("concurrent_requests", self.used)
        self.add(limits, amount, times)
        return Verdict("", self.used)


class TenantLedger:
    """One tenant's buckets and open requests, in the in-memory registry."""

    def __init__(self, known: Amount, now: float) -> None:
        self._buckets = Buckets(known, now)
        self._open: dict[str, tuple[int, float]] = {}  # by router, with the time at which the count expires

    def apply(self, router_id: str, update: LimitUpdate, now: float, routers: int) -> LimitReply:
        buckets, limits, own, verdicts = self._buckets, update.limits, update.open_requests, []
        buckets.drain(limits, now)
        with_granted = Amount(*map(min, buckets.used.plus(update.granted_alone), update.known))
        buckets.used = Amount(*map(max, buckets.used, with_granted))
        buckets.add(limits, update.charge)
        self._open = {id_: entry for id_, entry in self._open.items() if id_ != router_id and entry[1] > now}
        elsewhere = sum(count for count, _ in self._open.values())
        for claim in update.claims:
            verdicts.append(verdict := buckets.claim(limits, claim, own + elsewhere))
            own += bool(claim.requests and not verdict.refused_by)
        self._open[router_id] = own, now + OPEN_TTL_SECONDS
        return LimitReply(verdicts, buckets.used, routers)
