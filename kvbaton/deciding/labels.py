"""Reads the right answers from a labelled file, and picks the rows to hold out."""

import random
import re
import reprlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

from kvbaton.deciding.rows import Rows
from kvbaton_core.decisions.question import Question
from kvbaton_core.errors import SetupError

_SPELLINGS = (("yes", "y", "true", "1"), ("no", "n", "false", "0"))


def read_labels(rows: Rows, column: str, question: Question) -> list[int]:
    """Returns each row's label, as an index into the question's options."""
    exact = {name: index for index, name in enumerate(question.names)}
    loose = {_plain(spelling): index for index, spelling in _spellings(question)}
    labels = []
    for row in rows.rows:
        given = row.cells.get(column)
        if (label := exact.get(str(given), loose.get(_plain(given)))) is None:
            known = reprlib.repr(question.names)
            raise SetupError(f"{rows.path}, line {row.line}: the label {reprlib.repr(given)} is none of {known}")
        labels.append(label)
    return labels


def hold_out(states: Sequence[Hashable], share: float, seed: int) -> list[bool]:
    """Marks the rows to hold out: at random, as files are often sorted by label. Copies of a text stay on one side."""
    copies: dict[Hashable, list[int]] = defaultdict(list)
    for index, state in enumerate(states):
        copies[state].append(index)
    groups, held = list(copies.values()), set[int]()
    random.Random(seed).shuffle(groups)
    while len(held) < share * len(states):
        held.update(groups.pop())
    return [index in held for index in range(len(states))]


def _spellings(question: Question) -> list[tuple[int, str]]:
    """Returns (option, spelling) pairs. A later one wins, so a level's number beats a description that is a number."""
    if question.type == "noul":
        return [(index, spelling) for index, spellings in enumerate(_SPELLINGS) for spelling in spellings]
    descriptions = [level.description for level in question.options] if question.type == "score" else []
    return [*enumerate(descriptions), *enumerate(question.names)]


def _plain(label: object) -> str:
    """Normalizes a label's case, spaces and trailing zeros: spreadsheets write 2 as 2.0."""
    return "" if label is None else re.sub(r"^(\d+)[.,]0+$", r"\1", str(label).strip().casefold())
