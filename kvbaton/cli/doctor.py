"""`kvbaton doctor`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from grpc import StatusCode
from rich.table import Table
from rich.text import Text

from kvbaton.cli.terminal import Address, ApiKey, Config, Tls, plain_console, sanitize
from kvbaton.client import Client
from kvbaton.connection import Connection
from kvbaton_core.errors import KvbatonError, invalid

if TYPE_CHECKING:
    from kvbaton.checkup import Check
    from router.insight.facts import Finding

GRADE_COLOURS = {"ok": "green", "note": "default", "warn": "yellow", "fail": "bold red"}


def doctor(
    minutes: Annotated[float, typer.Option(metavar="N", help="Judge the requests that ended this recently.")] = 5,
    config: Config = None,
    machine: Annotated[bool, typer.Option("--machine", help="Check this machine, even if a cluster runs.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks and findings, as JSON.")] = False,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
) -> None:
    """Check the installation. On a live cluster, name the fault or the bottleneck, and the next thing to try."""
    from kvbaton.checkup import Check, check_cluster, check_machine
    from kvbaton.cluster.sizing.machine import Machine
    from kvbaton_core.settings_loader import load_settings

    if not minutes > 0:
        raise invalid(f"--minutes should be more than 0 (got {minutes:g})")
    status, findings, basis = None if machine else _status(address, api_key, tls), list["Finding"](), ""
    if not isinstance(status, dict):
        heading = "This machine" if machine else "No cluster answers here, so this is about the machine alone"
        checks = list(check_machine(load_settings(config), Machine.probe()))
        if status and not status.message.startswith("nothing listens"):  # such as a router that hangs, or wants TLS
            checks.append(Check("cluster", "fail", status.message))
    else:
        heading, checks = f"{status['model']}, placement {status['placement']}", list(check_cluster(status))
        findings, basis = _diagnose(status, Connection.to(address, api_key, tls), minutes)
    if as_json:
        print(json.dumps({"checks": list(map(asdict, checks)), "findings": list(map(asdict, findings))}, indent=2))
    else:
        _print(heading, checks, findings, basis)
    if any(check.grade == "fail" for check in checks) or any(finding.grade == "fail" for finding in findings):
        raise typer.Exit(1)


def _status(address: str | None, api_key: str | None, tls: str | None) -> dict[str, Any] | KvbatonError:
    """Returns the cluster's status, or why none answers. A cluster that was named by address must answer."""
    try:
        with Client(address, api_key=api_key, tls=tls) as client:
            return client.status()
    except KvbatonError as error:
        if address or error.code is StatusCode.UNAUTHENTICATED:
            raise
        return error


def _diagnose(status: dict[str, Any], connection: Connection, minutes: float) -> tuple[list["Finding"], str]:
    from kvbaton.recent import fetch_recent
    from router.insight.facts import counted
    from router.insight.overview import Recent

    if status["totals"] is None:
        return Recent().findings(status), "From the cluster's state alone:"
    recent = fetch_recent(connection).of_the_last(minutes * 60)
    requests = len(recent.records) + sum(sum(tally.refusals.values()) for tally in recent.tallies)
    whose = " made with this API key" if recent.own_only else ""
    return recent.findings(status), f"From {counted(requests, 'request')}{whose} in the last {minutes:g} min:"


def _print(heading: str, checks: list["Check"], findings: list["Finding"], basis: str) -> None:
    console, table = plain_console(), Table(box=None, pad_edge=False, show_header=False)
    console.print(sanitize(heading), style="bold")
    for check in checks:
        table.add_row(
            Text(check.grade, GRADE_COLOURS[check.grade]), check.name, Text(sanitize(check.detail), overflow="fold")
        )
    console.print(table)
    if findings:
        console.print(f"\n{basis}")
    for number, finding in enumerate(findings):
        lead = "Also: " if number and not finding.title.startswith("Earlier") else ""
        console.print(f"{lead}{finding.title}", style=f"bold {GRADE_COLOURS[finding.grade]}")
        for line in finding.evidence:
            console.print(f"  - {sanitize(line)}", soft_wrap=True)
        if finding.advice:
            console.print(f"  Next: {sanitize(finding.advice)}", soft_wrap=True)
