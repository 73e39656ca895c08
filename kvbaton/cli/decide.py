"""`kvbaton decide`."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, TextIO

import typer

from kvbaton.cli import questions as common
from kvbaton.cli.flags import flag
from kvbaton.cli.prompt import read_prompt
from kvbaton.cli.terminal import Address, ApiKey, ModelOrAdapter, Tls, note, sanitize
from kvbaton.client import Client
from kvbaton.deciding.batch import Decide
from kvbaton.deciding.output import CsvOutput, JsonOutput
from kvbaton.deciding.rows import Rows, read_rows
from kvbaton_core.decisions.answers import Decision
from kvbaton_core.decisions.question import Question
from kvbaton_core.errors import KvbatonError, SetupError

_OPTIONS_SHOWN = 10


def decide(
    text: Annotated[
        list[str] | None, typer.Argument(metavar="TEXT", show_default=False, help="Piped text is added to it.")
    ] = None,
    question: common.Instructions = None,
    options: common.Options = None,
    levels: common.Levels = None,
    questions_file: common.QuestionsFile = None,
    question_id: common.QuestionId = None,
    file: Annotated[
        Path | None, flag("FILE", "Decide on each row of this CSV, JSON Lines or Parquet file.", "--file")
    ] = None,
    column: common.TextColumn = "text",
    out: Annotated[Path | None, flag("FILE", "Where a file's rows go. Default: standard output.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, or for a file JSON Lines.")] = False,
    layout: common.LayoutName = None,
    rotations: common.Rotations = None,
    calibrated: Annotated[
        bool | None, typer.Option("--calibrated/--raw", help="Insist on a calibration, or use none.")
    ] = None,
    model: ModelOrAdapter = None,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
) -> None:
    """Answer questions about a text, or about each row of a file, with probabilities."""
    questions = common.read_questions(question, options, levels, questions_file, question_id)
    if text and file:
        raise SetupError("give a text or --file, not both")
    if out and not file:
        raise SetupError("--out is for the rows of --file")
    with Client(address, api_key=api_key, tls=tls) as client:
        decide_state = partial(
            client.decide,
            questions={id_: each.as_json() for id_, each in questions.items()},
            model=model or "",
            layout=common.read_layout(layout),
            rotations=rotations,
            calibrated=calibrated,
        )
        if file:
            _decide_file(decide_state, questions, read_rows(file, column), column, out and out.expanduser(), as_json)
        elif not text and sys.stdin and sys.stdin.isatty():
            raise SetupError("give a text, pipe one in, or name a file of them with --file")
        else:
            reply = decide_state(read_prompt(text or []))
            described = (sanitize(_describe(id_, answer)) for id_, answer in reply.answers.items())
            print(json.dumps(reply.as_json(), indent=2) if as_json else "\n".join(described))
            common.warn(common.letter_warnings(reply))


def _describe(question_id: str, answer: Decision) -> str:
    ranked = sorted(answer.probabilities.items(), key=lambda item: -item[1])
    outcome = ranked[0][0] if answer.score is None else f"{answer.score:.2f}"
    basis = f"{'' if answer.calibrated else 'not '}calibrated; the labels held {answer.label_mass:.0%}"
    shown = answer.probabilities.items() if answer.legend else ranked[:_OPTIONS_SHOWN]
    lines = [f"  {value:6.1%}  {name} {answer.legend.get(name, '')}".rstrip() for name, value in shown]
    return "\n".join([f"{question_id}: {outcome} ({basis})", *lines])


def _decide_file(
    decide_state: Decide, questions: dict[str, Question], rows: Rows, column: str, out: Path | None, as_json: bool
) -> None:
    if out and out.exists() and out.samefile(rows.path.expanduser()):
        raise SetupError("--out would overwrite --file")
    as_json = as_json or (out.suffix.lower() in (".jsonl", ".ndjson", ".json") if out else rows.is_json)
    rows_are_on_show = not out and sys.stdout.isatty()
    failures, warnings = [], []
    column = rows.column(column, "--column")
    with closing(common.decide_rows(decide_state, rows.rows, column, show_bar=not rows_are_on_show)) as results:
        first = next(results)  # before --out is emptied, since a bad question or address fails here
        with _opened(out) as file:
            clean = sanitize if rows_are_on_show else str
            output = JsonOutput(file, rows.columns) if as_json else CsvOutput(file, rows.columns, questions, clean)
            for row, outcome in chain([first], results):
                output.write(row, outcome)
                if isinstance(outcome, KvbatonError):
                    failures.append(f"line {row.line}: {outcome}")
                else:
                    warnings = common.letter_warnings(outcome)
    common.warn(warnings)
    if out:
        note(f"Wrote {len(rows.rows)} rows to {out}")
    if failures:
        raise SetupError(f"{len(failures)} of {len(rows.rows)} rows have an error for an answer; first {failures[0]}")


@contextmanager
def _opened(out: Path | None) -> Iterator[TextIO]:
    if out is None:
        yield sys.stdout
        return
    try:
        with out.open("w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
    except OSError as error:
        raise SetupError(f"cannot write {out}: {error.strerror}") from None
