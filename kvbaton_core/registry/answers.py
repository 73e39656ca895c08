"""Which parts of each answer routers have resumed and counted. `redis.py` has the same rules in Lua."""

import time
from typing import NamedTuple

MOST_MARKS = 17
"""Enough for an answer's first call, and for eight more that each resume it and are counted."""


class AnswerMark(NamedTuple):
    answer_id: str
    name: str
    """What was done, and from which token. It is accepted once."""
    tokens: int
    """How many of the answer's tokens it counts, from the first of the prompt."""
    keep_seconds: int


class AnswerMarks:
    """The marks in memory, for the in-memory registry and for a router that cannot reach its own."""

    def __init__(self) -> None:
        self._answers: dict[str, tuple[float, dict[str, int]]] = {}  # with the time at which each expires
        self._swept_size = 0

    def add(self, mark: AnswerMark) -> int | None:
        """Returns the most tokens in the answer's earlier marks, or None if this is a repeat or one too many."""
        now = time.monotonic()
        if len(self._answers) > 2 * self._swept_size:
            self._answers = {id_: entry for id_, entry in self._answers.items() if entry[0] > now}
            self._swept_size = len(self._answers)
        expires_at, marks = self._answers.get(mark.answer_id, (now, {}))
        if mark.name in marks or len(marks) >= MOST_MARKS:
            return None
        self._answers[mark.answer_id] = max(expires_at, now + mark.keep_seconds), marks | {mark.name: mark.tokens}
        return max(marks.values(), default=0)
