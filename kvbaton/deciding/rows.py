"""Reads a file of texts. Unlike in a trace, every row and letter counts."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvbaton_core.errors import SetupError, did_you_mean

_SEPARATORS = "\t,;"


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Rows:
    path: Path
    rows: list[Row]
    columns: list[str]
    is_json: bool

    def column(self, wanted: str, flag: str) -> str:
        """Returns the column's name as the file spells it."""
        found = [name for name in self.columns if name.strip().casefold() == wanted.strip().casefold()]
        if not found:
            hint = did_you_mean(wanted, self.columns)
            raise SetupError(f"{self.path} has no column {wanted}, so name one with {flag}; {hint}")
        return wanted if wanted in found else found[0]


def read_rows(path: Path, text_column: str) -> Rows:
    from kvbaton.workloads.tables import RowError, read_table

    try:
        batches = list(read_table(path, lambda lines: (0, _separator(lines[0], text_column)), exact=True))
    except RowError as error:
        raise SetupError(f"{path}, {error}") from None
    rows = [Row(line, cells) for batch in batches for line, cells in zip(batch.lines, batch.records(), strict=True)]
    if not (columns := list({name: None for batch in batches for name in batch.names})):
        raise SetupError(f"{path} has no rows; it should be JSON Lines, Parquet, or CSV with a header")
    return Rows(path, rows, columns, is_json=isinstance(batches[0].rows, list))


def _separator(header: str, text_column: str) -> str:
    """Returns the separator that sets the text's column apart, since another may be part of a name."""

    def merit(separator: str) -> tuple[bool, int]:
        names = [name.strip().casefold() for name in next(csv.reader([header], delimiter=separator), [])]
        return text_column.strip().casefold() in names, len(names)

    return max(_SEPARATORS, key=merit)
