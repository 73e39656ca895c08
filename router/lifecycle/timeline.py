"""Turns what happens to a request into its usage and timings."""

import time
from dataclasses import replace

from kvbaton_core.jobs import Drafted, JobEvent, Priority, Received, Recomputed, Started, Token
from kvbaton_core.results import Chunk, Timings, Usage
from router.processing.request import Request
from router.scheduling.interface import Placement, Shortage


class Timeline:
    """One request's times. Rates also use the workers' clocks, since events can reach a busy router in a bunch."""

    def __init__(self, request: Request) -> None:
        self.admission_ms = 0.0
        self._load_seconds = 0.0
        self.waited_for: Shortage = ""
        is_notable = request.asked_for_priority or request.priority is not Priority.NORMAL
        self.named_priority = request.priority if is_notable else None
        """The priority, if the answer is to name it as its service tier."""
        self._request = request
        self._resumed = 0
        self._cached_at_first: int | None = None
        self._placement: Placement | None = None
        self._first_started_at = self._first_token_at = self._last_token_at = 0.0  # on the router's clock
        self._prompt_began = self._stream_began = 0.0  # on the clock of the worker concerned
        self._prompt_seconds = self._stream_seconds = self._transfer_ms = 0.0
        self._cached = len(request.prompt)
        self._recomputed = self._transfer_bytes = self._placements = 0
        self._drafted = self._accepted = 0
        self._fetched = self._from_host = self._from_store = 0

    def resumed(self, tokens: int, cached_tokens: int) -> None:
        """Notes the answer's tokens from earlier calls, and the first call's cache hit, which stays in the usage."""
        self._resumed, self._cached_at_first = tokens, cached_tokens

    def note_load(self, seconds: float) -> None:
        """Notes a wait for an idle model's workers, if it came before the first token."""
        if not self._first_token_at:
            self._load_seconds += seconds
            if self._first_started_at:  # on a worker that has gone; the wait is no time on the prompt
                self._first_started_at += seconds

    def placed(self, placement: Placement) -> None:
        self._placements += 1
        self._placement = placement
        self._stream_began = 0.0

    def note_fetch(self, tokens: int, at_source: Started) -> None:
        self._fetched += tokens
        self._note_restored(at_source)

    def note(self, event: JobEvent) -> None:
        now = time.monotonic()
        match event:
            case Started() if not self._first_token_at:
                # A second attempt may find the first one's work in the cache, which is no hit and no queueing.
                self._cached = min(self._cached, event.cached_tokens)
                self._note_restored(event)
                self._first_started_at = self._first_started_at or now
                self._prompt_began = event.at - (now - self._first_started_at)
            case Token():
                if not self._first_token_at:
                    self._first_token_at, self._prompt_seconds = now, event.at - self._prompt_began
                self._last_token_at = now
                if event.position > 0 or not (self._placement and self._placement.is_split):
                    self._stream_began = self._stream_began or event.at
                    self._stream_seconds = event.at - self._stream_began
            case Recomputed():
                self._recomputed += event.tokens
            case Drafted():
                self._drafted += event.tokens
                self._accepted += event.accepted
            case Received():
                self._transfer_bytes += event.size_bytes
                self._transfer_ms += event.wait_ms

    def seconds_without_token(self) -> float:
        """Returns the time since the last token, or since the request's arrival if it has had none, less a load."""
        return time.monotonic() - (self._last_token_at or self._request.arrived_at + self._load_seconds)

    def add_to_first(self, first: Chunk) -> Chunk:
        """Returns the first token's chunk with the prompt's usage, which Anthropic's streams start with."""
        return replace(first, prompt_usage=self.usage(0), priority=self.named_priority)

    def add_to(self, last: Chunk, generated: int) -> Chunk:
        """Returns an answer's last chunk with the request's usage and timings."""
        return replace(last, usage=self.usage(generated), timings=self.timings(generated), priority=self.named_priority)

    def usage(self, generated: int) -> Usage:
        prompt, cached = len(self._request.prompt), self._cached_at_first
        return Usage(prompt, generated, self._cached if cached is None else cached, prompt + generated)

    def timings(self, generated: int) -> Timings:
        """Returns the timings so far. With no token yet, TTFT is the time that the request has waited."""
        placement, generated = self._placement, max(0, generated - self._resumed)
        cached = self._cached if self._first_started_at else 0
        computed, first_token_at = len(self._request.prompt) - cached, self._first_token_at or time.monotonic()
        ttft_ms = (first_token_at - self._request.arrived_at) * 1000
        prefill = self._prompt_seconds if generated else first_token_at - (self._first_started_at or first_token_at)
        prompt_ms = min(ttft_ms - self._load_seconds * 1000, prefill * 1000)
        predicted_ms = max(self._last_token_at - self._first_token_at, self._stream_seconds) * 1000
        from_host = min(self._from_host, cached)
        from_store = min(self._from_store, cached - from_host)
        return Timings(
            cache_n=cached,
            prompt_n=computed,
            prompt_ms=prompt_ms,
            prompt_per_second=_per_second(computed, prompt_ms),
            predicted_n=generated,
            predicted_ms=predicted_ms,
            predicted_per_second=_per_second(max(0, generated - self._request.choice_count), predicted_ms),
            queue_ms=ttft_ms - prompt_ms,
            ttft_ms=ttft_ms,
            transfer_ms=self._transfer_ms,
            transfer_bytes=self._transfer_bytes,
            recomputed_n=self._recomputed,
            migrations=max(0, self._placements - 1),
            placement=placement.kind if placement else "",
            prefill_worker=placement.prefill.id if placement else "",
            decode_worker=placement.decode.id if placement else "",
            placement_reason=placement.reason if placement else "",
            fetched_n=self._fetched,
            draft_n=self._drafted,
            draft_n_accepted=self._accepted,
            restored_n=from_host + from_store,
            restored_host_n=from_host,
            restored_store_n=from_store,
            priority=self._request.priority.value,
            resumed_n=self._resumed,
            load_ms=min(self._load_seconds * 1000, ttft_ms - prompt_ms),
        )

    def _note_restored(self, started: Started) -> None:
        self._from_host += started.from_host
        self._from_store += started.from_store


def _per_second(tokens: int, milliseconds: float) -> float:
    return tokens * 1000 / milliseconds if milliseconds > 0 else 0.0
