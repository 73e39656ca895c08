"""Turns what happens to a request into its usage and timings. All moments are read off the router's clock."""

import time

from kvbaton_core.jobs import JobEvent, Received, Recomputed, Started, Token
from kvbaton_core.results import Timings, Usage
from router.placement import Placement
from router.request import Request


class Timeline:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._started_at = self._first_token_at = self._last_token_at = 0.0
        self._cached = self._recomputed = self._transfer_bytes = self._placements = 0
        self._transfer_ms = 0.0
        self._placement = Placement("", "")

    def placed(self, placement: Placement) -> None:
        self._placements += 1
        self._placement = placement

    def note(self, event: JobEvent) -> None:
        match event:
            case Token():
                self._last_token_at = time.monotonic()
                self._first_token_at = self._first_token_at or self._last_token_at
            case Started() if not self._first_token_at:
                self._started_at, self._cached = time.monotonic(), event.cached_tokens
            case Recomputed():
                self._recomputed += event.tokens
            case Received():
                self._transfer_bytes += event.size_bytes
                self._transfer_ms += event.wait_ms

    def usage(self, generated: int) -> Usage:
        prompt = len(self._request.prompt)
        return Usage(prompt, generated, self._cached, prompt + generated)

    def timings(self, generated: int) -> Timings:
        computed = len(self._request.prompt) - self._cached
        queue_ms = (self._started_at - self._request.arrived_at) * 1000
        prompt_ms = (self._first_token_at - self._started_at) * 1000
        predicted_ms = (self._last_token_at - self._first_token_at) * 1000
        return Timings(
            cache_n=self._cached,
            prompt_n=computed,
            prompt_ms=prompt_ms,
            prompt_per_second=_per_second(computed, prompt_ms),
            predicted_n=generated,
            predicted_ms=predicted_ms,
            predicted_per_second=_per_second(generated - self._request.choice_count, predicted_ms),
            queue_ms=queue_ms,
            ttft_ms=queue_ms + prompt_ms,
            transfer_ms=self._transfer_ms,
            transfer_bytes=self._transfer_bytes,
            recomputed_n=self._recomputed,
            migrations=self._placements - 1,
            placement=self._placement.kind,
            prefill_worker=self._placement.prefill,
            decode_worker=self._placement.decode,
        )


def _per_second(tokens: int, milliseconds: float) -> float:
    return tokens * 1000 / milliseconds if milliseconds > 0 else 0.0
