"""What `bench`, `profile`, `plan` and `sweep` share: checks of flags, their progress and their output."""

import asyncio
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvbaton.cli.terminal import harmless, note, stamped
from kvbaton.reports.files import as_json, prepare_folder, write_report
from kvbaton.reports.report import Report
from kvbaton_core.durations import parse_seconds
from kvbaton_core.errors import SetupError, did_you_mean

T = TypeVar("T")
MOST_REQUESTS = 5_000_000
_QUIET_SECONDS = 5  # the least between two lines of progress in a log


def flag(metavar: str, text: str, *names: str, panel: str | None = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, rich_help_panel=panel)


Price = Annotated[float | None, flag("PRICE", "Of the whole server for an hour, to give the cost of a token.")]
Out = Annotated[Path | None, flag("FOLDER", "For the JSON, CSV and HTML. Default: kvbaton-results/COMMAND.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]


def seconds(text: str, name: str) -> float:
    if (value := parse_seconds(text)) is None or not 1e-6 <= value <= 1e7:
        raise SetupError(f"{name} should be a time above 0 with its unit, such as 50ms, 2s or 5min (got {text[:40]!r})")
    return value


def within(value: float, least: float, most: float, name: str) -> float:
    if math.isnan(value) or not least <= value <= most:
        raise SetupError(f"{name} should be from {least:,g} to {most:,.0f} (got {value})")
    return value


def rates(given: list[float], seconds: float) -> list[float]:
    """Lowest first."""
    if any(within(rate, 1e-4, 1e6, "--rate") * seconds > MOST_REQUESTS for rate in given):
        raise SetupError(f"a run may have {MOST_REQUESTS:,} requests at most; lower --rate or --duration")
    return sorted(set(given))


def choice(given: str, known: Any, name: str) -> str:
    if (plain := given.strip().lower()) not in known:
        raise SetupError(
            f"{name} should be one of {', '.join(known)} (got {given[:40]!r}); {did_you_mean(plain, known)}"
        )
    return plain


@contextmanager
def progress(when_stopped: str = "Stopped.") -> Iterator[Callable[[str], None]]:
    """One line that keeps changing in a terminal, and a line now and then in a log. Ctrl-C ends the command quietly."""
    console, started_at, shown_at = Console(stderr=True), time.monotonic(), -math.inf

    def show(text: str) -> None:
        nonlocal shown_at
        line = stamped(text, started_at)
        if console.is_terminal:
            status.update(Text(line, overflow="ellipsis", no_wrap=True))
        elif time.monotonic() - shown_at >= _QUIET_SECONDS:
            shown_at = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler) if _is_main_thread() else None
    try:
        with console.status("", refresh_per_second=2) as status:
            yield show
    except KeyboardInterrupt:
        note(when_stopped)
        raise typer.Exit(130) from None
    finally:
        if on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def run_until_stopped(work: Coroutine[Any, Any, T]) -> T:
    """SIGTERM and a closed terminal cancel the work as Ctrl-C does, so that it can clean up."""

    async def guarded() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if _is_main_thread() and signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


def output_folder(out: Path | None, command: str) -> Path:
    prepare_folder(folder := (out or Path("kvbaton-results", command)).expanduser())
    return folder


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
    for table in report.tables:
        columns, rows = table.filled_columns, table.rows[: table.most_shown]
        headings = (Column(each.title, justify="right" if each.format else "left", overflow="fold") for each in columns)
        shown = Table(*headings, box=None, pad_edge=False)
        for row in rows:
            shown.add_row(*(harmless(column.show(row)) for column in columns))
        console.print(shown)
        if len(rows) < len(table.rows):
            console.print(f"and {len(table.rows) - len(rows)} more in the report", style="dim")
        console.print()
    for number, line in enumerate([*report.verdict, report.basis]):
        console.print(harmless(line), style=None if number else "bold", soft_wrap=True)
    for line in report.notes:
        console.print(harmless(line), style="dim", soft_wrap=True)
