"""What one call takes from its tenant's limits, and gives back."""

import asyncio
import math
import time
from typing import NamedTuple

from kvbaton_core.errors import KvbatonError
from kvbaton_core.registry.limits import OPEN_TTL_SECONDS, Amount, Verdict
from router.errors import TooLargeError, rate_limited
from router.lifecycle.limiter import Limiter

_RELEASE_SECONDS = 0.05  # for the end of a client's last request to arrive from another router
_SLOT_POLL_SECONDS = 0.25


class Quota(NamedTuple):
    """One limit per minute, as the rate-limit headers give it."""

    unit: str
    limit: int
    remaining: int
    full_at: float
    """The Unix time at which all of it would be free again."""


class Allowance:
    """A call is one request, however many prompts it has. It claims their tokens, and pays for output as it comes."""

    def __init__(self, limiter: Limiter, tenant: str) -> None:
        self.quotas: list[Quota] = []
        self._limiter = limiter
        self._tenant = tenant
        self._limits = limiter.limits(tenant)
        self._is_open = False
        self._prompt_tokens = self._charged_tokens = 0
        self._paid_tokens: int | None = None  # by earlier calls, if this one resumes their answer
        self._refusal: KvbatonError | None = None
        self._claiming = asyncio.Lock()

    async def open(self) -> None:
        """Counts the request, once, or raises. It comes before tokenizing, which a refusal should not cost."""
        async with self._claiming:
            if not (self._is_open or self._refusal):
                verdict = await self._claim(Amount(requests=1))
                if verdict.refused_by == "concurrent_requests":
                    await asyncio.sleep(_RELEASE_SECONDS)
                    verdict = await self._claim(Amount(requests=1))
                self._refusal = self._explain(verdict, 0)
        if self._refusal:
            raise self._refusal

    async def reopen(self, received_tokens: int) -> None:
        """Opens a resumed answer, whose request, prompt and tokens so far have been charged, or raises.

        It must still fit `concurrent_requests`, and waits for as long as a dead router's requests count as open.
        """
        self._paid_tokens, give_up_at = received_tokens, time.monotonic() + OPEN_TTL_SECONDS + 1
        while True:
            self._limiter.charge(self._tenant, Amount(requests=-1))  # the claim takes the place of the first call's
            try:
                verdict = await self._claim(Amount(requests=1))
            finally:
                if not self._is_open:
                    self._limiter.charge(self._tenant, Amount(requests=1))
            if not (refusal := self._explain(verdict, 0)):
                return
            if time.monotonic() > give_up_at:
                raise refusal
            await asyncio.sleep(_SLOT_POLL_SECONDS)

    async def take_prompt(self, tokens: int) -> None:
        """Charges a prompt, or raises. Once a call's first is in, the rest need not fit, or its work would be lost."""
        if self._paid_tokens is not None:
            self._paid_tokens += tokens
            return
        if not (limit := self._limits.tokens_per_minute):
            return
        async with self._claiming:
            is_first, self._prompt_tokens = not self._prompt_tokens, self._prompt_tokens + tokens
            if self._prompt_tokens > limit:
                self._refusal = TooLargeError(self._prompt_tokens, limit)
            elif is_first:
                self._refusal = self._explain(await self._claim(Amount(tokens=tokens)), tokens)
            elif not self._refusal:
                self.charge(tokens)
        if self._refusal:
            raise self._refusal

    def charge(self, tokens: int) -> None:
        if tokens and self._limits.tokens_per_minute:
            self._charged_tokens += tokens
            self._limiter.charge(self._tenant, Amount(tokens=tokens))

    def close(self, used_tokens: int, counts_as_request: bool) -> None:
        """Ends the request, and leaves the tenant charged for just what it used."""
        self.charge(max(0, used_tokens - (self._paid_tokens or 0)) - self._charged_tokens)
        if self._is_open:
            if not counts_as_request and self._paid_tokens is None:
                self._limiter.charge(self._tenant, Amount(requests=-1))
            self._limiter.release(self._tenant)

    async def _claim(self, amount: Amount) -> Verdict:
        result = self._limiter.claim(self._tenant, amount)
        try:
            verdict = await asyncio.shield(result)
        except asyncio.CancelledError:
            result.add_done_callback(lambda _: self._give_back(amount, result.result()))
            raise
        if not verdict.refused_by:
            self._is_open = True
            self._charged_tokens += int(amount.tokens)
        self.quotas = self._quotas(verdict, refunded=bool(verdict.refused_by and self._is_open))
        return verdict

    def _give_back(self, amount: Amount, verdict: Verdict) -> None:
        if not verdict.refused_by:
            self._limiter.charge(self._tenant, Amount(-amount.requests, -amount.tokens))
            if amount.requests:
                self._limiter.release(self._tenant)

    def _quotas(self, verdict: Verdict, refunded: bool) -> list[Quota]:
        buckets = (
            ("requests", self._limits.requests_per_minute, max(0, verdict.used.requests - refunded)),
            ("tokens", self._limits.tokens_per_minute, verdict.used.tokens),
        )
        return [
            Quota(unit, limit, max(0, math.floor(limit - used)), time.time() + 60 * used / limit)
            for unit, limit, used in buckets
            if limit
        ]

    def _explain(self, verdict: Verdict, tokens: int) -> KvbatonError | None:
        per_minute, tokens_per_minute, at_once = self._limiter.limits(self._tenant)
        match verdict.refused_by:
            case "requests_per_minute":
                message = f"this tenant is at its limit of {per_minute} requests a minute (requests_per_minute)"
                return rate_limited(message, _seconds_until_free(verdict.used.requests + 1, per_minute))
            case "tokens_per_minute":
                left = max(0, math.floor(tokens_per_minute - verdict.used.tokens))
                message = f"the prompt has {tokens} tokens, and this tenant has {left} left of its {tokens_per_minute}"
                wait = _seconds_until_free(verdict.used.tokens + tokens, tokens_per_minute)
                return rate_limited(f"{message} a minute (tokens_per_minute)", wait)
            case "concurrent_requests":
                return rate_limited(f"this tenant is at its limit of {at_once} open requests (concurrent_requests)")
        return None


def _seconds_until_free(needed: float, per_minute: int) -> float:
    return 60 * (needed - per_minute) / per_minute if per_minute else 0
