"""`kvbaton bench`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvbaton.cli.flags import MOST_REQUESTS, AsJson, ModelsOut, Price, flag, read_rates, read_seconds, within
from kvbaton.cli.presenting import output_folder, present
from kvbaton.cli.progress import progress, run_until_stopped
from kvbaton.cli.terminal import Address, ApiKey, Tls, model_option
from kvbaton.cli.traffic import Traffic, read_traffic, with_traffic_flags
from kvbaton.connection import Connection
from kvbaton.reports.report import figure
from kvbaton.workloads.shapes import TURN_SECONDS
from kvbaton_core.errors import SetupError

if TYPE_CHECKING:
    from kvbaton.bench.cluster import Cluster
    from kvbaton.bench.openai_server import OpenAiServer

_USUAL_SECONDS = 30
_REQUESTS_A_CLIENT = 8
_MOST_CLIENTS = 100_000


@with_traffic_flags
def bench(
    context: typer.Context,
    rate: Annotated[list[float] | None, flag("N", "Requests a second. Repeatable. Default: 1, or a trace's.")] = None,
    concurrency: Annotated[list[int] | None, flag("N", "Or keep this many requests open. Repeatable.")] = None,
    requests: Annotated[int | None, flag("N", "In each run. Default: 30 s of them, or a whole trace.")] = None,
    duration: Annotated[str | None, flag("TIME", "Or as many as arrive in this time, such as 2min.")] = None,
    url: Annotated[str | None, flag("URL", "An OpenAI-compatible server, in place of a cluster.")] = None,
    model: Annotated[str | None, model_option("A model or an adapter. Default: the server's first.")] = None,
    price: Price = None,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
    out: ModelsOut = None,
    as_json: AsJson = False,
) -> None:
    """Put a cluster or any OpenAI-compatible server under load, and measure its latency and goodput."""
    from kvbaton.bench.report import bench_report

    server = _server(context.params)
    if price is not None:
        within(price, 1e-6, 1e9, "--price")
    with progress() as show:
        traffic = read_traffic(context.params)
        levels = _levels(context.params, traffic)
        folder = None if as_json and not out else output_folder(out, "bench", None if url else model)
        description, runs = run_until_stopped(_measure(server, traffic, levels, show))
    setup = {"server": description, "trace": traffic.summary, "seed": traffic.seed, "price_per_hour": price}
    present(bench_report(runs, traffic.targets, setup, traffic.notes + server.notes), folder, as_json)
    if all(run["failed"] == run["requests"] for run in runs):
        raise SetupError(f"every request failed: {next(iter(runs[0]['errors']))}")


def _server(flags: dict[str, Any]) -> "Cluster | OpenAiServer":
    if flags["url"] is None:
        from kvbaton.bench.cluster import Cluster

        return Cluster(Connection.to(flags["address"], flags["api_key"], flags["tls"]), flags["model"] or "")
    from kvbaton.bench.openai_server import OpenAiServer

    if flags["tls"]:
        raise SetupError("--tls cannot go with --url; start the URL with https, and set SSL_CERT_FILE if need be")
    # Not $KVBATON_API_KEY: the URL may be someone else's.
    return OpenAiServer(flags["url"], flags["model"], flags["api_key"] or os.environ.get("OPENAI_API_KEY"))


def _levels(flags: dict[str, Any], traffic: Traffic) -> list[tuple[float | None, int | None, int]]:
    """Returns each run's rate, concurrency and request count. One of the first two is None."""
    for first, second in (
        ("rate", "concurrency"),
        ("requests", "duration"),
        ("concurrency", "duration"),
        ("concurrency", "arrivals"),
    ):
        if flags[first] and flags[second]:
            raise SetupError(f"give --{first} or --{second}, not both")
    count = None if flags["requests"] is None else int(within(flags["requests"], 1, MOST_REQUESTS, "--requests"))
    if not (count or flags["duration"]) and (traffic.rows or 0) > MOST_REQUESTS:
        raise SetupError(f"a run may have {MOST_REQUESTS:,} requests at most; choose part of the trace with --requests")
    if flags["concurrency"]:
        clients = sorted({int(within(each, 1, _MOST_CLIENTS, "--concurrency")) for each in flags["concurrency"]})
        return [(None, each, count or traffic.rows or _REQUESTS_A_CLIENT * each) for each in clients]
    seconds = _USUAL_SECONDS if flags["duration"] is None else read_seconds(flags["duration"], "--duration")
    count = count or (None if flags["duration"] else traffic.rows)
    rates = read_rates(flags["rate"] or [traffic.rate or 1.0], 0 if count else seconds)
    return [(rate, None, count or max(1, round(rate * seconds))) for rate in rates]


async def _measure(
    server: "Cluster | OpenAiServer",
    traffic: Traffic,
    levels: list[tuple[float | None, int | None, int]],
    show: Callable[[str], None],
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    from kvbaton.bench.load_generator import LoadSpec, run_load
    from kvbaton.workloads.outcome import summarise

    async def run(rate: float | None, clients: int | None, count: int) -> dict[str, Any]:
        # Clients ignore the times. This rate only keeps a conversation's turns further apart than there are clients.
        requests = traffic.workload.requests(count, rate or 2 * (clients or 1) / TURN_SECONDS, traffic.seed)
        label = f"{figure(rate)} req/s" if rate else f"{clients} at once"
        load = LoadSpec(requests, traffic.workload.block_tokens, traffic.targets, clients)
        measured = await run_load(server, load, lambda text: show(f"{label}: {text}"))
        figures = summarise(measured.outcomes, traffic.targets)
        return {"rate_rps": rate, "concurrency": clients, **figures, "generator": measured.generator}

    async with server:
        return await server.describe(), [await run(*level) for level in levels]
