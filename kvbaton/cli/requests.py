"""`kvbaton requests`."""

import json
import re
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from grpc import StatusCode
from rich.table import Column, Table
from rich.text import Text

from kvbaton.cli.status import REASONS
from kvbaton.cli.terminal import (
    PHASE_COLOURS,
    Address,
    ApiKey,
    Tls,
    model_option,
    note,
    plain_console,
    restored_text,
    sanitize,
)
from kvbaton.client import Client
from kvbaton.connection import Connection
from kvbaton_core.errors import KvbatonError, SetupError, invalid
from kvbaton_core.sizes import size
from router.insight.models import has_several_models

if TYPE_CHECKING:
    from router.insight.record import Record

_LISTED = 20
_SHORT_ID = 8
_WATERFALL_WIDTH = 40
_SHORTAGES = {"prefill": "a prefill worker", "decode_memory": "KV pages", "decode_time": "decode capacity"}


def requests(
    request_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="One request's id, or its start.")] = None,
    slowest: Annotated[bool, typer.Option("--slowest", help="List the slowest, rather than the latest.")] = False,
    by: Annotated[
        str | None, typer.Option(metavar="TIME", help="The slowest by total, ttft, tpot, or a phase's name.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", help=f"How many. Default: {_LISTED}, or all for --export.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace for `kvbaton plan --trace`, in JSON Lines.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the records, as JSON.")] = False,
    model: Annotated[str | None, model_option("Only this model's, or this adapter's.")] = None,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
) -> None:
    """Show where recent requests ran and where their time went, or export them as a trace."""
    from kvbaton.recent import fetch_recent
    from router.insight.record import PHASES

    order = by or ("total" if slowest else None)
    if order and order not in (orders := ("total", "ttft", "tpot", *PHASES)):
        raise invalid(f"--by should be one of {', '.join(orders)} (got {order!r})")
    if limit is not None and limit < 1:
        raise invalid(f"--limit should be at least 1 (got {limit})")
    if export and (order or request_id is not None or as_json):
        raise invalid("--export writes requests in their order of arrival, and takes no ID, --slowest, --by or --json")
    recent = fetch_recent(Connection.to(address, api_key, tls), model=model or "")
    records = recent.records
    if model or (export and _model_names(records)[1:]):
        with Client(address, api_key=api_key, tls=tls) as client:
            status = client.status(model or "")
        if not model and has_several_models(status):
            raise invalid(f"a trace is of one model, so choose one with --model: {', '.join(_model_names(records))}")
        records = [each for each in recent.of_model(status).records if status.get("adapter") in (None, each.adapter)]
    if request_id is not None:
        records = _matching(records, request_id)
    if recent.own_only:
        note("Only this API key's requests. With the cluster secret and no key, you see everyone's.")
    if export:
        _export(records[-limit:] if limit else records, export)
        return
    if order:
        records = sorted(records, key=lambda record: -_times(record)[order])[: limit or _LISTED]
    else:
        records = records[-(limit or _LISTED) :]
    if as_json:
        print(json.dumps([asdict(record) for record in records], indent=2))
    elif not records:
        print("No request has ended yet")
    elif request_id is not None and len({record.id for record in records}) == 1:
        for record in records:  # clients may give one id to several
            _show(record, names_model=_has_models(recent.records))
    else:
        plain_console().print(_table(records))


def _matching(records: list["Record"], given: str) -> list["Record"]:
    """Returns the records with this id or id prefix, which may be spelled as in an OpenAI answer or a worker's log."""
    typed = given.strip()
    bare = re.sub(r"^(chatcmpl-|cmpl-|resp_|msg_)", "", typed)
    start = re.sub(r"\.(\d+|prefix)$", "", bare)  # a worker adds the attempt
    # A client's own id may look like any of these, so what was typed comes first.
    searches = (
        *([record for record in records if id_ in (record.id, record.unique_id)] for id_ in (typed, bare, start)),
        *([r for r in records if r.id.startswith(id_) or r.unique_id.startswith(id_)] for id_ in (typed, start) if id_),
    )
    if not (found := next(filter(None, searches), None)):
        message = f"no request {given[:100]!r} is among the last {len(records):,}; one appears when it has ended"
        raise KvbatonError(StatusCode.NOT_FOUND, message)
    return found


def _export(records: list["Record"], path: Path) -> None:
    from kvbaton.recent import trace_lines

    if records and records[-1].task == "embed":
        raise invalid(f"{records[-1].model} makes embeddings, and a trace is of generation")
    if not any(record.timings.predicted_n for record in records):
        raise SetupError("no request has been answered yet, so there is nothing to export")
    try:
        path.write_text("".join(trace_lines(records)))
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
    note(f"Wrote {len(records):,} requests to {path}, for `kvbaton plan --trace`", style="")


def _times(record: "Record") -> dict[str, float]:
    return record.phases_ms | {"total": record.total_ms, "ttft": record.timings.ttft_ms, "tpot": record.tpot_ms or 0}


def _model_names(records: list["Record"]) -> list[str]:
    return sorted({record.model for record in records} - {""})


def _has_models(records: list["Record"]) -> bool:
    """Returns whether the records differ in their model, or any is an adapter's."""
    return any(record.adapter for record in records) or len(_model_names(records)) > 1


def _table(records: list["Record"]) -> Table:
    from router.insight.facts import duration

    has_load = any(record.timings.load_ms for record in records)
    shown = ("load",) * has_load + ("queue", "prefill", "transfer", "decode", "total")
    has_models = _has_models(records)
    has_restored = any(record.timings.restored_n for record in records)
    counts = ("in", "restored", "out") if has_restored else ("in", "out")
    numbers = (Column(name, justify="right", no_wrap=True) for name in (*counts, *shown))
    ids, endings = Column("request", overflow="fold"), Column(no_wrap=True)
    models = [Column("model", overflow="fold")] * has_models
    table = Table(ids, *models, *numbers, endings, box=None, pad_edge=False, collapse_padding=True)
    for record in records:
        name, times = record.id if record.server_id or "-" in record.id else record.id[:_SHORT_ID], _times(record)
        figures = {"in": record.prompt_tokens, "restored": record.timings.restored_n, "out": record.timings.predicted_n}
        tokens = (f"{figures[each]:,}" for each in counts)
        ending = record.timings.placement if record.outcome == "ok" else record.outcome
        if record.task == "embed" and record.outcome == "ok":
            ending = "embedded"
        spans = (duration(times[each]) if times.get(each) else "-" for each in shown)
        table.add_row(name, *[sanitize(record.adapter or record.model)] * has_models, *tokens, *spans, ending)
    return table


def _show(record: "Record", names_model: bool) -> None:
    from router.insight.facts import counted, duration

    timings, console = record.timings, plain_console()
    arrived = datetime.fromtimestamp(record.arrived_at).astimezone().isoformat(" ", "seconds")
    ending = f"{record.outcome} ({record.error})" if record.error else record.outcome
    console.print(f"{record.id}: {ending} after {duration(record.total_ms)}", style="bold")
    console.print(f"arrived {arrived} at {record.router}" + (f", as {record.server_id}" if record.server_id else ""))
    if names_model and record.model:
        console.print(sanitize(f"for {record.model}" + (f", with the adapter {record.adapter}" * bool(record.adapter))))
    if timings.placement and record.task == "generate":
        console.print(f"{timings.placement}: {REASONS.get(timings.placement_reason, timings.placement_reason)}")
    waited = f"{duration(record.admission_ms)} for {_SHORTAGES[record.waited_for]}" if record.waited_for else ""
    cached = f"{timings.cache_n:,} more cached{restored_text(timings)}"
    details = {
        "load": "the model had no workers",
        "queue": waited,
        "prefill": f"{timings.prompt_n:,} tokens, {cached}, on {timings.prefill_worker}",
        "transfer": size(timings.transfer_bytes),
        "decode": f"{timings.predicted_n:,} tokens, {duration(record.tpot_ms or 0)} each, on {timings.decode_worker}",
    }
    if record.task == "embed":
        details["prefill"] = (
            f"{timings.prompt_n:,} tokens in {counted(record.choices, 'input')}, on {timings.prefill_worker}"
        )
    table = Table("", Column(justify="right", no_wrap=True), "", "", box=None, pad_edge=False, show_header=False)
    scale, elapsed = min(_WATERFALL_WIDTH, console.width // 4) / max(sum(record.phases_ms.values()), 1e-9), 0.0
    for phase, spent in record.phases_ms.items():
        if spent or (phase == "transfer" and timings.transfer_bytes):
            bar = " " * int(elapsed * scale) + "#" * max(1, round(spent * scale))
            table.add_row(phase, duration(spent), Text(bar, PHASE_COLOURS[phase], no_wrap=True), details[phase])
        elapsed += spent
    console.print(table)
    if timings.migrations or timings.recomputed_n:
        console.print(f"placed again {timings.migrations} times; {timings.recomputed_n:,} tokens were computed again")
