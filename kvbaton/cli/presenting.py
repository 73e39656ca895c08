"""Prints a command's report, and writes it to its folder."""

import re
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from kvbaton.cli.terminal import note, sanitize
from kvbaton.reports.files import as_json, prepare_folder, write_report
from kvbaton.reports.report import Report

_MODEL_CHARACTERS = 100


def output_folder(out: Path | None, command: str, model: str | None = None) -> Path:
    """Returns the folder for a command's files. By default each `--model` has its own, so none overwrites another's."""
    prepare_folder(folder := (out or Path("kvbaton-results", with_model(command, model))).expanduser())
    return folder


def with_model(name: str, model: str | None) -> str:
    """Returns a file's name with the model's after it, if one is given."""
    return f"{name}-" + re.sub(r"[^\w.-]+", "_", model)[-_MODEL_CHARACTERS:] if model else name


def present(report: Report, folder: Path | None, json_only: bool, also_written: Path | None = None) -> None:
    if json_only:
        print(as_json(report))
    else:
        _print(report)
    if folder:
        written = [*write_report(report, folder), *filter(None, [also_written])]
        note(f"Wrote {', '.join(path.name for path in written)} in {folder}")


def _print(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    for name, text in report.facts.items():
        console.print(sanitize(f"{name}: {text}"), soft_wrap=True)
    if report.facts:
        console.print()
    for table in [
        *report.tables,
        *(each.table for each in report.sections if each.table and each.table.most_shown != 0),
    ]:
        columns, rows = table.filled_columns, table.rows[: table.most_shown]
        headings = (Column(each.title, justify="right" if each.format else "left", overflow="fold") for each in columns)
        shown = Table(*headings, box=None, pad_edge=False)
        for row in rows:
            shown.add_row(*(sanitize(column.show(row)) for column in columns))
        console.print(shown)
        if len(rows) < len(table.rows):
            console.print(f"and {len(table.rows) - len(rows)} more in the report", style="dim")
        console.print()
    for number, line in enumerate([*report.verdict, *(f"Warning: {each}" for each in report.warnings or ())]):
        console.print(sanitize(line), style=None if number else "bold", soft_wrap=True)
    if answers := [sanitize(f"{each.title}. {each.answer}") for each in report.sections if each.answer]:
        console.print("", *answers, "", sep="\n", soft_wrap=True)
    console.print(sanitize(report.basis), soft_wrap=True)
    for line in report.notes:
        console.print(sanitize(line), style="dim", soft_wrap=True)
