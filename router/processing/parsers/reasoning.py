"""Tells a model's thinking from its answer, as the text comes."""

from router.processing.detokenizer import MarkerFinder
from router.processing.parsers.markup import THINK_CLOSE, THINK_OPEN, Thought


class ReasoningSplitter:
    """Splits off a thinking block, if it opens the answer. White space around the markers is dropped."""

    def __init__(self, thought: Thought) -> None:
        self._state = thought
        self._held = ""
        self._end = MarkerFinder(THINK_CLOSE)
        self._after_marker = thought is Thought.OPEN

    def push(self, text: str) -> tuple[str, str]:
        """Returns the new thinking, and the new text of the answer."""
        if self._state is Thought.MAY_OPEN:
            text = self._look_for_opening(text)
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        if self._state is not Thought.OPEN:
            return "", text
        thinking, rest = self._end.push(text)
        if rest is None:
            return thinking, ""
        self._state, self._after_marker = Thought.NONE, True
        return thinking, self.push(rest)[1]

    def flush(self) -> tuple[str, str]:
        return (self._end.flush(), "") if self._state is Thought.OPEN else ("", self._held)

    def _look_for_opening(self, text: str) -> str:
        text, self._held = self._held + text, ""
        start = text.lstrip()
        if start.startswith(THINK_OPEN):
            self._state, self._after_marker = Thought.OPEN, True
            return start.removeprefix(THINK_OPEN)
        if THINK_OPEN.startswith(start):
            self._held = text
            return ""
        self._state = Thought.NONE
        return text
