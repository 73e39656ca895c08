"""The recommendation, and the sentences that back it."""

import math

from kvbaton.planner.goodput import Result
from kvbaton.planner.notation import describe, in_words
from kvbaton.planner.report.plan import Plan, band, cost_text, scaled_to
from kvbaton.planner.space import cost
from kvbaton.reports.report import figure
from kvbaton.reports.shared import cost_sentence

_WINNERS = {"colocated": "Colocated", "split": "Splitting", "auto": "Splitting with `auto`"}


def verdict(plan: Plan) -> list[str]:
    lines = _recommendation(plan, plan.best) if plan.best else _no_recommendation(plan)
    return [*lines, *_too_long(plan)]


def too_long_json(plan: Plan) -> dict[str, int]:
    """Returns the context of the layout that the report is about, and the requests that exceed it."""
    layout = plan.shown.layout
    context = min(layout.prefill_kind.context, layout.decode_kind.context)
    return {"context_tokens": context, "requests": plan.traffic.count_longer_than(context)}


def _goodput(result: Result) -> str:
    return f"{figure(result.goodput)} requests/s (±{result.layout.error:.0%})"


def _recommendation(plan: Plan, best: Result) -> list[str]:
    is_alone = plan.is_named and len(plan.results) == 1
    lines = [f"{'With' if is_alone else 'Use'} {in_words(best.layout)}: up to {_goodput(best)} within the targets."]
    if plan.rate:
        lines.append(_margin(best, plan.rate))
    lines += _comparison(plan, best)
    if (first := plan.results[0]).layout.unservable:
        worth = "cannot be told apart from it" if plan.is_tie(first, best) else "is better"
        lines.append(
            f"{describe(first.layout)} {worth}, with {_goodput(first)} from {cost_text(first.layout)}, but kvbaton "
            f"cannot serve it yet: {first.layout.unservable}."
        )
    lines.append(f"The bottleneck is {best.bottleneck.name}: {best.bottleneck.detail}.")
    if best.layout.price:
        lines.append(cost_sentence(best.layout.price, plan.served_rate(best), plan.traffic.summary))
    return lines


def _margin(best: Result, rate: float) -> str:
    asked, least = f"the {figure(rate)} requests/s asked for", 1 - best.layout.error
    if best.goodput < rate:
        return f"That falls short of {asked}, which needs about {cost_text(scaled_to(best, rate))}."
    times = f"That is {best.goodput / rate:,.2f} times {asked}"
    if best.goodput * least >= rate:
        return f"{times}."
    return f"{times}, a margin inside the error band. {cost_text(scaled_to(best, rate / least))} would cover the band."


def _comparison(plan: Plan, best: Result) -> list[str]:
    winner, loser = _WINNERS[best.layout.placement], "colocated" if best.layout.is_split else "split"
    if not (other := plan.leader(not best.layout.is_split)):
        if plan.is_named:
            return []
        needs = ": it needs two workers that can pass KV to each other" * (loser == "split")
        return [f"No {loser} layout is possible here{needs}."]
    if not plan.serves(other):
        return [f"{winner} wins: no {loser} layout meets the targets{' at this rate' * plan.is_for_rate}."]
    rival = f"the best {loser} layout ({describe(other.layout)}) serves {_goodput(other)}"
    if costs_differ := cost(other.layout) != cost(best.layout):
        rival += f" with {cost_text(other.layout)}, against {cost_text(best.layout)}"
    for_cost = " for the cost" * (plan.is_named and costs_differ)
    if plan.is_tie(best, other):
        apart = f"Split and colocated cannot be told apart{for_cost}, inside an error band of {band(best, other):.0%}"
        return [f"{apart}: {rival}. Colocated is simpler to run."]
    lead = plan.lead(best, other)
    margin = "" if plan.is_for_rate or lead == math.inf else f" by {lead:.0%}{for_cost}"
    return [f"{winner} wins{margin}: {rival}."]


def _no_recommendation(plan: Plan) -> list[str]:
    first, nearest, lines = plan.results[0], plan.shown, []
    if plan.serves(first):
        lines += [
            "Only layouts that kvbaton cannot serve yet meet the targets, so no settings are written.",
            f"{describe(first.layout)} would serve {_goodput(first)}, but {first.layout.unservable}.",
        ]
    elif nearest.goodput:
        lines.append(f"No layout serves {figure(plan.rate or 0)} requests/s.")
    else:
        lines.append("No layout meets the targets, even at a light load.")
    name, cause = describe(nearest.layout), nearest.bottleneck.detail
    if not nearest.goodput:
        lines.append(f"On {name}, {nearest.figures['attainment']:.0%} of requests meet them: {cause}.")
    elif not plan.serves(nearest):
        lines.append(f"The nearest, {name}, reaches {_goodput(nearest)}: {cause}.")
    return lines


def _too_long(plan: Plan) -> list[str]:
    context, count = too_long_json(plan).values()
    if not count:
        return []
    model, total = plan.inputs.model, plan.traffic.summary["requests"]
    limit = "the model's context" if model and context == model.max_context else "a worker's context"
    return [
        f"{count:,} of {total:,} requests ({count / total:.1%}) exceed {limit} of {context:,} tokens. They are "
        "refused, and count as misses."
    ]
