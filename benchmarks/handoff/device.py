"""A GPU that computes nothing: it runs queued passes one after another, each for as long as the planner says."""

import time
from dataclasses import dataclass, field

from kvbaton.planner.cost import StepCost, attention_pairs
from kvbaton_core.rates import Pace


@dataclass(frozen=True, slots=True)
class Pass:
    began: float
    ended: float
    prompt_tokens: int
    forecast_seconds: float
    """What the worker's meter expected when the pass was launched."""

    @property
    def seconds(self) -> float:
        return self.ended - self.began


@dataclass(slots=True)
class Device:
    cost: StepCost
    stretch: float = 1
    """How many times longer than on the real device each pass takes."""
    pace: Pace = field(default_factory=Pace)
    """The engine's, whose rates are its meter's."""
    passes: list[Pass] = field(default_factory=list)
    blocking_calls: int = 0
    """Calls to the ranks for which the engine's thread waited, other than for a pass."""
    free_at: float = 0

    def launch(self, prompts: list[tuple[int, int]], contexts: list[int]) -> float:
        """Queues a pass over (start, count) of each prompt and a token of each stream, and returns when it will end."""
        tokens, pairs = sum(count for _, count in prompts), sum(attention_pairs(*each) for each in prompts)
        streams, context, rates = len(contexts), sum(contexts), self.pace.rates
        began = max(time.monotonic(), self.free_at)
        self.free_at = began + self.stretch * self.cost.seconds(tokens, pairs, streams, context)
        forecast = rates.step(tokens, pairs, streams, context)
        self.passes.append(Pass(began, self.free_at, tokens, forecast))
        return self.free_at


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))
