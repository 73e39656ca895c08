"""`kvbaton usage`."""

import asyncio
import contextlib
import csv
import json
import os
import re
import sys
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from grpc import StatusCode
from rich.table import Column, Table

from kvbaton.cli.flags import flag
from kvbaton.cli.terminal import Address, Tls, model_option, note, plain_console, sanitize
from kvbaton.client import Client
from kvbaton.connection import Connection, translating_errors
from kvbaton_core.errors import KvbatonError, SetupError, invalid
from kvbaton_core.stubs.admin_pb2 import UsageQuery
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub
from kvbaton_core.usage import COUNTS, HOUR_SECONDS, UsageFile, UsageRow

_DAY_SECONDS = 24 * HOUR_SECONDS
_CALL_SECONDS = 60
_COLUMNS = ("period", "tenant", "model", *COUNTS)
_HEADINGS = ("requests", "prompt tokens", "of those cached", "output tokens")
_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@]")


class Period(StrEnum):
    TOTAL = "total"
    MONTH = "month"
    DAY = "day"
    HOUR = "hour"


_LABELS = {Period.TOTAL: "total", Period.MONTH: "%Y-%m", Period.DAY: "%Y-%m-%d", Period.HOUR: "%Y-%m-%dT%H:00Z"}


def usage(
    since: Annotated[str | None, flag("WHEN", "From this month, day or hour in UTC, or so long ago, as in 7d.")] = None,
    until: Annotated[str | None, flag("WHEN", "Up to this one, which is left out.")] = None,
    by: Annotated[Period, typer.Option(help="Give each tenant a row for each of these.")] = Period.TOTAL,
    tenant: Annotated[str | None, flag("NAME", "Only this tenant.")] = None,
    model: Annotated[str | None, model_option("Only this model or adapter.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    usage_file: Annotated[str | None, flag("FILE", "Read this file, and ask no cluster.")] = None,
    address: Address = None,
    tls: Tls = None,
) -> None:
    """Show the requests and tokens that each tenant has used. It needs the cluster secret."""
    if as_json and as_csv:
        raise invalid("give --json or --csv, not both")
    start = 0 if since is None else _parse_time(since, "--since")
    end = _hour_of(time.time()) + HOUR_SECONDS if until is None else _parse_time(until, "--until")
    if until is not None and start >= end:
        raise invalid(f"--until should be after --since, since it is left out (got {_shown(start)} and {_shown(end)})")
    query = UsageQuery(since=start, until=end, period_seconds=HOUR_SECONDS if by is Period.HOUR else _DAY_SECONDS)
    found = _ask(Connection.to(address, None, tls), query) if usage_file is None else _read(usage_file, query)
    if model and found and all(row[2] != model for row in found):
        model = _listed_name(model, address, tls) if usage_file is None else model
        if model not in (used := {row[2] for row in found}):
            note(f"That period has usage of {', '.join(sorted(used))}, and none of {model}.")
    rows = _summed([row for row in found if tenant in (None, row[1]) and model in (None, row[2])], by)
    if as_json:
        bounds = {"since": None if since is None else _shown(start), "until": _shown(end)}
        print(json.dumps({"version": 1, **bounds, "by": by.value, "rows": rows}, indent=2))
    elif as_csv:
        _print_csv(rows)
    elif rows:
        _print_table(rows, by)
    else:
        whose = ("" if model is None else f" of {model}") + ("" if tenant is None else f" by {tenant}")
        print(sanitize(f"No usage{whose} in that period"))


def _parse_time(text: str, name: str) -> int:
    """Returns the Unix time of the hour that the text names."""
    text = text.strip()
    try:
        if ago := re.fullmatch(r"(\d+) ?([hd])", text.lower()):
            return _hour_of(
                (datetime.now(UTC) - timedelta(hours=int(ago[1]) * (24 if ago[2] == "d" else 1))).timestamp()
            )
        moment = datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text)
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        raise invalid(f"{name} should be like 2026-03, 2026-03-14, 2026-03-14T09, 12h or 7d (got {text!r})") from None
    if seconds % HOUR_SECONDS:
        raise invalid(f"{name} should be a whole hour in UTC, which is how usage is kept (got {text!r})")
    return int(seconds)


def _hour_of(seconds: float) -> int:
    return int(seconds // HOUR_SECONDS) * HOUR_SECONDS


def _shown(seconds: int, form: str = "%Y-%m-%dT%H:%M:%SZ") -> str:
    return time.strftime(form, time.gmtime(seconds))


def _ask(connection: Connection, query: UsageQuery) -> list[UsageRow]:
    try:
        with connection.open() as channel, translating_errors(connection.address):
            replies = AdminStub(channel).GetUsage(query, metadata=connection.admin_metadata, timeout=_CALL_SECONDS)
            return [tuple(row) for reply in replies for row in json.loads(reply.json)]
    except KvbatonError as error:
        if error.code is StatusCode.UNIMPLEMENTED:
            raise KvbatonError(error.code, "this router runs an older kvbaton, which keeps no usage") from None
        if error.code is StatusCode.UNAVAILABLE:
            hint = "with no cluster, give --usage-file FILE, which is usually in ~/.local/state/kvbaton"
            raise KvbatonError(error.code, f"{error.message} ({hint})") from None
        raise


def _listed_name(given: str, address: str | None, tls: str | None) -> str:
    """Returns the name in the rows for an alias or another spelling. A model that has been removed has only the one."""
    with contextlib.suppress(KvbatonError), Client(address, tls=tls) as client:
        status = client.status(given)
        return str(status.get("adapter") or status["model"])
    return given


def _read(name: str, query: UsageQuery) -> list[UsageRow]:
    if not os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113 - Path's raise for odd names
        raise SetupError(f"--usage-file {name} is not a file")
    return asyncio.run(UsageFile(Path(path)).read(query.since, query.until, query.period_seconds))


def _summed(rows: list[UsageRow], by: Period) -> list[dict[str, Any]]:
    sums: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for start, tenant, model, *counts in rows:
        sums[_shown(start, _LABELS[by]), tenant, model].update(dict(zip(COUNTS, counts, strict=True)))
    return [dict(zip(_COLUMNS, (*key, *sums[key].values()), strict=True)) for key in sorted(sums)]


def _print_csv(rows: list[dict[str, Any]]) -> None:
    writer = csv.DictWriter(sys.stdout, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {name: _as_text(row[name]) for name in ("tenant", "model")} for row in rows)


def _as_text(name: str) -> str:
    """Returns the name with a mark before it, if a spreadsheet would run it, or read it as a number or a date."""
    name = sanitize(name)
    return f"'{name}" if _STARTS_A_FORMULA.match(name) or re.fullmatch(r"[\d\s.,:/%eE+-]*\d[\s%]*", name) else name


def _print_table(rows: list[dict[str, Any]], by: Period) -> None:
    names = ["period"] * (by is not Period.TOTAL) + ["tenant", "model"]
    columns = [Column(by.value if name == "period" else name, overflow="fold") for name in names]
    columns += (Column(heading, justify="right", no_wrap=True) for heading in _HEADINGS)
    table, console = Table(*columns, box=None, pad_edge=False), plain_console()
    for row in rows:
        table.add_row(*(sanitize(row[name]) for name in names), *(f"{row[name]:,}" for name in COUNTS))
    if rows[1:]:
        totals = (f"{sum(row[name] for row in rows):,}" for name in COUNTS)
        table.add_row("total", *[""] * len(names[1:]), *totals, style="bold")
    if not console.is_terminal:
        console.width = 200
    console.print(table)
