"""Writes each row of a file with its answers beside it, as CSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TextIO

from kvbaton.deciding.batch import RowResult
from kvbaton.deciding.rows import Row
from kvbaton_core.decisions.question import Question
from kvbaton_core.errors import KvbatonError

_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?\d*[.,]?\d+([eE][+-]?\d+)?\s*")


class JsonOutput:
    def __init__(self, file: TextIO, columns: list[str]) -> None:
        self._file = file
        self._answers, self._error = _unused_names(columns, ["answers", "error"])

    def write(self, row: Row, outcome: RowResult) -> None:
        if isinstance(outcome, KvbatonError):
            added: dict[str, Any] = {self._error: outcome.message}
        else:
            added = {self._answers: outcome.as_json()["answers"]}
        print(json.dumps(row.cells | added, default=str), file=self._file, flush=True)


class CsvOutput:
    def __init__(
        self, file: TextIO, columns: list[str], questions: Mapping[str, Question], clean: Callable[[str], str]
    ) -> None:
        self._file = file
        self._clean = clean
        self._columns = columns
        self._writer = csv.writer(file, lineterminator="\n")
        self._added = [
            f"{question_id}{part}"
            for question_id, question in questions.items()
            for part in ("", ".confidence", ".label_mass", ".calibrated", *(f".p.{name}" for name in question.names))
        ]
        self._write([*columns, *_unused_names(columns, [*self._added, "error"])])

    def write(self, row: Row, outcome: RowResult) -> None:
        cells = [row.cells.get(column) for column in self._columns]
        if isinstance(outcome, KvbatonError):
            self._write([*cells, *[None] * len(self._added), outcome.message])
            return
        for answer in outcome.answers.values():
            added = [getattr(answer, answer.type), answer.confidence, answer.label_mass, answer.calibrated]
            added += answer.probabilities.values()
            cells += (f"{value:.6g}" if isinstance(value, float) else value for value in added)
        self._write([*cells, None])

    def _write(self, cells: list[Any]) -> None:
        self._writer.writerow(self._clean(_cell(cell)) for cell in cells)
        self._file.flush()


def _unused_names(columns: list[str], added: list[str]) -> list[str]:
    """Returns `added`, renamed where a column has the name: a file may have its labels under a question's id."""
    taken = set(columns)
    names = []
    for name in added:
        while name in taken:
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def _cell(value: Any) -> str:
    is_json = isinstance(value, bool | float | list | dict)
    text = "" if value is None else json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text  # a spreadsheet would run it
