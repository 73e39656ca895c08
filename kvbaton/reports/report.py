"""A report's content, apart from how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

VERSION = 1


def figure(value: float) -> str:
    """Formats a number to three digits or more, and never with an exponent."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}" if abs(value) >= 1e-4 else "0"


@dataclass(frozen=True, slots=True)
class Column:
    key: str
    title: str
    format: str | None = None
    """A format specification, or `figure`. None is for text."""

    def show(self, row: dict[str, Any]) -> str:
        if (value := row.get(self.key)) is None:
            return "-"
        return figure(value) if self.format == "figure" else format(value, self.format or "")


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: list[dict[str, Any]]
    """Rows may have more keys than there are columns. The CSV file gets them all."""
    most_shown: int | None = None
    """The most rows to show in the terminal."""
    in_csv: bool = True

    @property
    def filled_columns(self) -> list[Column]:
        return [column for column in self.columns if any(row.get(column.key) is not None for row in self.rows)]


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    margins: Sequence[float] | None = None
    joined: bool = True
    predicted: bool = False
    """Whether it is drawn dashed, in the colour of the series before it."""


@dataclass(frozen=True, slots=True)
class Lines:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    level: tuple[str, float] | None = None
    """A named horizontal line."""
    whole_x: bool = False


@dataclass(frozen=True, slots=True)
class Stacks:
    title: str
    x_label: str
    bars: dict[str, dict[str, float]]


@dataclass(frozen=True, slots=True)
class Report:
    command: str
    verdict: list[str]
    """The recommendation, and then what backs it."""
    basis: str
    """Whether it is measured or simulated."""
    tables: list[Table]
    plots: Sequence[Lines | Stacks]
    notes: list[str]
    data: dict[str, Any]

    @property
    def document(self) -> dict[str, Any]:
        heading = {"version": VERSION, "kvbaton": version("kvbaton"), "verdict": self.verdict, "basis": self.basis}
        return heading | self.data | {"notes": self.notes}
