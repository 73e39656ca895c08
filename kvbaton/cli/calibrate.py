"""`kvbaton calibrate`."""

import shlex
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvbaton.cli import questions as common
from kvbaton.cli.flags import flag, within
from kvbaton.cli.presenting import output_folder, present, with_model
from kvbaton.cli.terminal import Address, ApiKey, ModelOrAdapter, Tls, note
from kvbaton.client import Client
from kvbaton.deciding.batch import Decide
from kvbaton.deciding.labels import hold_out, read_labels
from kvbaton.deciding.rows import Rows, read_rows
from kvbaton.reports.files import write_text
from kvbaton_core.decisions.answers import Decisions
from kvbaton_core.decisions.question import Layout
from kvbaton_core.errors import KvbatonError, SetupError

_LEAST_ROWS = 10  # to fit on, and to hold out
_SPLITS = 20  # the first is saved, and the rest show how much of its figure is luck


def calibrate(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="CSV, JSON Lines or Parquet, with a text and a label in each row.")
    ],
    question: common.Instructions = None,
    options: common.Options = None,
    levels: common.Levels = None,
    questions_file: common.QuestionsFile = None,
    question_id: common.QuestionId = None,
    column: common.TextColumn = "text",
    label_column: Annotated[str, typer.Option(metavar="NAME", help="The one that holds the right answers.")] = "label",
    held_out: Annotated[float, typer.Option(metavar="SHARE", help="Of the rows, to test on and not to fit.")] = 0.5,
    seed: Annotated[int, typer.Option(metavar="N", help="Picks the held-out rows.")] = 0,
    layout: common.LayoutName = None,
    rotations: common.Rotations = None,
    out: Annotated[Path | None, flag("FOLDER", "Default: kvbaton-results/calibrate.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    model: ModelOrAdapter = None,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
) -> None:
    """Fit a question's probabilities to labelled rows, and save a file that `kvbaton serve` loads."""
    import numpy as np

    from kvbaton.deciding.fit import fit
    from kvbaton.deciding.report import calibration_report
    from kvbaton_core.decisions.calibration import SUFFIX, Calibration

    (id_, chosen), *others = common.read_questions(question, options, levels, questions_file, question_id).items()
    if others:
        raise SetupError(f"a calibration is for one question, so pick one with --id, such as {id_}")
    rows = read_rows(file, column)
    column = rows.column(column, "--column")
    labels = np.array(read_labels(rows, rows.column(label_column, "--label-column"), chosen))
    states, share = _states(rows, column), within(held_out, 0.05, 0.95, "--held-out")
    held, *other_splits = (np.array(hold_out(states, share, seed + turn)) for turn in range(_SPLITS))
    if min(held.sum(), (~held).sum()) < _LEAST_ROWS:
        sizes = f"{(~held).sum()} rows to fit on and {held.sum()} to hold out"
        raise SetupError(f"{file} gives {sizes}, and each side needs {_LEAST_ROWS}; a few hundred are better")
    if len(set(labels[~held])) < 2:
        raise SetupError(f"the rows of {file} to fit on all have the same label, so there is nothing to learn")
    layout_name: Layout = common.read_layout(layout) or "question_first"
    folder = output_folder(out, "calibrate")

    with Client(address, api_key=api_key, tls=tls) as client:
        questions = {id_: chosen.as_json()}
        decide = partial(client.decide, questions=questions, layout=layout_name, rotations=rotations, calibrated=False)
        replies = _replies(partial(decide, model=model or ""), rows, column)
    raw = np.array([list(reply.answers[id_].probabilities.values()) for reply in replies])
    setting = replies[0].model, replies[0].model_fingerprint, chosen, layout_name, min(rotations or 1, raw.shape[1])
    calibration = Calibration(id_, *setting, *fit(raw[~held], labels[~held]))
    name = with_model(common.plain_id(id_), model and calibration.model)  # one folder holds every model's
    saved = write_text(folder / f"{name}{SUFFIX}", calibration.as_text())
    label_mass = sum(reply.answers[id_].label_mass for reply in replies) / len(replies)
    warnings = common.letter_warnings(replies[0])
    report = calibration_report(calibration, raw, labels, [held, *other_splits], label_mass, warnings)
    present(report, folder, as_json, saved)
    if as_json:
        common.warn(report.warnings or [])
    if report.data["calibrated"]["brier"] > report.data["raw"]["brier"]:
        note(f"Do not use {saved}. Remove it if a server loads its folder.", style="yellow")
    else:
        note(f"To use it: kvbaton serve --calibrations {shlex.quote(str(saved))}")


def _states(rows: Rows, column: str) -> list[str]:
    if blank := [row.line for row in rows.rows if not common.state_of(row, column)]:
        raise SetupError(f"{rows.path}, line {blank[0]}: it has no text")
    return [common.state_of(row, column) for row in rows.rows]


def _replies(decide_state: Decide, rows: Rows, column: str) -> list[Decisions]:
    replies = []
    with closing(common.decide_rows(decide_state, rows.rows, column)) as results:
        for row, outcome in results:
            if isinstance(outcome, KvbatonError):
                raise SetupError(f"{rows.path}, line {row.line}: {outcome}")
            replies.append(outcome)
    if len({reply.model_fingerprint for reply in replies}) > 1:
        raise SetupError("the cluster's model changed while the rows were decided; run this again")
    return replies
