"""What `decide` and `calibrate` share: the flags that ask a question, and a file's progress bar."""

import json
import re
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvbaton.cli.flags import choice, flag
from kvbaton.cli.terminal import note
from kvbaton.deciding.batch import Decide, RowResult, decide_each
from kvbaton.deciding.rows import Row
from kvbaton_core.decisions.answers import Decisions
from kvbaton_core.decisions.question import Layout, Question, check_no_repeats, parse_questions
from kvbaton_core.errors import SetupError
from kvbaton_core.text_files import as_text, open_data

Instructions = Annotated[str | None, flag("TEXT", "What to decide. On its own, it is yes or no.", "--question", "-q")]
Options = Annotated[list[str] | None, flag("NAME[: TEXT]", "An option of a choice. Repeatable.", "--option")]
Levels = Annotated[list[str] | None, flag("TEXT", "A level of a score, lowest first. Repeatable.", "--level")]
QuestionsFile = Annotated[Path | None, flag("FILE", "JSON with questions by their ids.", "--questions")]
QuestionId = Annotated[str | None, flag("ID", "Names --question, or picks one of --questions.", "--id")]
TextColumn = Annotated[str, typer.Option(metavar="NAME", help="The file's column that holds the texts.")]
LayoutName = Annotated[str | None, flag("NAME", "question_first or state_first: the part that is cached.", "--layout")]
Rotations = Annotated[int | None, flag("N", "Average over this many orders of the options.", "--rotations")]

_ID_CHARACTERS = 60


def read_questions(
    instructions: str | None, options: list[str] | None, levels: list[str] | None, file: Path | None, id_: str | None
) -> dict[str, Question]:
    if bool(file) == bool(instructions or options or levels) or (options and levels):
        raise SetupError("ask with --question, which may have --option or --level, or else with --questions FILE")
    if file:
        questions = parse_questions(_read_json(file))
        return {id_: questions[choice(id_, questions, "--id")]} if id_ else questions
    question: dict[str, Any] = {"type": "noul", "instructions": instructions}
    if options:
        pairs = [option.partition(": ") for option in options]
        check_no_repeats([name.strip() for name, _, _ in pairs])
        question |= {"type": "choice", "criteria": {name.strip(): text for name, _, text in pairs}}
    elif levels:
        question |= {"type": "score", "criteria": levels}
    return parse_questions({id_ or plain_id(instructions or "").lower(): question})


def plain_id(text: str) -> str:
    """Returns the text reduced to what can be a column's name or a file's."""
    return "_".join(re.findall(r"[\w-]+", text))[:_ID_CHARACTERS] or "answer"


def read_layout(given: str | None) -> Any:
    return given and choice(given.replace("-", "_"), get_args(Layout), "--layout")


def letter_warnings(reply: Decisions) -> list[str]:
    return [
        f"The options of {id_} do not each start with a different token, so the model was shown letters for them, "
        "which a small model tells apart far less well. Start each with a different word."
        for id_, answer in reply.answers.items()
        if answer.lettered
    ]


def warn(warnings: list[str]) -> None:
    for warning in warnings:
        note(f"Warning: {warning}", style="yellow")


def decide_rows(
    decide: Decide, rows: list[Row], column: str, show_bar: bool = True
) -> Generator[tuple[Row, RowResult], None, None]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = not (show_bar and console.is_terminal)
    with (
        Progress(*columns, console=console, redirect_stdout=False, transient=True, disable=hidden) as bar,
        closing(decide_each(decide, (state_of(row, column) for row in rows))) as outcomes,
    ):
        yield from zip(rows, bar.track(outcomes, len(rows), description="Deciding"), strict=True)


def state_of(row: Row, column: str) -> str:
    cell = row.cells.get(column)
    return (
        ""
        if cell is None
        else cell.strip()
        if isinstance(cell, str)
        else json.dumps(cell, ensure_ascii=False, default=str)
    )


def _read_json(path: Path) -> Any:
    try:
        with open_data(path) as file:
            return json.load(as_text(file, exact=True))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
