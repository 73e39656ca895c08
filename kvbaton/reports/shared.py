"""The parts that several commands' reports have."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvbaton.reports.report import Lines, Series, Stacks, figure
from kvbaton.workloads.workload import Targets

_PHASE_NAMES = {"held_up": "prefill interference", "transfer": "KV transfer"}


def duration(seconds: float) -> str:
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(seconds * 1000)} ms"


def targets_text(targets: Targets) -> str:
    limits = f"TTFT {duration(targets.ttft)} and TPOT {duration(targets.tpot)}"
    return f"{limits}, for {100 * targets.attainment:g}% of requests"


def targets_json(targets: Targets) -> dict[str, float]:
    return {"ttft_ms": targets.ttft * 1000, "tpot_ms": targets.tpot * 1000, "attainment": targets.attainment}


def token_costs(price_per_hour: float | None, rate: float, traffic: Mapping[str, Any]) -> dict[str, float | None]:
    each = price_per_hour / (3600 * rate) * 1e6 if price_per_hour and rate else None
    prompt, answer = traffic["mean_input_tokens"], traffic["mean_output_tokens"]
    return {
        "cost_per_million_tokens": each and each / (prompt + answer),
        "cost_per_million_output_tokens": each and each / answer,
    }


def cost_sentence(price_per_hour: float, rate: float, traffic: Mapping[str, Any]) -> str:
    both, output = (figure(cost or 0) for cost in token_costs(price_per_hour, rate, traffic).values())
    return (
        f"At {price_per_hour:,.2f} an hour and {figure(rate)} requests/s, a million tokens cost {both}, "
        f"or {output} if only output counts."
    )


def attainment_plot(shares: Sequence[Series], targets: Targets) -> Lines:
    series = [replace(each, points=[(rate, 100 * share) for rate, share in each.points]) for each in shares]
    level = ("goal", 100 * targets.attainment)
    return Lines("Attainment by rate", "requests/s", "% of requests within both targets", series, level)


def time_plot(phases: Mapping[str, Mapping[str, float]]) -> Stacks:
    bars = {name: {_PHASE_NAMES.get(phase, phase): ms for phase, ms in parts.items()} for name, parts in phases.items()}
    return Stacks("Where a request's time goes", "mean ms", bars)
