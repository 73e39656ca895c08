"""What speculative decoding does to the cost of a token."""

from dataclasses import dataclass, replace

from kvbaton.planner.cost import StepCost
from kvbaton.planner.layout import WorkerKind
from kvbaton_core.rates import draft_pays


@dataclass(frozen=True, slots=True)
class SpeculativeCost(StepCost):
    """Step costs with drafts. A simulated step still gives each stream one token, in that token's share of the time."""

    draft_tokens: int
    acceptance: float
    """The chance that a draft token is accepted, if those before it were."""
    backs_off: bool

    def seconds(self, prompt_tokens: float = 0, pairs: float = 0, streams: float = 0, context: float = 0) -> float:
        seconds = StepCost.seconds(self, prompt_tokens, pairs, streams, context)
        if prompt_tokens or not streams:
            return seconds
        tokens = chance = 1.0
        for rows in range(2, self.draft_tokens + 2):
            chance *= self.acceptance
            cost = self.streams(streams * rows) - self.streams(streams * (rows - 1)) + context * self.per_pair
            if self.backs_off and not draft_pays(chance, cost, tokens, seconds):
                break
            tokens, seconds = tokens + chance, seconds + cost
        return seconds / tokens


def speculating(kind: WorkerKind, draft_tokens: int, acceptance: float | None) -> WorkerKind:
    """Returns the kind with speculative decoding. With no `acceptance`, it has the setting but unchanged costs."""
    kind, cost = replace(kind, speedups=kind.speedups._replace(draft_tokens=draft_tokens)), kind.cost
    if acceptance is None:
        return kind
    plain = cost.prompts, cost.per_pair, cost.streams, cost.per_context_token
    return replace(kind, cost=SpeculativeCost(*plain, draft_tokens, acceptance, kind.kv_format.engine == "builtin"))
