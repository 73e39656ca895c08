"""`kvbaton doctor`."""

import json
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import typer
from grpc import StatusCode
from rich.table import Table
from rich.text import Text

from kvbaton.cli.status import model_statuses
from kvbaton.cli.terminal import Address, ApiKey, Config, Model, Tls, plain_console, sanitize
from kvbaton.client import Client
from kvbaton.connection import Connection
from kvbaton_core.errors import KvbatonError, invalid
from router.insight.models import has_several_models

if TYPE_CHECKING:
    from kvbaton.checkup import Check
    from router.insight.facts import Finding

GRADE_COLOURS = {"ok": "green", "note": "default", "warn": "yellow", "fail": "bold red"}
_OF_THE_CLUSTER = {
    *("redis", "ports", "tier", "cluster"),
    *("routers_missing", "supervisor_silent", "registry_lost", "problem", "tier_failing"),
}


@dataclass(slots=True)
class _Report:
    """What is said of the machine, or of one model."""

    heading: str
    checks: list["Check"]
    findings: list["Finding"] = field(default_factory=list)
    basis: str = ""
    label: dict[str, str] = field(default_factory=dict)
    """Added to each entry in the JSON. It names the model, if there are several."""

    @property
    def grades(self) -> set[str]:
        return {check.grade for check in self.checks} | {finding.grade for finding in self.findings}


def doctor(
    minutes: Annotated[float, typer.Option(metavar="N", help="Judge the requests that ended this recently.")] = 5,
    model: Model = None,
    config: Config = None,
    machine: Annotated[bool, typer.Option("--machine", help="Check this machine, even if a cluster runs.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks and findings, as JSON.")] = False,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
) -> None:
    """Check the installation. On a live cluster, name the fault or the bottleneck, and the next thing to try."""
    from kvbaton.checkup import Check, check_machine
    from kvbaton.cluster.sizing.machine import Machine
    from kvbaton_core.settings_loader import load_settings

    if not minutes > 0:
        raise invalid(f"--minutes should be more than 0 (got {minutes:g})")
    found = None if machine else _statuses(address, api_key, tls, model)
    if isinstance(found, list):
        missing = [] if model else map(_report_missing, found[0].get("missing_models", ()))
        connection = Connection.to(address, api_key, tls)
        reports = _without_repeats([*missing, *(_examine(each, connection, minutes) for each in found)])
    else:
        heading = "This machine" if machine else "No cluster answers here, so this is about the machine alone"
        checks = list(check_machine(load_settings(config), Machine.probe()))
        if found and not found.message.startswith("nothing listens"):  # such as a router that hangs, or wants TLS
            checks.append(Check("cluster", "fail", found.message))
        reports = [_Report(heading, checks)]
    if as_json:
        document = {
            part: [asdict(each) | report.label for report in reports for each in getattr(report, part)]
            for part in ("checks", "findings")
        }
        print(json.dumps(document, indent=2))
    else:
        for number, report in enumerate(reports):
            print(end="\n" if number else "")
            _print(report.heading, report.checks, report.findings, report.basis)
    if any("fail" in report.grades for report in reports):
        raise typer.Exit(1)


def _statuses(
    address: str | None, api_key: str | None, tls: str | None, model: str | None
) -> list[dict[str, Any]] | KvbatonError:
    """Returns the models' statuses, or why no cluster answers. One that was named, or whose model was, must answer."""
    try:
        with Client(address, api_key=api_key, tls=tls) as client:
            return model_statuses(client, model)
    except KvbatonError as error:
        if address or model or error.code is StatusCode.UNAUTHENTICATED:
            raise
        return error


def _examine(status: dict[str, Any], connection: Connection, minutes: float) -> _Report:
    from kvbaton.checkup import check_cluster

    heading = f"{status['model']}, placement {status['placement']}"
    label = {"model": status["model"]} if has_several_models(status) else {}
    return _Report(heading, list(check_cluster(status)), *_diagnose(status, connection, minutes), label)


def _report_missing(model: dict[str, str]) -> _Report:
    from router.insight.facts import Finding

    advice = "Mend what it names. The model is tried again by itself." if model["problem"] else "Wait for it to load."
    evidence = [model["problem"] or "the router does not have its files yet"]
    finding = Finding("not_serving", "fail", "The model is not serving", evidence, advice)
    return _Report(model["name"], [], [finding], "From the cluster's state alone:", {"model": model["name"]})


def _without_repeats(reports: list[_Report]) -> list[_Report]:
    """Returns the reports, the gravest first, with what holds for the whole cluster only in the first that has it."""
    reports = sorted(reports, key=lambda report: ("fail" not in report.grades, "warn" not in report.grades))
    said: list[Check | Finding] = []
    for report in reports:
        report.checks = [each for each in report.checks if each not in said]
        report.findings = [each for each in report.findings if each not in said]
        said += (each for each in report.checks if each.name in _OF_THE_CLUSTER)
        said += (each for each in report.findings if each.name in _OF_THE_CLUSTER)
    return reports


def _diagnose(status: dict[str, Any], connection: Connection, minutes: float) -> tuple[list["Finding"], str]:
    from kvbaton.recent import fetch_recent
    from router.insight.facts import counted
    from router.insight.overview import Recent

    if status["totals"] is None:
        return Recent().findings(status), "From the cluster's state alone:"
    recent = fetch_recent(connection, model=status["model"]).of_the_last(minutes * 60).of_model(status)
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
    if checks:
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
