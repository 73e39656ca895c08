"""`kvbaton sweep`."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvbaton.cli.flags import AsJson, ModelsOut, Price, flag, read_rates, read_seconds, within
from kvbaton.cli.presenting import output_folder, present
from kvbaton.cli.progress import progress, run_until_stopped
from kvbaton.cli.terminal import Address, ApiKey, Model, Tls, note
from kvbaton.cli.traffic import Traffic, read_traffic, with_traffic_flags
from kvbaton.connection import Connection
from kvbaton.reports.report import Report, figure
from kvbaton_core.errors import SetupError

if TYPE_CHECKING:
    from kvbaton.bench.cluster import Cluster
    from kvbaton.bench.journal import SweepJournal
    from kvbaton.planner.profile import Profile

_LADDER = (0.5, 0.8, 1.1, 1.5)  # times the best goodput that is predicted
_FINGERPRINTED_REQUESTS = 1000


@with_traffic_flags
def sweep(
    context: typer.Context,
    ratio: Annotated[list[str] | None, flag("P:D", "Prefill and decode workers. Repeatable. Default: all.")] = None,
    rate: Annotated[
        list[float] | None, flag("N", "Requests a second. Repeatable. Default: around the prediction.")
    ] = None,
    duration: Annotated[str, flag("TIME", "Of each run. Default: 60s.")] = "60s",
    repeats: Annotated[int, flag("N", "Of each run, with other arrivals. Default: 3.")] = 3,
    profile: Annotated[Path | None, flag("FILE", "For the predictions. Default: take one first.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Carry on the sweep in the --out folder.")] = False,
    price: Price = None,
    model: Model = None,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
    out: ModelsOut = None,
    as_json: AsJson = False,
) -> None:
    """Measure each pool ratio and a colocated baseline on a running cluster, then put its pools back."""
    from kvbaton.bench.cluster import Cluster

    within(repeats, 1, 100, "--repeats")
    if price is not None:
        within(price, 1e-6, 1e9, "--price")
    seconds = read_seconds(duration, "--duration")
    flags = context.params | {"duration": seconds, "rate": read_rates(rate or [], seconds)}
    cluster = Cluster(Connection.to(address, api_key, tls), model or "")
    with progress("Stopped. The same command with --resume carries on.") as show:
        traffic, folder = read_traffic(flags), output_folder(out, "sweep", model)
        report = run_until_stopped(_sweep(cluster, flags, traffic, folder, show))
    present(report, folder, as_json)


async def _sweep(
    cluster: "Cluster", flags: dict[str, Any], traffic: Traffic, folder: Path, show: Callable[[str], None]
) -> Report:
    from kvbaton.bench.cluster import as_running, checkpoint_name
    from kvbaton.bench.journal import SweepJournal
    from kvbaton.bench.sweep import Design, Ratio, Sweep
    from kvbaton.bench.sweep_report import sweep_report
    from kvbaton.planner.goodput import Scenario, measure
    from kvbaton.planner.tuning import best_colocated, pinnable

    async with cluster:
        await cluster.check_can_be_pinned()
        server, status = await cluster.describe(), await cluster.status()
        workers = sum(status["pools"].values())
        ratios = [
            *(Ratio(count, workers - count) for count in _prefill_counts(flags["ratio"], workers)),
            Ratio(0, workers),
        ]
        journal = SweepJournal.open(folder, _experiment(flags, traffic, server, ratios), status, flags["resume"])
        kind = (await _profile(cluster, flags["profile"], journal, checkpoint_name(status), show)).worker_kind()
        kind = as_running(kind, status)
        if reason := kind.kv_format.immovable:
            raise SetupError(f"nothing can be split, since {reason}; profile a cluster with a worker in each pool")
        scenario, predicted = Scenario(traffic.workload, traffic.targets, flags["seed"], traffic.rows), {}
        show("Tuning the colocated baseline")
        tuned = best_colocated(scenario, workers, list(pinnable(kind))).layout.decode_kind
        for ratio in ratios:
            show(f"Predicting {ratio.name}")
            predicted[ratio.name] = measure(scenario, ratio.layout(kind, tuned), 0, long_run=False).goodput
        rates = flags["rate"] or [float(f"{share * max(predicted.values()):.2g}") for share in _LADDER]
        if not rates[0]:
            raise SetupError("no layout is predicted to meet the targets; relax --ttft and --tpot, or give --rate")
        repeats, seconds = flags["repeats"], flags["duration"]
        design = Design(traffic.workload, traffic.targets, flags["seed"], ratios, rates, repeats, seconds, kind, tuned)
        minutes = len(ratios) * design.repeats * sum(len(design.load(rate, 0).requests) / rate for rate in rates) / 60
        note(f"{len(ratios)} layouts at {', '.join(map(figure, rates))} requests/s: about {figure(minutes)} min in all")
        await Sweep(cluster, design, journal, folder).run(show)
    setup = {"server": server, "trace": traffic.summary, "predicted": predicted, "price_per_hour": flags["price"]}
    return sweep_report(design, journal.runs, setup, traffic.notes + list(dict.fromkeys(cluster.notes)))


def _prefill_counts(given: list[str] | None, workers: int) -> list[int]:
    if workers < 2:
        raise SetupError("a sweep needs a cluster of two workers or more; `kvbaton scale` adds some")
    counts = set()
    for text in given or ():
        found = re.fullmatch(r"([1-9]\d{0,4}):([1-9]\d{0,4})", text.strip())
        if not found or int(found[1]) + int(found[2]) != workers:
            raise SetupError(
                f"--ratio should add up to the {workers} workers, as 1:{workers - 1} does (got {text[:40]!r})"
            )
        counts.add(int(found[1]))
    return sorted(counts or range(1, workers))


def _experiment(flags: dict[str, Any], traffic: Traffic, server: dict[str, Any], ratios: list[Any]) -> dict[str, Any]:
    from kvbaton.bench.journal import stored_targets

    sample = traffic.workload.requests(traffic.rows or _FINGERPRINTED_REQUESTS, 1)
    return {
        "model": server["model"],
        "version": server["versions"],
        "traffic": f"{traffic.workload.name} ({hashlib.sha256(repr(sample).encode()).hexdigest()[:8]})",
        "target": stored_targets(traffic.targets),
        "ratio": ratios,
        **{name: flags[name] for name in ("rate", "duration", "repeats", "seed")},
    }


async def _profile(
    cluster: "Cluster", path: Path | None, journal: "SweepJournal", model: str, show: Callable[[str], None]
) -> "Profile":
    from kvbaton.bench.profiler import Scope, take_profile
    from kvbaton.planner.profile import Profile

    if journal.profile:
        return Profile.model_validate(journal.profile)
    profile = Profile.load(Path(path)) if path else await take_profile(cluster, Scope(), show)
    if profile.model != model:
        raise SetupError(f"the profile is of {profile.model}, but the cluster serves {model}")
    journal.profile = profile.model_dump(mode="json")
    return profile
