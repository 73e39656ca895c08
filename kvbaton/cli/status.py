"""`kvbaton status`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.table import Column, Table

from kvbaton.cli.terminal import Address, ApiKey, Model, Tls, plain_console, sanitize
from kvbaton.client import Client
from kvbaton_core.errors import invalid
from kvbaton_core.sizes import size
from router.insight.models import distinct_tiers, is_one_plain_model, is_unloaded, other_models

REASONS = {
    "setting": "the placement setting says so",
    "recovery": "placed again on a retry",
    "one_token": "there was nothing to decode",
    "no_pair": "no prefill worker could pair with a decode worker",
    "spares_streams": "the prompt would have held up the decode worker's streams",
    "sooner": "a prefill worker could start the answer sooner",
    "short_prompt": "the prompt was too short to be worth a transfer",
    "cached": "the decode worker had most of the prompt cached",
    "slow_link": "the link was too slow",
    "prefill_busy": "the prefill pool was busy",
    "decode_busy": "the decode pool was busy",
    "background": "a background request runs on the least busy worker",
}
_TIER_NAMES = {"host": "host memory", "store": "the store"}


def status(
    model: Model = None,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every counter, as JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the pools and timings on screen, until Ctrl-C.")] = False,
) -> None:
    """Show the cluster's models and workers, their load and the cache hit rate."""
    if watch:
        if as_json:
            raise invalid("--watch draws a screen, and cannot be used with --json")
        from kvbaton.cli.watch import watch_cluster

        watch_cluster(address, api_key, tls, model or "")
        return
    with Client(address, api_key=api_key, tls=tls) as client:
        if as_json:
            print(json.dumps(client.status(model or ""), indent=2))
        else:
            _print(model_statuses(client, model))


def model_statuses(client: Client, model: str | None) -> list[dict[str, Any]]:
    """Returns the status of the model that is named, or else of each model, the default first."""
    first = client.status(model or "")
    return [first, *(client.status(name) for name in ([] if model else other_models(first)))]


def _print(statuses: list[dict[str, Any]]) -> None:
    console, first = plain_console(), statuses[0]
    if not is_one_plain_model(first):
        console.print(models_table(first), "")
    for each in statuses:
        console.print(headline(each), style="bold")
        if each.get("task") == "embed" and each["workers"]:
            console.print("embeddings of up to {context_tokens:,} tokens".format(**each))
        elif not is_unloaded(each):
            console.print(
                "placement {placement}, transport {transport}, context {context_tokens:,} tokens".format(**each)
            )
        for line in scaling_lines(each):
            console.print(line)
        if each.get("task") != "embed" and (each["workers"] or not statuses[1:]):
            console.print(_workers_table(each["workers"]))
        if statuses[1:]:
            console.print(*_totals_lines(each), "", sep="\n")
    console.print(_processes_table([*first["routers"], *(worker for each in statuses for worker in each["workers"])]))
    if tiers := distinct_tiers(statuses):
        console.print(tiers_table(tiers))
    for line in [] if statuses[1:] else _totals_lines(first):
        console.print(line)
    for problem in _problems(statuses):
        console.print(sanitize(problem), style="red")


def headline(status: dict[str, Any]) -> str:
    state = status["state"] if is_unloaded(status) else "serving" if status["serving"] else "NOT serving"
    return f"{sanitize(status['model'])}: {state}"


def models_table(status: dict[str, Any]) -> Table:
    """Returns a row for each model, with the workers that are ready out of those wanted."""
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("prefill", "decode", "TTFT", "TPOT"))
    names, adapters = Column("model", overflow="fold"), Column("adapters", overflow="fold")
    table = Table(names, "task", "state", *numbers, adapters, box=None, pad_edge=False)
    for model in status["models"]:
        pools = (f"{model['ready'][role]}/{model['pools'].get(role, '?')}" for role in ("prefill", "decode"))
        ttft, tpot = (f"{model['targets'][name]:g} s" for name in ("ttft_seconds", "tpot_seconds"))
        held = sanitize(", ".join(adapter["name"] for adapter in model["adapters"]))
        tpot = tpot if model["task"] == "generate" else "-"
        table.add_row(sanitize(model["name"]), model["task"], model["state"], *pools, ttft, tpot, held)
    for model in status.get("missing_models", ()):
        table.add_row(sanitize(model["name"]), "", model["state"])
    return table


def _totals_lines(status: dict[str, Any]) -> Iterator[str]:
    if not ((totals := status["totals"]) and totals["requests"]):
        return
    if status.get("task") == "embed":
        yield f"requests: {totals['requests']:,} finished, with {totals['prompt_tokens']:,} tokens"
        return
    hit_rate = totals["cached_tokens"] / totals["prompt_tokens"]
    rates = {kind: totals.get(f"restored_{kind}_tokens", 0) / totals["prompt_tokens"] for kind in _TIER_NAMES}
    yield (
        f"requests: {totals['requests']:,} finished, {totals['split_requests']:,} of them split; "
        f"{hit_rate:.0%} of prompt tokens were cached{restored_shares(rates)}"
    )
    for each in status.get("placements", ()):
        share, reason = each["requests"] / totals["requests"], REASONS.get(each["reason"], each["reason"])
        yield f"  {share:4.0%} {each['placement']}: {reason}"


def _problems(statuses: list[dict[str, Any]]) -> list[str]:
    """Returns each problem once. One that not all of these models have follows its model's name."""
    shared = [problem for problem in statuses[0]["problems"] if all(problem in each["problems"] for each in statuses)]
    own = [(each["model"], problem) for each in statuses for problem in each["problems"] if problem not in shared]
    return [*shared, *(f"{model}: {problem}" for model, problem in own)]


def scaling_lines(cluster: dict[str, Any]) -> list[str]:
    """Returns the bounds of scaling, and what it waits for."""
    if not (scaling := cluster.get("scaling")):
        return []
    bounds = "between {min_workers} and {max_workers} workers".format(**scaling)
    if not scaling["on"]:
        return [f"scaling {bounds} is off until `kvbaton scale --auto`"]
    start, waited = scaling["start_seconds"], scaling["host_wait_seconds"]
    lines = [f"scaling {bounds}" + (f"; a start takes up to {start:.0f} s" if start else "")]
    if loading := sum(scaling["loading"].values()):
        lines.append(f"  {loading} more loading")
    if count := sum(scaling["without_room"].values()):
        state = "wanted, with no room" if waited is None else f"waiting for a host, for {waited} s"
        lines.append(f"  {count} more {state}: {scaling['no_room']}")
    return lines


def restored_shares(rates: dict[str, float]) -> str:
    """Returns the shares of prompt tokens that came from each kind of tier, in brackets, or nothing if none did."""
    text = ", ".join(f"{rate:.0%} from {_TIER_NAMES[kind]}" for kind, rate in rates.items() if rate)
    return f" ({text})" if text else ""


def tiers_table(tiers: list[dict[str, Any]]) -> Table:
    numbers = (Column(name, justify="right") for name in ("used", "limit", "reads", "saved", "restored", "failed"))
    table = Table("tier", Column("hosts", overflow="fold"), *numbers, box=None, pad_edge=False)
    for tier in tiers:
        speed, hosts = tier["read_bytes_per_second"], tier["hosts"]
        table.add_row(
            tier["kind"],
            f"{len(hosts)} hosts" if hosts[1:] else hosts[0],
            size(tier["used_bytes"]),
            size(tier["limit_bytes"]),
            f"{size(speed)}/s" if speed else "-",
            f"{tier['tokens_saved']:,}",
            f"{tier['tokens_restored']:,}",
            f"{tier['saves_failed'] + tier['restores_failed']:,}",
        )
    return table


def _workers_table(workers: list[dict[str, Any]]) -> Table:
    numbers = ("active", "pages\nheld", "pages\ncached", "KV\nsent", "KV\nreceived")
    table = Table("worker", "role", *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)
    for worker in workers:
        figures = []
        if worker["state"] != "unreachable":
            figures = [
                str(worker["active_requests"]),
                f"{worker['kv_pages_held']}/{worker['kv_pages_total']}",
                str(worker["kv_pages_cached"]),
                size(worker["kv_bytes_sent"]),
                size(worker["kv_bytes_received"]),
            ]
        table.add_row(worker["id"], worker["role"], *figures)
    return table


def _processes_table(processes: list[dict[str, Any]]) -> Table:
    names = ("state", "host", "pid", "version")
    table = Table("process", *(Column(name, overflow="fold") for name in names), box=None, pad_edge=False)
    for process in processes:
        table.add_row(process["id"], *(str(process[name]) for name in names))
    return table
