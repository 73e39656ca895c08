"""What a step takes on one worker, as the worker itself has measured it. Times are in seconds."""

import math
from dataclasses import dataclass

_AIM = 0.8  # of the time that a step may grow by, since no two steps take quite the same
_TARGET_AIM = 0.95
_LEAST_SHARE = 0.25  # of what the growth allows, however slow the streams are
_DRAFT_MARGIN = 1.15  # both the chance and the cost are estimates, so a draft that barely pays is left out
_FLOOD = 12  # waiting prompts
_LEAST_CHUNK = 4  # so that a prompt ends even where its every token outweighs a step


@dataclass(frozen=True, slots=True)
class StepRates:
    """A straight line through the steps that the worker has run lately. All 0 until it has measured any."""

    base: float = 0
    """Any step, mostly for reading the weights."""
    per_token: float = 0
    """A prompt token, attention aside."""
    per_pair: float = 0
    """A prompt token's attention to one earlier token."""
    per_stream: float = 0
    """A stream's next token, attention aside."""
    per_context_token: float = 0
    """A stream's attention to one earlier token."""

    def decode_step(self, streams: float, context: float) -> float:
        """A step with no prompt in it. `context` is summed over the streams."""
        return self.base + streams * self.per_stream + context * self.per_context_token

    def prompt_token(self, depth: float) -> float:
        """One that follows `depth` others."""
        return self.per_token + depth * self.per_pair

    def draft(self, depth: float) -> float:
        """A guessed token beside a stream's own, with which it shares the reading of KV."""
        return self.per_stream + depth * self.per_pair

    def reachable_tpot(self, tpot: float) -> float:
        """The target for the token gap, raised if even an idle worker would be at or near it."""
        return max(tpot, 2 * self.base)

    def prefill_allowance(self, gap: float, growth: float, tpot: float) -> float:
        """The time that prompts may add to a step of streams. Near the target it is less than `growth` allows."""
        allowed = _AIM * (growth - 1) * gap
        return min(allowed, max(_TARGET_AIM * self.reachable_tpot(tpot) - gap, _LEAST_SHARE * allowed))

    def chunk(self, seconds: float, depth: float) -> int:
        return max(_LEAST_CHUNK, int(seconds / self.prompt_token(depth)))


def draft_pays(chance: float, cost: float, tokens: float, seconds: float) -> bool:
    """Whether a guess speeds up a step that gives so many tokens in so long without it."""
    return chance * seconds > _DRAFT_MARGIN * cost * tokens


@dataclass(slots=True)
class Pace:
    """Keeps a worker's prompts from holding up its streams."""

    rates: StepRates = StepRates()
    growth: float = 0
    """The most that a prompt may multiply the gap between tokens by, or 0 for no limit."""
    tpot: float = math.inf
    """The target for that gap."""
    pinned_tokens: int = 0
    """If set, an experiment's fixed limit on a step's prompt tokens, which takes the place of `growth`."""

    @property
    def applies(self) -> bool:
        return bool(self.pinned_tokens or (self.growth and self.rates.per_token))

    def budget(self, most: int, streams: int, context: int, depth: int, waiting: int) -> int:
        """The prompt tokens for the next step."""
        if self.pinned_tokens:
            return min(most, self.pinned_tokens)
        if not (streams and self.applies):
            return most
        gap = self.rates.decode_step(streams, context)
        spare = self.rates.prefill_allowance(gap, self.growth, self.tpot)
        if waiting >= _FLOOD:  # small chunks would keep the batch small, and spend the time on reading weights
            spare = max(spare, min(_TARGET_AIM * self.tpot - gap, most * self.rates.prompt_token(depth)))
        return min(most, self.rates.chunk(spare, depth))
