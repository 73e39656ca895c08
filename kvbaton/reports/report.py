"""A report's content, apart from how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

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
    """The most rows to show in the terminal. A page folds the rest away."""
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
    log_x: bool = False
    y_range: tuple[float, float] | None = None
    """Without one, the axis starts at 0."""


class Bar(NamedTuple):
    name: str
    value: float
    margin: float
    group: str
    remark: str


@dataclass(frozen=True, slots=True)
class Bars:
    title: str
    x_label: str
    bars: Sequence[Bar]
    groups: Sequence[str]
    """Every group that a bar may be in, so that each has the same colour in any report."""
    level: tuple[str, float] | None = None
    """A named vertical line."""


@dataclass(frozen=True, slots=True)
class Stacks:
    title: str
    x_label: str
    bars: dict[str, dict[str, float]]


Plot = Lines | Bars | Stacks


@dataclass(frozen=True, slots=True)
class Section:
    """One question. The terminal shows only its answer, and its table unless `most_shown` is 0."""

    title: str
    answer: str
    method: str
    plots: Sequence[Plot] = ()
    table: Table | None = None
    data: dict[str, Any] = field(default_factory=dict)

    @property
    def document(self) -> dict[str, Any]:
        return {"answer": self.answer, "method": self.method} | self.data


@dataclass(frozen=True, slots=True)
class Report:
    command: str
    verdict: list[str]
    """The recommendation, and then what backs it."""
    basis: str
    """Whether it is measured or simulated."""
    tables: list[Table]
    plots: Sequence[Plot]
    notes: list[str]
    data: dict[str, Any]
    facts: dict[str, str] = field(default_factory=dict)
    """What the report is about, by name."""
    warnings: list[str] | None = None
    sections: Sequence[Section] = ()

    @property
    def document(self) -> dict[str, Any]:
        warnings = {} if self.warnings is None else {"warnings": self.warnings}
        heading = {"version": VERSION, "kvbaton": version("kvbaton"), "verdict": self.verdict, "basis": self.basis}
        return heading | self.data | warnings | {"notes": self.notes}
