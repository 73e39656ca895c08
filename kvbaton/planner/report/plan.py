"""What was asked and what was found, and the choice of a layout from among the results."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from kvbaton.planner.autoscaling import Comparison
from kvbaton.planner.goodput import Result, Scenario
from kvbaton.planner.hardware.devices import Device
from kvbaton.planner.hardware.models import ModelSpec
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.space import Budget, cost
from kvbaton.planner.tier_sizing import TierAdvice


class Traffic(Protocol):
    """What a report needs to know of the traffic."""

    @property
    def summary(self) -> dict[str, Any]: ...

    @property
    def notes(self) -> list[str]: ...

    def count_longer_than(self, tokens: int) -> int: ...

    def rates(self, window_seconds: float) -> list[float]: ...


@dataclass(frozen=True, slots=True)
class Inputs:
    """The model and the hardware. Profiles give only the model's name."""

    model_name: str
    model: ModelSpec | None = None
    devices: list[Device] = field(default_factory=list)
    quantizes: bool = False
    """Whether vLLM is to round the checkpoint's weights to 8 bits."""
    has_checkpoint: bool = True
    """Whether `model_name` names weights of the precision that is planned for."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def costs(self) -> str:
        """Where the step costs come from."""
        return "device and model figures" if self.model else "a profile measured on the hardware"


@dataclass(frozen=True)
class Plan:
    scenario: Scenario
    traffic: Traffic
    inputs: Inputs
    kinds: list[WorkerKind]
    results: list[Result]
    """In the search's order, which knows nothing of error bands or of what can be served."""
    rate: float | None = None
    """The requests per second that were asked for."""
    budget: Budget | None = None
    is_named: bool = False
    """Whether the user named the layouts. They are then ranked by goodput for their cost."""
    tier_advice: TierAdvice | None = None
    scaling: Comparison | None = None

    @property
    def is_for_rate(self) -> bool:
        """Whether the cheapest layout for `rate` is wanted, and not the highest goodput."""
        return not (self.budget or self.is_named)

    @cached_property
    def best(self) -> Result | None:
        """The recommendation: the first that can be served, unless a colocated layout is within its error band."""
        first, colocated = self.leader(), self.leader(split=False)
        if not (first and self.serves(first)):
            return None
        return colocated if colocated and self.is_tie(first, colocated) else first

    @property
    def shown(self) -> Result:
        """The result that the report is about: the recommendation, or else the nearest to one."""
        return self.best or self.leader() or self.results[0]

    @property
    def ranked(self) -> list[Result]:
        return sorted(self.results, key=lambda result: result is not self.best)

    @property
    def leaders(self) -> list[Result]:
        return [result for result in (self.leader(split=False), self.leader(split=True)) if result]

    def leader(self, split: bool | None = None) -> Result | None:
        """Returns the first result that can be served, of either placement or of the one given."""
        servable = (result for result in self.results if not result.layout.unservable)
        return next((result for result in servable if split in (None, result.layout.is_split)), None)

    def serves(self, result: Result) -> bool:
        return result.goodput > 0 and (not self.is_for_rate or result.goodput >= (self.rate or 0))

    def served_rate(self, result: Result) -> float:
        return min(result.goodput, self.rate or result.goodput)

    def lead(self, ahead: Result, behind: Result) -> float:
        """Returns how much better one result is than another that is ranked behind it, as a share."""
        only_one_reaches_rate = self.is_named and behind.goodput < (self.rate or 0) <= ahead.goodput
        if only_one_reaches_rate or not self.serves(behind):
            return math.inf
        speed, thrift = ahead.goodput / behind.goodput, cost(behind.layout) / cost(ahead.layout)
        if self.is_for_rate:  # the cheaper one loses nothing by having less goodput to spare
            return thrift * max(1, speed) - 1
        return speed * (thrift if self.is_named else 1) - 1

    def is_tie(self, one: Result, other: Result) -> bool:
        """Returns whether the lead of either over the other is inside their error band."""
        ahead, behind = sorted((one, other), key=self.results.index)
        return self.lead(ahead, behind) <= band(one, other) + 1e-9


def band(*results: Result) -> float:
    """Returns the error band for a comparison of these results, which is the widest of theirs."""
    return max(result.layout.error for result in results)


def cost_text(layout: Layout) -> str:
    devices = f"{layout.devices:,} device{'s' * (layout.devices > 1)}"
    return f"{devices} at {layout.price:,.2f} an hour" if layout.price else devices


def scaled_to(result: Result, rate: float) -> Layout:
    """Returns the result's layout with each pool in proportion to `rate`, rounded up."""
    layout, factor = result.layout, rate / result.goodput
    prefill, decode = (size and max(1, math.ceil(size * factor - 1e-9)) for size in (layout.prefill, layout.decode))
    return layout.resized(prefill, decode)
