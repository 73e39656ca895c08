"""Holds tenants to their limits, together with the other routers.

One exchange with the registry is under way at a time, and it carries all that has come up since the last. While the
registry is slow or gone, a router goes on from what it last heard, and grants its equal share of each limit.
"""

import asyncio
import contextlib
import hashlib
import logging
import math
import secrets
import time
from dataclasses import dataclass, field

from kvbaton_core.registry.interface import Registry, RegistryError
from kvbaton_core.registry.limits import NOTHING, Amount, Buckets, LimitReply, Limits, LimitUpdate, Verdict
from kvbaton_core.tasks import discard, within
from kvbaton_core.tenants import Tenants

logger = logging.getLogger(__name__)
RENEW_SECONDS = 1
# Half a second, counted in turns of the event loop, so that a busy router does not take its own lag for the registry's.
_WAIT_TURNS, _TURN_SECONDS = 25, 0.02
_EXCHANGE_SECONDS = 3

_Claim = tuple[Amount, asyncio.Future[Verdict]]


@dataclass(slots=True)
class _Tenant:
    id: str
    buckets: Buckets = field(default_factory=Buckets)
    """As the registry last gave them, and as every router is taken to have filled them since."""
    open_requests: int = 0
    unsent: Amount = NOTHING
    claims: list[_Claim] = field(default_factory=list)
    granted_alone: Amount = NOTHING
    """What the registry has yet to hear of."""

    def answer(self, claim: _Claim, verdict: Verdict) -> None:
        amount, result = claim
        self.open_requests += bool(amount.requests and not verdict.refused_by)
        result.set_result(verdict)

    def note_late_reply(self, update: LimitUpdate, reply: LimitReply) -> None:
        """Takes what the registry has counted after all out of what it has yet to hear of."""
        granted = (
            claim for claim, verdict in zip(update.claims, reply.verdicts, strict=True) if not verdict.refused_by
        )
        for amount in (update.granted_alone, update.charge, *granted):
            self.granted_alone = self.granted_alone.plus(amount, times=-1)


class Limiter:
    def __init__(self, registry: Registry, tenants: Tenants, routers: int) -> None:
        self.alone = False
        """Whether it decides without the registry."""
        self._registry = registry
        self._policies = tenants
        self._routers = routers
        self._id = secrets.token_hex(8)
        self._tenants: dict[str, _Tenant] = {}
        self._changed: set[str] = set()
        self._wake = asyncio.Event()

    def limits(self, tenant: str) -> Limits:
        policy = self._policies.policy(tenant)
        return Limits(policy.requests_per_minute or 0, policy.tokens_per_minute or 0, policy.concurrent_requests or 0)

    def claim(self, tenant: str, amount: Amount) -> asyncio.Future[Verdict]:
        """Asks for the amount. The result must not be cancelled, and a request that it grants must be released."""
        claim: _Claim = amount, asyncio.Future()
        self._note_change(tenant).claims.append(claim)
        if self.alone:
            self._decide_alone(tenant)
        else:
            self._wake.set()
        return claim[1]

    def charge(self, tenant: str, amount: Amount) -> None:
        """Adds to what the tenant has used, whatever its limits. It goes with the next exchange."""
        state = self._note_change(tenant)
        state.unsent = state.unsent.plus(amount)
        if self.alone:
            self._decide_alone(tenant)

    def release(self, tenant: str) -> None:
        """Ends an open request."""
        self._note_change(tenant).open_requests -= 1
        self._wake.set()

    async def run(self) -> None:
        renew_at = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                await within(self._wake.wait(), renew_at - time.monotonic())
            self._wake.clear()
            if time.monotonic() >= renew_at:
                renew_at = time.monotonic() + RENEW_SECONDS
                # What is used goes too, for a registry that has lost it.
                self._changed.update(
                    name for name, each in self._tenants.items() if each.open_requests or any(each.buckets.used)
                )
            if self._changed:
                await self._exchange()
            if self.alone:
                await asyncio.sleep(renew_at - time.monotonic())

    def _note_change(self, tenant: str) -> _Tenant:
        self._changed.add(tenant)
        if tenant not in self._tenants:
            self._tenants[tenant] = _Tenant(hashlib.sha256(f"limits of {tenant}".encode()).hexdigest()[:32])
        return self._tenants[tenant]

    async def _exchange(self) -> None:
        updates = {tenant: self._take_update(tenant) for tenant in self._changed}
        self._changed = set()
        replies = asyncio.ensure_future(self._send(list(updates.values())))
        try:
            for _ in range(_WAIT_TURNS):
                if (await asyncio.wait([replies], timeout=_TURN_SECONDS))[0]:
                    break
            if replies.done() and (in_time := replies.result()):
                for (tenant, update), reply in zip(updates.items(), in_time, strict=True):
                    self._apply(self._tenants[tenant], update, reply)
                if self.alone:
                    logger.info("tenants' limits hold across routers again")
                self.alone = False
            else:
                self._go_on_alone(updates)
                # Waiting leaves a registry that is paused no pile of old counts.
                for (tenant, update), reply in zip(updates.items(), await replies or (), strict=False):
                    self._tenants[tenant].note_late_reply(update, reply)
        finally:
            discard(replies)

    def _take_update(self, tenant: str) -> LimitUpdate:
        state, limits = self._tenants[tenant], self.limits(tenant)
        state.buckets.drain(limits, time.monotonic())
        charge, state.unsent = state.unsent, NOTHING
        claims = [amount for amount, _ in state.claims]
        return LimitUpdate(
            state.id, limits, state.open_requests, charge, claims, state.buckets.used, state.granted_alone
        )

    async def _send(self, updates: list[LimitUpdate]) -> list[LimitReply] | None:
        with contextlib.suppress(RegistryError, TimeoutError):
            return await within(self._registry.update_limits(self._id, updates), _EXCHANGE_SECONDS)
        return None

    def _apply(self, state: _Tenant, update: LimitUpdate, reply: LimitReply) -> None:
        answered, state.claims = state.claims[: len(update.claims)], state.claims[len(update.claims) :]
        for claim, verdict in zip(answered, reply.verdicts, strict=True):
            state.answer(claim, verdict)
        state.buckets = Buckets(reply.used, time.monotonic(), update.limits)
        state.granted_alone = state.granted_alone.plus(update.granted_alone, times=-1)
        self._routers = max(1, reply.routers)

    def _go_on_alone(self, unanswered: dict[str, LimitUpdate]) -> None:
        if not self.alone:
            logger.warning("the registry does not answer, so this router grants its own share of tenants' limits")
        self.alone = True
        for tenant, update in unanswered.items():
            self.charge(tenant, update.charge)
        for tenant in self._changed:
            self._decide_alone(tenant)

    def _decide_alone(self, tenant: str) -> None:
        """Settles what the tenant has waiting. Every other router is taken to grant as much as this one."""
        state, limits = self._tenants[tenant], self.limits(tenant)
        share = limits._replace(concurrent_requests=math.ceil(limits.concurrent_requests / self._routers))
        state.buckets.drain(limits, time.monotonic())
        state.buckets.add(limits, state.unsent, self._routers)
        state.granted_alone = state.granted_alone.plus(state.unsent)
        for claim in state.claims:
            state.answer(claim, verdict := state.buckets.claim(share, claim[0], state.open_requests, self._routers))
            state.granted_alone = state.granted_alone.plus(claim[0], times=not verdict.refused_by)
        state.unsent, state.claims = NOTHING, []
