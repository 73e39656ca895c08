"""A worker's measured step costs, and the chunked-prefill budget that follows from them. Times are in seconds."""

import math
from dataclasses import dataclass

_SAFETY_FACTOR = 0.8  # of the time that a step may grow by, since no two steps take quite the same
_TARGET_AIM = 0.97
_LEAST_SHARE = 0.25  # of what the growth allows, however slow the streams are
_DRAFT_MARGIN = 1.15  # both the chance and the cost are estimates, so a draft that barely pays is left out
_UNNOTICED_SECONDS = 0.025  # a restore may take this much longer than computing, since it leaves the device free
_LEAST_CHUNK = 4  # so that a prompt ends even where its every token outweighs a step


@dataclass(frozen=True, slots=True)
class StepRates:
    """A model of step time, fitted to the steps that the worker has run lately. All 0 until it has run any."""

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
    overlap: float = 0
    """The compute that is hidden behind a step's read of the weights."""

    def step(self, prompt_tokens: float, pairs: float, streams: float, context: float) -> float:
        """Returns the time of a step with any mix of prefill and decode."""
        arithmetic = prompt_tokens * self.per_token
        prefill = max(0, arithmetic - self.free_prefill(streams)) + pairs * self.per_pair
        return self.decode_step(streams, context) + prefill

    def free_prefill(self, streams: float) -> float:
        """Returns the part of the overlap that a step's streams leave to prefill."""
        return max(0, min(self.overlap, self.base) - streams * self.per_token)

    def decode_step(self, streams: float, context: float) -> float:
        """Returns the time of a step with no prefill in it. `context` is summed over the streams."""
        return self.base + streams * self.per_stream + context * self.per_context_token

    def prompt_token(self, depth: float) -> float:
        """Returns the time to prefill one token that follows `depth` others."""
        return self.per_token + depth * self.per_pair

    def prefill(self, start: int, end: int) -> float:
        """Returns the time to prefill a range of a prompt's tokens."""
        return (end - start) * self.prompt_token((start + end) / 2)

    def draft(self, depth: float) -> float:
        """Returns the time to verify one draft token, which shares its stream's read of the KV."""
        return self.per_stream + depth * self.per_pair

    def reachable_tpot(self, tpot: float) -> float:
        """Returns the TPOT target, raised if even an idle worker would be at or near it."""
        return max(tpot, 2 * self.base)

    def prefill_allowance(self, step: float, growth: float, tpot: float, prompts: int = 1) -> float:
        """Returns the time that prefill may add to a decode step: what `growth` allows each prompt, within the target.

        Were a queue to share one prompt's allowance, the batch would stay small and the time would go on the weights.
        """
        allowed = _SAFETY_FACTOR * (growth - 1) * step
        return min(prompts * allowed, max(_TARGET_AIM * self.reachable_tpot(tpot) - step, _LEAST_SHARE * allowed))

    def tokens_within(self, seconds: float, depth: float, streams: float) -> int:
        """Returns how many prompt tokens add `seconds` to a step of so many streams."""
        tokens = (seconds + self.free_prefill(streams)) / self.prompt_token(depth)
        attention = tokens * depth * self.per_pair  # which the overlap does not hide
        return max(_LEAST_CHUNK, int(tokens * seconds / attention if attention > seconds > 0 else tokens))


def restore_pays(seconds: float, rates: StepRates, start: int, end: int) -> bool:
    """Returns whether to restore a range of a prompt's tokens in so many seconds, rather than compute it."""
    return seconds <= rates.prefill(start, end) + _UNNOTICED_SECONDS if rates.per_token else seconds < math.inf


def draft_pays(chance: float, cost: float, tokens: float, seconds: float) -> bool:
    """Returns whether a draft token raises the throughput of a step that gives `tokens` in `seconds` without it."""
    return chance * seconds > _DRAFT_MARGIN * cost * tokens


@dataclass(slots=True)
class Pace:
    """Sizes the chunks of chunked prefill, so that prompts do not hold up the running streams."""

    rates: StepRates = StepRates()
    growth: float = 0
    """The most that one prompt may multiply the inter-token latency (ITL) by, or 0 for no limit."""
    tpot: float = math.inf
    """The TPOT target."""
    pinned_tokens: int = 0
    """If set, an experiment's fixed limit on a step's prompt tokens, which takes the place of `growth`."""

    @property
    def applies(self) -> bool:
        return bool(self.pinned_tokens or (self.growth and self.rates.per_token))

    def budget(self, most: int, streams: int, context: int, depth: int, waiting: int, left: float = math.inf) -> int:
        """Returns how many prompt tokens the next step may prefill.

        `waiting` counts the prompts, begun or not, and `left` is what the first of them has yet to prefill.
        """
        if self.pinned_tokens:
            return min(most, self.pinned_tokens)
        if not (streams and self.applies):
            return most
        step = self.rates.decode_step(streams, context)
        allowance = self.rates.prefill_allowance(step, self.growth, self.tpot, max(1, waiting))
        tokens = self.rates.tokens_within(allowance, depth, streams)
        # TPOT is a mean over an answer, so to cut up what `growth` allows in one step would only delay its first token.
        whole = self.rates.prefill_allowance(step, self.growth, math.inf)
        if waiting <= 1 and tokens < left <= self.rates.tokens_within(whole, depth, streams):
            tokens = int(left)
        return min(most, tokens)
