"""`kvbaton status --watch`: the router's page, in a terminal."""

import contextlib
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from kvbaton.cli.doctor import GRADE_COLOURS
from kvbaton.cli.status import headline, models_table, restored_shares, tiers_table
from kvbaton.cli.terminal import PHASE_COLOURS, plain_console, sanitize
from kvbaton.client import Client
from kvbaton.connection import Connection
from kvbaton.recent import fetch_recent
from kvbaton_core.errors import KvbatonError
from kvbaton_core.percentile import percentile
from router.insight.facts import duration
from router.insight.models import is_one_plain_model, open_and_queued
from router.insight.overview import SHOWN_REQUESTS, Recent, overview

_REFRESH_SECONDS = 1
_EVENTS = 3
_BAR_WIDTH = 12
_PHASES_WIDTH = 60
_CHART_WIDTH = 28
_LEVELS = "▁▂▃▄▅▆▇█"


def watch_cluster(address: str | None, api_key: str | None, tls: str | None, model: str) -> None:
    """Redraws the status until Ctrl-C. Only the first fetch may fail: a lost cluster is likely to come back."""
    console, connection = plain_console(), Connection.to(address, api_key, tls)
    with contextlib.suppress(KeyboardInterrupt), Client(address, api_key=api_key, tls=tls) as client:

        def look() -> RenderableType:
            status = client.status(model)
            recent = Recent() if status["totals"] is None else fetch_recent(connection, SHOWN_REQUESTS, status["model"])
            return Group(*_screen(status, overview(status, recent), blocks=not console.options.ascii_only))

        def screens(screen: RenderableType) -> Iterator[RenderableType]:
            while True:
                yield screen
                time.sleep(_REFRESH_SECONDS)
                try:
                    screen = look()
                except KvbatonError as error:
                    screen = Text(f"{sanitize(error.message)}\nTrying again", "red")

        first = look()
        if not console.is_terminal:
            for screen in screens(first):
                console.print(screen, "")
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for screen in screens(first):
                live.update(screen, refresh=True)


def _screen(status: dict[str, Any], figures: dict[str, Any], blocks: bool) -> Iterator[RenderableType]:
    active, queued = open_and_queued(status)
    if not is_one_plain_model(status):
        yield models_table(status)
        yield ""
    yield Text(headline(status), "bold")
    hits = _share(figures["hit_rate"]) + restored_shares(figures["restored_rates"])
    yield f"placement {status['placement']}, {active} open, {queued} queued, cache hits {hits}"
    for problem in status["problems"]:
        yield Text(sanitize(problem), "red")
    finding, *others = figures["findings"]
    yield Text(f"\n{finding['title']}", f"bold {GRADE_COLOURS[finding['grade']]}")
    if finding["advice"]:
        yield finding["advice"]
    for other in others:
        yield Text(other["title"], GRADE_COLOURS[other["grade"]])
    if figures["requests"]:
        yield ""
        yield _charts(figures["requests"], status, _LEVELS if blocks else "_.-=*#")
        yield _phases(figures["phases_ms"])
    yield ""
    yield _pools(status["workers"], figures["hit_rates"])
    if status.get("tiers"):
        yield tiers_table(status["tiers"])
    for event in status["events"][-_EVENTS:]:
        at = datetime.fromisoformat(event["time"]).astimezone()
        yield Text(f"{at:%H:%M:%S} {sanitize(event['text'])}", "dim")


def _charts(requests: list[dict[str, Any]], status: dict[str, Any], levels: str) -> Table:
    """Returns the TTFT and TPOT table, with a mark for each of the latest requests. Half height is the target."""
    numbers = (Column(name, justify="right") for name in ("median", "9 in 10", "target"))
    table = Table("", *numbers, "latest requests", box=None, pad_edge=False)
    for kind, label in (("ttft", "wait" if status.get("task") == "embed" else "TTFT"), ("tpot", "TPOT")):
        times = [request[f"{kind}_ms"] for request in requests if request[f"{kind}_ms"] is not None]
        target, chart = status["targets"][f"{kind}_seconds"] * 1000, Text()
        for each in times[-_CHART_WIDTH:]:
            level = min(len(levels) - 1, int(each / target * len(levels) / 2))
            chart.append(levels[level], "red" if each > target else "green")
        if times:
            table.add_row(label, *map(duration, (percentile(times, 50), percentile(times, 90), target)), chart)
    return table


def _phases(medians: dict[str, float]) -> Text:
    line, total = Text(), sum(medians.values()) or 1
    for phase, spent in medians.items():
        line.append("#" * round(spent / total * _PHASES_WIDTH), PHASE_COLOURS[phase])
    line.append("\n")
    for phase, spent in medians.items():
        line.append(f"{phase} {duration(spent)}  ", PHASE_COLOURS[phase])
    return line.append("(medians)", "dim")


def _pools(workers: list[dict[str, Any]], hit_rates: dict[str, float]) -> Table:
    numbers = (Column(name, justify="right") for name in ("active", "booked", "hits"))
    table = Table("pool", "worker", "state", *numbers, "KV held", box=None, pad_edge=False)
    for worker in sorted(workers, key=lambda worker: worker["role"] == "decode"):
        figures = []
        if worker["state"] != "unreachable":
            held = worker["kv_pages_held"] / max(1, worker["kv_pages_total"])
            bar = f"[{'#' * round(held * _BAR_WIDTH):{_BAR_WIDTH}}] {held:.0%}"
            hits = _share(hit_rates.get(worker["id"]))
            figures = [str(worker["active_requests"]), f"{worker['booked_tokens']:,}", hits, bar]
            if not worker["kv_pages_total"]:  # it makes embeddings
                del figures[2:]
        table.add_row(Text(worker["role"], PHASE_COLOURS[worker["role"]]), worker["id"], worker["state"], *figures)
    return table


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
