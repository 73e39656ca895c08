"""The load that one placement puts on its workers."""

from typing import Generic

from kvbaton_core.balance import decode_token_seconds, prefill_seconds
from router.scheduling.least_loaded import Candidate
from router.scheduling.load import USUAL_ANSWER_TOKENS, L_co, Load, Loads, Shape


def answer_tokens(request: Shape) -> int:
    """A guess, for all its choices."""
    return request.choice_count * min(request.sampling.max_tokens, USUAL_ANSWER_TOKENS)


def added_kv(member: Load, request: Shape, candidate: Candidate) -> int:
    """A cached prefix takes room too once it is pinned, unless another stream has pinned it."""
    shared = candidate.prefix in member.prefixes
    return (candidate.uncached_tokens if shared else len(request.prompt)) + answer_tokens(request)


class Booking(Generic[L_co]):
    """Made at the moment of placing, so that the next placement sees it. Releasing twice is harmless."""

    def __init__(self, view: Loads[L_co], request: Shape, prefill: Candidate, decode: Candidate) -> None:
        self._view = view
        self.prefill = view.workers[prefill.id]
        self.decode = view.workers[decode.id]
        self._prompt_tokens = prefill.uncached_tokens
        self._cached_tokens = len(request.prompt) - decode.uncached_tokens
        self._prefix = decode.prefix
        self._context_tokens = len(request.prompt) + answer_tokens(request)
        self._streams = request.choice_count if request.sampling.max_tokens > 1 else 0
        self.decode.streams += self._streams
        self.prefill.prompts += 1
        self.prefill.prefill_load += self._prompt_tokens
        self.decode.decode_load += self._context_tokens
        self.decode.kv_load += added_kv(self.decode, request, decode)
        if self._cached_tokens:
            self.decode.prefixes[self._prefix] += 1
        self._tokens_due = answer_tokens(request)
        self._token_seconds = 0.0
        if view.demand:  # counted now, so that a shift in traffic shows at once, and put right at the end
            self._token_seconds = decode_token_seconds(self.decode.record, view.tpot, self._context_tokens)
            reading = prefill_seconds(self.prefill.record, len(request.prompt), self._prompt_tokens)
            view.demand.add(reading, self._token_seconds * (self._tokens_due - request.choice_count), 1)

    def note_token(self, position: int, count: int = 1) -> None:
        """The last of `count` tokens in a row."""
        self._release_prompt()
        self._tokens_due -= count
        if (beyond := min(count, position + 1 - USUAL_ANSWER_TOKENS)) > 0:
            self._context_tokens += beyond
            self.decode.decode_load += beyond
            self.decode.kv_load += beyond

    def release(self) -> None:
        self._release_prompt()
        self.decode.streams -= self._streams
        self.decode.decode_load -= self._context_tokens
        self.decode.kv_load -= self._context_tokens - self._cached_tokens
        if self._cached_tokens:
            self.decode.prefixes[self._prefix] -= 1
            if not self.decode.prefixes[self._prefix]:
                del self.decode.prefixes[self._prefix]
                self.decode.kv_load -= self._cached_tokens
        self._context_tokens = self._cached_tokens = self._streams = 0
        if self._view.demand:
            self._view.demand.decode -= self._token_seconds * self._tokens_due
            self._tokens_due = 0
        self._view.on_room()

    def _release_prompt(self) -> None:
        if self._prompt_tokens:  # never 0 while booked, since a prompt's last token is always computed
            self.prefill.prompts -= 1
            self.prefill.prefill_load -= self._prompt_tokens
            self._prompt_tokens = 0
            self._view.on_room()
