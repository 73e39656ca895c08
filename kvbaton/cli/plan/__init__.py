"""`kvbaton plan`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from kvbaton.cli.flags import AsJson, Out, flag, within
from kvbaton.cli.presenting import output_folder, present
from kvbaton.cli.progress import progress
from kvbaton.cli.traffic import read_traffic, with_traffic_flags
from kvbaton.reports.files import write_text
from kvbaton.reports.report import figure
from kvbaton_core.errors import SetupError

_MOST_DEVICES = 32_768


def _hardware(metavar: str, text: str, *names: str) -> Any:
    return flag(metavar, text, *names, panel="Model and hardware")


def _tier(metavar: str, text: str) -> Any:
    return flag(metavar, text, panel="KV tiers")


@with_traffic_flags
def plan(
    context: typer.Context,
    gpus: Annotated[int | None, flag("N", "Find the best goodput from this many devices.")] = None,
    budget: Annotated[float | None, flag("PRICE", "The same, for this much an hour. It needs --price.")] = None,
    rate: Annotated[float | None, flag("N", "Find the cheapest layout for N requests/s. Default: a trace's.")] = None,
    model: Annotated[
        str | None, _hardware("NAME", "A preset such as llama-3.1-8b, a hub name or a config.json.")
    ] = None,
    gpu: Annotated[list[str] | None, _hardware("NAME", "Such as h100, or NAME:TFLOPS:GB:GB/S. Repeatable.")] = None,
    profile: Annotated[
        list[Path] | None, _hardware("FILE", "From `kvbaton profile`, in place of those two. Repeatable.")
    ] = None,
    price: Annotated[
        list[str] | None, _hardware("PRICE", "Of a device for an hour: 2.5, or h100=2.5. Repeatable.")
    ] = None,
    link: Annotated[
        str | None, _hardware("SPEED", "Assume this for each device's KV. Default: 100Gb/s, or as profiled.")
    ] = None,
    tensor_parallel: Annotated[
        list[int] | None, _hardware("N", "Devices in a worker. Default: 1, 2, 4, 8, and if need be 16, 32.")
    ] = None,
    gpus_per_host: Annotated[
        int | None, _hardware("N", "Devices on a host. Default: 8, or 4 of gb200 or gb300.")
    ] = None,
    fp8: Annotated[bool, _hardware("", "Quantize the weights to 8 bits.", "--fp8")] = False,
    draft_tokens: Annotated[
        int | None, _hardware("N", "Speculate with so many guesses. Default: none, or as profiled.")
    ] = None,
    acceptance: Annotated[
        float | None, _hardware("SHARE", "How often a guess is right in this traffic, such as 0.7.")
    ] = None,
    kv_host_cache: Annotated[
        str | None, _tier("SIZE", "Plan with this much of each host's memory, such as 1TB.")
    ] = None,
    kv_store: Annotated[str | None, _tier("DIR", "Plan with a store, and name this folder in the settings.")] = None,
    kv_store_size: Annotated[str | None, _tier("SIZE", "Plan with a store of this size. Default: 100GB.")] = None,
    kv_host_speed: Annotated[str | None, _tier("SPEED", "From host memory to each device. Default: 4GB/s.")] = None,
    kv_store_speed: Annotated[str | None, _tier("SPEED", "Of the store, for all workers. Default: 10GB/s.")] = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Simulate layouts, and say how many prefill and decode devices the traffic needs. It needs no GPU."""
    from kvbaton.cli.plan.hardware import read_hardware
    from kvbaton.cli.plan.tiers import varied_tier
    from kvbaton.planner.goodput import Result, Scenario
    from kvbaton.planner.recommendation import settings_text
    from kvbaton.planner.report import Plan, describe, plan_report
    from kvbaton.planner.search import best_for_budget
    from kvbaton.planner.sizing import cheapest_for_rate
    from kvbaton.planner.space import Budget
    from kvbaton.planner.tier_report import tiers_text
    from kvbaton.planner.tier_sizing import advise
    from kvbaton.planner.trials import Trials

    limits = {"--gpus": (gpus, 1, _MOST_DEVICES), "--budget": (budget, 1e-3, 1e9), "--rate": (rate, 1e-4, 1e7)}
    for name, (value, least, most) in limits.items():
        if value is not None:
            within(value, least, most, name)
    if budget and not price:
        raise SetupError("--budget is a price for an hour, so it needs --price; for a number of devices, use --gpus")
    hardware, spending = read_hardware(context.params), Budget(gpus, budget)
    kinds = hardware.kinds()  # for usual lengths, so that bad flags fail before a large trace is read
    if not any(map(spending.workers, kinds)):
        smallest = min(kinds, key=lambda kind: kind.devices * (kind.device_price or 1))
        raise SetupError(f"the budget is too small for one worker, which takes {smallest.devices} x {smallest.device}")
    name, costs, notes, can_save = hardware.name, hardware.costs, hardware.notes, all(kind.can_save for kind in kinds)

    with progress() as show:
        traffic, has_budget = read_traffic(context.params), bool(gpus or budget)
        if not has_budget and not (rate := rate or traffic.rate):
            raise SetupError("give --gpus to find the best goodput, or --rate to find the fewest devices")
        folder = None if as_json and not out else output_folder(out, "plan")
        scenario = Scenario(traffic.workload, traffic.targets, traffic.seed, traffic.rows)
        kinds = hardware.kinds(traffic)

        def on_result(result: Result) -> None:
            beside = f" with {tiers_text(result.layout.tiers)}" if result.layout.tiers else ""
            show(f"Simulating: {describe(result.layout)}{beside} serves {figure(result.goodput)} requests/s")

        show("Simulating")
        with Trials(scenario) as trials:
            if has_budget:
                results = best_for_budget(trials, kinds, spending, on_result)
            else:
                results = cheapest_for_rate(trials, kinds, rate or 0, on_result)
            found = Plan(scenario, results, name, costs, traffic.summary, rate, has_budget, traffic.notes + notes)
            # A tier may bring the targets within reach of a budget whose every layout misses them.
            if can_save and (found.best or has_budget):
                advice = advise(trials, found.best or results[0], varied_tier(context.params), on_result)
                found = replace(found, tier_advice=advice)

    settings = None
    if folder and (best := found.best):
        text = settings_text(best, scenario, name, "fp8" if fp8 else None, found.served_rate(best), kv_store)
        settings = write_text(folder / "settings.yaml", text)
    elif folder:
        _remove_old_settings(folder / "settings.yaml")
    present(plan_report(found), folder, as_json, settings)


def _remove_old_settings(path: Path) -> None:
    """Deletes an earlier plan's settings file, which would pass for this one's."""
    if path.is_file() and path.read_bytes().startswith(b"# From `kvbaton plan`"):
        path.unlink()
