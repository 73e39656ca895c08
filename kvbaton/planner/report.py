"""A search's results, put into words, a table and plots."""

from dataclasses import dataclass
from typing import Any

from kvbaton.planner.goodput import RESOLUTION, Result, Scenario
from kvbaton.planner.layout import CELL_WORKERS, Layout
from kvbaton.planner.link import link_assumption, link_json, link_note
from kvbaton.planner.tier_report import (
    speeds_sentence,
    tier_notes,
    tier_plots,
    tier_table,
    tier_verdict,
    tiers_json,
    tiers_text,
)
from kvbaton.planner.tier_sizing import TierAdvice
from kvbaton.reports.report import Column, Lines, Report, Series, Table, figure
from kvbaton.reports.shared import attainment_plot, cost_sentence, targets_json, targets_text, time_plot, token_costs

_COLUMNS = (
    Column("layout", "layout"),
    Column("gpus", "devices", ","),
    Column("price_per_hour", "price/h", ",.2f"),
    Column("goodput_rps", "goodput\nreq/s", "figure"),
    Column("ttft_p90_ms", "TTFT\np90 ms", ",.0f"),
    Column("tpot_p90_ms", "TPOT\np90 ms", ",.1f"),
    Column("bottleneck", "bottleneck"),
    Column("run", "run"),
)


@dataclass(frozen=True, slots=True)
class Plan:
    scenario: Scenario
    results: list[Result]
    """Best first."""
    model: str
    costs: str
    """Where the step costs come from."""
    trace: dict[str, Any]
    rate: float | None
    """The requests per second that must be served."""
    has_budget: bool
    notes: list[str]
    tier_advice: TierAdvice | None = None

    def serves(self, result: Result) -> bool:
        return result.goodput > 0 and (self.has_budget or result.goodput >= (self.rate or 0))

    @property
    def best(self) -> Result | None:
        return self.results[0] if self.serves(self.results[0]) else None

    def leader(self, split: bool) -> Result | None:
        return next((result for result in self.results if result.layout.is_split == split), None)

    def served_rate(self, result: Result) -> float:
        return min(result.goodput, self.rate or result.goodput)


def plan_report(plan: Plan) -> Report:
    rows = [_row(plan, result) for result in plan.results]
    layouts = [row | _details(result) for row, result in zip(rows, plan.results, strict=True)]
    leaders = [result for result in (plan.leader(True), plan.leader(False)) if result]
    targets, tiers, advice = plan.scenario.targets, plan.results[0].layout.tiers, plan.tier_advice
    document = {
        "model": plan.model,
        "costs": plan.costs,
        "seed": plan.scenario.seed,
        "targets": targets_json(targets),
        "rate_rps": plan.rate,
        "trace": plan.trace,
        "best": layouts[0] if plan.best else None,
        "layouts": layouts,
        "tiers": tiers_json(tiers, advice),
    }
    plots = [
        _ratio_plot(plan),
        attainment_plot([Series(describe(result.layout), result.attainment) for result in leaders], targets),
        time_plot({describe(result.layout): result.figures["phases_ms"] for result in leaders}),
    ]
    traffic = (
        f"Traffic: {plan.scenario.workload.name}, with {plan.trace['mean_input_tokens']:,.0f} tokens in and "
        f"{plan.trace['mean_output_tokens']:,.0f} out on average. Targets: {targets_text(targets)}."
    )
    basis, notes = f"Simulated, with costs from {plan.costs}.", [traffic, *plan.notes]
    if split := plan.leader(split=True):
        notes.append(link_note(split.layout.decode_kind))
        if assumption := link_assumption(split.layout.decode_kind):
            basis += f" {assumption}"
    if not all(result.long_run for result in plan.results):
        notes.append("A layout with a short run was only ranked, and its goodput is rougher than a long run's.")
    if any(result.layout.cell()[1] > 1 for result in plan.results):
        notes.append(f"Layouts of over {CELL_WORKERS} workers were simulated at that size, and scaled up.")
    verdict, tables = _verdict(plan), [Table("Layouts", _COLUMNS, rows, most_shown=12)]
    if tiers:
        verdict.append(f"Every layout has KV tiers: {tiers_text(tiers)}.")
    if advice:
        (verdict if tiers or advice.points else notes).append(tier_verdict(advice, plan.scenario))
    if assumed := advice.points[-1].result.layout.tiers if advice and advice.points else tiers:
        basis += f" {speeds_sentence(assumed)}"
    if advice and advice.has_curve:
        tables.append(tier_table(advice))
        plots += tier_plots(advice)
        notes += tier_notes(advice, plan.scenario)
    return Report("plan", verdict, basis, tables, [plot for plot in plots if plot], notes, document)


def describe(layout: Layout) -> str:
    prefill, decode = layout.prefill_kind, layout.decode_kind
    ranks = f" TP{decode.devices}" if decode.devices > 1 else ""
    if not layout.is_split:
        return f"{layout.decode} colocated {decode.name}{ranks}, step {decode.step_tokens}"
    other = f" {prefill.name}" if prefill.name != decode.name else ""
    auto = ", auto" if layout.placement == "auto" else ""
    return f"{layout.prefill}P{other} + {layout.decode}D {decode.name}{ranks}{auto}"


def _in_words(layout: Layout) -> str:
    def workers(count: int, role: str, device: str) -> str:
        each = f"{layout.decode_kind.devices} x {device}" + " each" * (count > 1)
        return f"{count:,} {role} worker{'s' * (count > 1)} ({each})"

    if not layout.is_split:
        steps = f"steps of {layout.decode_kind.step_tokens:,} tokens"
        return f"{workers(layout.decode, 'colocated', layout.decode_kind.name)}, with {steps}"
    pools = f"{workers(layout.prefill, 'prefill', layout.prefill_kind.name)} and "
    return pools + workers(layout.decode, "decode", layout.decode_kind.name)


def _verdict(plan: Plan) -> list[str]:
    if not (best := plan.best):
        nearest = plan.results[0]
        if nearest.goodput:
            reach = f"The nearest, {describe(nearest.layout)}, reaches {figure(nearest.goodput)} requests/s"
            return [f"No layout serves {figure(plan.rate or 0)} requests/s.", f"{reach}: {nearest.bottleneck.detail}."]
        share = f"Only {nearest.figures['attainment']:.0%} of requests do on {describe(nearest.layout)}"
        return ["No layout meets the targets, even at a light load.", f"{share}: {nearest.bottleneck.detail}."]
    lines = [f"Use {_in_words(best.layout)}: up to {figure(best.goodput)} requests/s within the targets."]
    if plan.rate:
        amount = f"{figure(plan.rate)} requests/s asked for"
        if best.goodput >= plan.rate:
            lines.append(f"That is {best.goodput / plan.rate:,.2f} times the {amount}.")
        else:
            lines.append(f"That falls short of the {amount}; leave out the budget to see what would serve it.")
    lines += [_comparison(plan, best), f"The bottleneck is {best.bottleneck.name}: {best.bottleneck.detail}."]
    if best.layout.price:
        lines.append(cost_sentence(best.layout.price, plan.served_rate(best), plan.trace))
    return lines


def _comparison(plan: Plan, best: Result) -> str:
    winner, loser = ("Splitting", "colocated") if best.layout.is_split else ("Colocated", "split")
    if not (other := plan.leader(not best.layout.is_split)):
        return "No split layout is possible here: it needs two workers that can pass KV to each other."
    if not plan.serves(other):
        return f"{winner} wins: no {loser} layout meets the targets{'' if plan.has_budget else ' at this rate'}."
    rival = f"the best {loser} layout ({describe(other.layout)})"
    ours, theirs = (result.layout.price or result.layout.devices for result in (best, other))
    if not plan.has_budget and theirs > ours:
        cost = f"costs {theirs:,.2f} an hour, against {ours:,.2f}" if best.layout.price else None
        return f"{winner} wins: {rival} {cost or f'needs {theirs:,} devices, against {ours:,}'}."
    if best.goodput <= RESOLUTION * other.goodput:
        return f"Split and colocated tie: {rival} serves {figure(other.goodput)}. Colocated is simpler to run."
    return f"{winner} wins by {best.goodput / other.goodput - 1:.0%}: {rival} serves {figure(other.goodput)}."


def _row(plan: Plan, result: Result) -> dict[str, Any]:
    layout, figures = result.layout, result.figures
    return {
        "layout": describe(layout),
        "placement": layout.placement,
        "prefill": layout.prefill,
        "decode": layout.decode,
        "prefill_gpu": layout.prefill_kind.device if layout.prefill else None,
        "decode_gpu": layout.decode_kind.device,
        "tensor_parallel": layout.decode_kind.devices,
        "step_tokens": layout.decode_kind.step_tokens,
        "gpus": layout.devices,
        "goodput_rps": result.goodput,
        "ttft_p90_ms": (figures["ttft_ms"] or {}).get("p90"),
        "tpot_p90_ms": (figures["tpot_ms"] or {}).get("p90"),
        "cache_hit_rate": figures["cache_hit_rate"],
        "bottleneck": result.bottleneck.name,
        "run": "long" if result.long_run else "short",
        "price_per_hour": layout.price,
        **token_costs(layout.price, plan.served_rate(result), plan.trace),
    }


def _details(result: Result) -> dict[str, Any]:
    return {
        "bottleneck_detail": result.bottleneck.detail,
        "link": link_json(result.layout.decode_kind) if result.layout.is_split else None,
        "restored_rate": result.figures["restored_rate"],
        "phases_ms": result.figures["phases_ms"],
        "attainment_by_rate": [{"rate_rps": rate, "attainment": share} for rate, share in result.attainment],
    }


def _ratio_plot(plan: Plan) -> Lines | None:
    """Plots goodput by prefill devices. In a plan for a rate the layouts differ in size, so it plots it by size."""
    families: dict[str, list[tuple[float, float]]] = {}
    for result in plan.results:
        layout = result.layout
        if layout.is_split or not plan.has_budget:
            size = layout.prefill * layout.prefill_kind.devices if plan.has_budget else layout.devices
            families.setdefault(_family(layout), []).append((size, result.goodput))
    series = [Series(name, sorted(points), joined=plan.has_budget) for name, points in list(families.items())[:6]]
    if not plan.has_budget:
        return Lines("Goodput by size", "devices", "requests/s", series, ("asked for", plan.rate or 0), whole_x=True)
    colocated = plan.leader(split=False)
    level = (describe(colocated.layout), colocated.goodput) if colocated else None
    plot = Lines("Goodput by ratio", "devices for prefill", "requests/s", series, level, whole_x=True)
    return plot if series else None


def _family(layout: Layout) -> str:
    devices = dict.fromkeys((layout.prefill_kind.name, layout.decode_kind.name))
    return f"{layout.placement}, {' to '.join(devices)}, TP{layout.decode_kind.devices}"
