"""Declaring the flags of the commands that measure, plan and decide, and checking their values."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from kvbaton_core.durations import parse_seconds
from kvbaton_core.errors import SetupError, did_you_mean

MOST_REQUESTS = 5_000_000


def flag(metavar: str, text: str, *names: str, panel: str | None = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, rich_help_panel=panel)


Price = Annotated[float | None, flag("PRICE", "Of the whole server for an hour, to give the cost of a token.")]
Out = Annotated[Path | None, flag("FOLDER", "For the JSON, CSV and HTML. Default: kvbaton-results/COMMAND.")]
ModelsOut = Annotated[Path | None, flag("FOLDER", "For the files. Default: kvbaton-results/COMMAND, or COMMAND-MODEL.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]


def read_seconds(text: str, name: str) -> float:
    if (value := parse_seconds(text)) is None or not 1e-6 <= value <= 1e7:
        raise SetupError(f"{name} should be a time above 0 with its unit, such as 50ms, 2s or 5min (got {text[:40]!r})")
    return value


def read_speed(text: str, name: str) -> float:
    """Returns the speed in bytes per second."""
    found = re.fullmatch(r"(\d*\.?\d+) ?([MGT])(B/s|b/s|bps|bit/s|bit)", text.strip())
    if not found or not 0 < float(found[1]) < 1e9:
        raise SetupError(f"{name} should be a speed in bits or bytes, such as 100Gb/s or 1.5GB/s (got {text[:40]!r})")
    multiplier, units_per_byte = 1000 ** (2 + "MGT".index(found[2])), 1 if found[3] == "B/s" else 8
    return float(float(found[1]) * multiplier / units_per_byte)


def within(value: float, least: float, most: float, name: str) -> float:
    if math.isnan(value) or not least <= value <= most:
        raise SetupError(f"{name} should be from {least:,g} to {most:,.0f} (got {value})")
    return value


def read_rates(given: list[float], seconds: float) -> list[float]:
    """Checks the rates, and returns them lowest first."""
    if any(within(rate, 1e-4, 1e6, "--rate") * seconds > MOST_REQUESTS for rate in given):
        raise SetupError(f"a run may have {MOST_REQUESTS:,} requests at most; lower --rate or --duration")
    return sorted(set(given))


def choice(given: str, known: Any, name: str) -> str:
    if (plain := given.strip().lower()) not in known:
        raise SetupError(
            f"{name} should be one of {', '.join(known)} (got {given[:40]!r}); {did_you_mean(plain, known)}"
        )
    return plain
