"""What became of each request, simulated or live, and the figures that sum up a run."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvbaton.workloads.workload import Targets
from kvbaton_core.percentile import percentile

PERCENTILES = (50, 90, 99)


@dataclass(slots=True)
class Outcome:
    """One request's result. Times are in seconds."""

    at: float
    input_tokens: int
    output_tokens: int
    ttft: float = math.inf
    streaming: float = 0.0
    """From the first token to the last."""
    error: str = ""
    cached_tokens: int | None = None
    split: bool = False
    prefill: float | None = None
    """The part of `ttft` after the request left the last queue. None if the server does not say."""
    transfer: float = 0.0
    """The part of `streaming` spent waiting for KV."""
    held_up: float = 0.0
    """The part of it lost to other requests' prefill, and to preemption. Only a simulation knows."""
    gaps: Sequence[float] = field(default=())
    """The inter-token latencies (ITL) between the chunks of a live stream."""
    restored_tokens: int = 0
    """Those of `cached_tokens` that came from a KV tier."""

    @property
    def tpot(self) -> float:
        return self.streaming / (self.output_tokens - 1) if self.output_tokens > 1 else 0.0

    def meets(self, targets: Targets) -> bool:
        return not self.error and targets.met_by(self.ttft, self.tpot)


def attainment(outcomes: Sequence[Outcome], targets: Targets) -> float:
    return sum(outcome.meets(targets) for outcome in outcomes) / len(outcomes)


def strain(outcomes: Sequence[Outcome], targets: Targets) -> float:
    """Returns the worse of TTFT and TPOT over its target, at the attainment percentile. A run passes up to 1."""
    strains = [max(outcome.ttft / targets.ttft, outcome.tpot / targets.tpot) for outcome in outcomes]
    return percentile(strains, 100 * targets.attainment)


def summarise(outcomes: Sequence[Outcome], targets: Targets) -> dict[str, Any]:
    """Returns a run's figures. A failed or refused request misses the targets, and counts in no latency or rate."""
    served = [outcome for outcome in outcomes if not outcome.error]
    streams = [outcome for outcome in served if outcome.output_tokens > 1]
    end = max([outcome.at for outcome in outcomes] + [each.at + each.ttft + each.streaming for each in served])
    seconds = max(end - min(outcome.at for outcome in outcomes), 1e-9)
    told = [outcome for outcome in served if outcome.cached_tokens is not None]
    cached, told_tokens = sum(each.cached_tokens or 0 for each in told), sum(each.input_tokens for each in told)
    return {
        "requests": len(outcomes),
        "failed": len(outcomes) - len(served),
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common(10)),
        "seconds": seconds,
        "attainment": attainment(outcomes, targets),
        "good_requests_per_second": sum(outcome.meets(targets) for outcome in served) / seconds,
        "ttft_ms": _spread([outcome.ttft * 1000 for outcome in served]),
        "tpot_ms": _spread([outcome.tpot * 1000 for outcome in streams]),
        "gap_ms": _spread([gap * 1000 for outcome in served for gap in outcome.gaps]),
        "prompt_tokens_per_second": sum(map(_computed, served)) / seconds,
        "output_tokens_per_second": sum(outcome.output_tokens for outcome in served) / seconds,
        "stream_prompt_tokens_per_second": _spread([_computed(each) / (each.prefill or each.ttft) for each in served]),
        "stream_output_tokens_per_second": _spread([1 / outcome.tpot for outcome in streams if outcome.tpot]),
        "cache_hit_rate": cached / told_tokens if told else None,
        "restored_rate": sum(each.restored_tokens for each in told) / told_tokens if told else None,
        "split_share": sum(outcome.split for outcome in served) / len(served) if served else None,
        "phases_ms": phases_ms(served),
    }


def phases_ms(served: Sequence[Outcome]) -> dict[str, float]:
    """Returns the mean milliseconds that a request spends in each phase."""
    totals = {
        "queue": sum(each.ttft - each.prefill for each in served if each.prefill is not None),
        "prefill": sum(each.ttft if each.prefill is None else each.prefill for each in served),
        "transfer": sum(each.transfer for each in served),
        "decode": sum(each.streaming - each.transfer - each.held_up for each in served),
        "held_up": sum(each.held_up for each in served),
    }
    return {name: max(0.0, total) * 1000 / max(1, len(served)) for name, total in totals.items()}


def _computed(outcome: Outcome) -> int:
    return outcome.input_tokens - (outcome.cached_tokens or 0)


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    values.sort()
    percentiles = {f"p{percent}": percentile(values, percent) for percent in PERCENTILES}
    return percentiles | {"mean": sum(values) / len(values), "max": values[-1]}
