"""Turns a template's thinking on or off and sets its effort, through whichever variables that template has."""

import re
from collections.abc import Callable
from typing import Any

from router.processing.parsers.known import THINK
from router.processing.parsers.markup import AnswerFormat, Start

Variables = dict[str, Any]

# Each is a variable, with its values for on and for off.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_mode", "enabled", "disabled"),
    ("reasoning_effort", "high", "none"),
    ("reasoning_effort", "high", "no_think"),
    ("thinking_budget", -1, 0),
)
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")


class ThinkingControls:
    def __init__(self, prompt: Callable[[Variables], str | None], source: str) -> None:
        """`prompt` renders a small chat with the variables given, or returns None if the template refuses them."""

        def has(word: object) -> bool:
            return not isinstance(word, str) or bool(re.search(f"['\"]{word}['\"]", source))

        self.on: Variables = {}
        self.off: Variables = {}
        for name, on, off in _SWITCHES:
            if name in source and has(off) and len({prompt({name: on}), prompt({name: off}), None}) == 3:
                self.on, self.off = {name: on}, {name: off}
                break
        self._effort_variable = next((name for name in _EFFORT_VARIABLES if name in source), "")
        named = (effort for effort in EFFORTS if self._effort_variable and (effort in _USUAL_EFFORTS or has(effort)))
        self._efforts = [effort for effort in named if prompt(self.on | {self._effort_variable: effort}) is not None]

    def variables(self, wanted: bool | None, effort: str) -> Variables:
        if wanted is None:
            return {}
        variables = {"enable_thinking": wanted} | (self.on if wanted else self.off)
        if wanted and effort and self._efforts:
            variables[self._effort_variable] = self._nearest(effort)
        elif not wanted and not self.off and self._efforts:
            variables[self._effort_variable] = self._efforts[0]
        return variables

    def _nearest(self, effort: str) -> str:
        """Returns the template's level that is nearest to `effort`, and of two the higher."""
        if effort not in EFFORTS:
            return effort
        return min(reversed(self._efforts), key=lambda own: abs(EFFORTS.index(own) - EFFORTS.index(effort)))


def start_after(prompt: str, form: AnswerFormat) -> Start:
    ending = prompt.rstrip()
    if form.thinking and ending.endswith(form.thinking.open.strip()):
        return Start.THINKING
    if form.text_opens and ending.endswith(form.text_opens[0].strip()):
        return Start.IN_TEXT
    # A marker that ends any part also ends the user's turn, and says nothing of thinking.
    closed = form.thinking and form.thinking.close != form.part_break and ending.endswith(form.thinking.close.strip())
    return Start.AFTER_THINKING if closed or not form.thinking else Start.MAY_THINK


def with_empty_thinking(prompt: str, form: AnswerFormat, is_open: bool) -> str:
    """Returns the prompt with thinking that is already over, for a template that cannot turn it off."""
    assert form.thinking
    opening, close = form.thinking
    if opening.strip() == THINK.open:  # as the models that have a switch were trained
        return f"{prompt.rstrip() if is_open else prompt + THINK.open}\n\n{THINK.close}\n\n"
    return prompt + ("" if is_open else opening) + close
