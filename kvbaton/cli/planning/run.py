"""The steps of `kvbaton plan`: check the flags, read the traffic, search, and write the report and the settings."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvbaton.cli.flags import within
from kvbaton.cli.planning.hardware import read_hardware
from kvbaton.cli.planning.scaling import check_replayable, read_bounds
from kvbaton.cli.planning.tiers import varied_tier
from kvbaton.cli.presenting import output_folder, present
from kvbaton.cli.progress import progress
from kvbaton.cli.traffic import read_traffic
from kvbaton.planner.autoscaling import compare
from kvbaton.planner.goodput import Result, Scenario, measure
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.notation import NamedLayout, describe
from kvbaton.planner.recommendation import settings_text
from kvbaton.planner.report.build import plan_report
from kvbaton.planner.report.plan import Plan, cost_text
from kvbaton.planner.report.tiers import tiers_text
from kvbaton.planner.search import best_for_budget
from kvbaton.planner.sizing import cheapest_for_rate
from kvbaton.planner.space import Budget, cost
from kvbaton.planner.tier_sizing import advise
from kvbaton.planner.trials import Trials
from kvbaton.reports.files import write_text
from kvbaton.reports.report import figure
from kvbaton_core.errors import SetupError

_LIMITS = {"gpus": (1, 32_768), "budget": (1e-3, 1e9), "rate": (1e-4, 1e7)}


def run_plan(flags: dict[str, Any]) -> None:
    """Makes the plan that the command's parameters ask for. `flags` has them by name."""
    budget, named = _read_budget(flags), [NamedLayout.parse(text) for text in flags["layout"] or ()]
    bounds, hardware = read_bounds(flags), read_hardware(flags, named)
    _check_size(hardware.kinds(None), named, budget)  # at usual lengths, to fail before a large trace is read

    with progress() as show:
        traffic = read_traffic(flags)
        if bounds:
            check_replayable(traffic, flags["rate"])
        if not (rate := flags["rate"]) and not (budget or named or (rate := traffic.rate)):
            raise SetupError(
                "give --gpus to find the best goodput, or --rate to find the fewest devices, or a --layout"
            )
        folder = None if flags["as_json"] and not flags["out"] else output_folder(flags["out"], "plan")
        scenario, kinds = (
            Scenario(traffic.workload, traffic.targets, traffic.seed, traffic.rows),
            hardware.kinds(traffic),
        )

        def on_result(result: Result) -> None:
            beside = f" with {tiers_text(result.layout.tiers)}" if result.layout.tiers else ""
            show(f"Simulating: {describe(result.layout)}{beside} serves {figure(result.goodput)} requests/s")

        show("Simulating")
        with Trials(scenario) as trials:
            if named:
                results = _evaluate(trials, [each.resolve(kinds) for each in named], rate, on_result)
            elif budget:
                results = best_for_budget(trials, kinds, budget, on_result)
            else:
                results = cheapest_for_rate(trials, kinds, rate, on_result)
            plan = Plan(scenario, traffic, hardware.inputs, kinds, results, rate, budget, is_named=bool(named))
            # A tier may bring the targets within reach of a budget whose every layout misses them.
            if all(kind.can_save for kind in kinds) and (plan.best or not plan.is_for_rate):
                plan = replace(plan, tier_advice=advise(trials, plan.shown, varied_tier(flags), on_result))
            if bounds and plan.best and (mean_rate := rate or traffic.rate):
                plan = replace(plan, scaling=compare(trials, plan.best, mean_rate, bounds, show))
            report = plan_report(plan, trials)

    present(
        report, folder, flags["as_json"], folder and _write_settings(plan, folder / "settings.yaml", flags["kv_store"])
    )


def _read_budget(flags: dict[str, Any]) -> Budget | None:
    for name, (least, most) in _LIMITS.items():
        if flags[name] is not None:
            within(flags[name], least, most, f"--{name}")
    if flags["budget"] and not flags["price"]:
        raise SetupError("--budget is a price for an hour, so it needs --price; for a number of devices, use --gpus")
    return Budget(flags["gpus"], flags["budget"]) if flags["gpus"] or flags["budget"] else None


def _check_size(kinds: list[WorkerKind], named: list[NamedLayout], budget: Budget | None) -> None:
    layouts = [each.resolve(kinds) for each in named]
    if not budget:
        return
    if not any(map(budget.workers, kinds)):
        smallest = min(kinds, key=lambda kind: kind.devices * (kind.device_price or 1))
        raise SetupError(f"the budget is too small for one worker, which takes {smallest.devices} x {smallest.device}")
    for layout in layouts:
        if budget.workers(layout.decode_kind, beside=layout.resized(layout.prefill, 0)) < layout.decode:
            raise SetupError(f"--layout {describe(layout)!r} takes {cost_text(layout)}, which is over the budget")


def _evaluate(
    trials: Trials, layouts: list[Layout], rate: float | None, on_result: Callable[[Result], None]
) -> list[Result]:
    """Returns a long run's result for each layout: first those that reach the rate, by goodput for their cost."""
    guesses = trials.map(measure, [(layout, 0, False) for layout in dict.fromkeys(layouts)], on_result)
    results = trials.map(measure, [(short.layout, short.goodput, True) for short in guesses], on_result)
    return sorted(results, key=lambda each: (each.goodput < (rate or 0), -each.goodput / cost(each.layout)))


def _write_settings(plan: Plan, path: Path, store: str | None) -> Path | None:
    """Writes the recommendation's settings. With none, it deletes an earlier plan's, which would pass for them."""
    if plan.best and plan.inputs.has_checkpoint:
        return write_text(path, settings_text(plan, plan.best, store))
    if path.is_file() and path.read_bytes().startswith(b"# From `kvbaton plan`"):
        path.unlink()
    return None
