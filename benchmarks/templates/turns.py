"""Has a template write an assistant's turn, through `transformers` alone, and cuts out what a model would generate."""

import json
import re
from contextlib import suppress
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

QUESTION = "What is in the folder?"
TAG = r"<[^<>\n\"]+>|<\|\"\|>|\[/?[A-Z_]{4,}\]"
_PRINTED_FIELD = re.compile(r"""None|'type':|"type": "t""")  # a template that was given a field in the wrong form
Call = tuple[str, dict[str, Any]]


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list[Call]

    def shown_in(self, written: str) -> "Turn":
        calls = [(name, arguments) for name, arguments in self.calls if name in written]
        return Turn(self.reasoning * (self.reasoning in written), self.text * (self.text in written), calls)


class TurnWriter:
    def __init__(self, tokenizer: Any, tools: list[dict[str, Any]], variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._tools = tools
        self._variables = variables

    def answer(self, turn: Turn) -> str:
        """Returns the turn from where it parts from the template's prompt, up to the token that ends it."""
        prompt, written = self._render(None), self._write(turn)
        shared = commonprefix([prompt, written])  # noqa: RUF071
        if shared != prompt:
            shared = re.sub(r"(<[^<>]*|\[[A-Z]*)\Z", "", shared)
        plain_ending = self._write(Turn("", "Plain.", [])).partition("Plain.")[2]
        if len(re.findall(TAG, prompt)) > 1 and plain_ending.endswith(prompt):  # the next turn's start, written unasked
            plain_ending = re.findall(TAG, prompt)[0]
        stop = (["</s>"] if "</s>" in plain_ending else re.findall(TAG, plain_ending) or plain_ending.split() or [""])[
            -1
        ]
        answer = written.removeprefix(shared)
        first_output = [at for part in (turn.text, *dict(turn.calls)) if part and (at := answer.find(part)) >= 0]
        end = answer.find(stop, min(first_output, default=0)) if stop else -1
        if end < 0 and turn.text and turn.calls and 0 <= answer.find(turn.calls[0][0]) < answer.find(turn.text):
            end = answer.find(turn.text) + len(turn.text)  # what follows starts the results, and stops the model
        return answer[:end] if end >= 0 else answer

    def _write(self, turn: Turn) -> str:
        """Returns the fullest text that the template gives, over the ways in which templates take a message."""
        texts = [""]
        for calls, text in product((turn.calls, turn.calls[:1]), (turn.text or None, "", None)):
            for message in _messages(turn.reasoning, text, calls):
                if (written := self._render(message)) and not _PRINTED_FIELD.search(written):
                    texts.append(written)
                    if turn.shown_in(written) == turn:
                        return written

        def fullness(written: str) -> tuple[int, bool, bool]:
            shown = turn.shown_in(written)
            return len(shown.calls), bool(shown.reasoning), bool(shown.text)

        return max(texts, key=fullness)

    def _render(self, message: dict[str, Any] | None) -> str:
        """Returns what follows the question: the message, or with none, the generation prompt."""
        for question in (QUESTION, [{"type": "text", "text": QUESTION}]):
            for tools in (self._tools, None):
                with suppress(Exception):  # a template refuses what it does not take in any way that it likes
                    messages = [{"role": "user", "content": question}, *filter(None, [message])]
                    text: str = self._tokenizer.apply_chat_template(
                        messages, tools, add_generation_prompt=not message, tokenize=False, **self._variables
                    )
                    if QUESTION in text:
                        return text.rpartition(QUESTION)[2]
        return ""


def _messages(reasoning: str, text: str | None, calls: list[Call]) -> list[dict[str, Any]]:
    parts = [{"type": "text", "text": text}] if text else []
    ways: list[dict[str, Any]] = [
        {"content": text, key: reasoning} for key in ("reasoning_content", "thinking", "reasoning", "tool_plan")
    ]
    ways += [{"content": [{"type": "thinking", "thinking": reasoning}, *parts]}] if reasoning else []
    ways.append({"content": parts})
    messages = []
    for as_text, way in product((False, True) if calls else (False,), ways):
        functions = ({"name": name, "arguments": json.dumps(given) if as_text else given} for name, given in calls)
        written = [{"id": f"abcdefgh{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
        messages.append({"role": "assistant"} | way | ({"tool_calls": written} if calls else {}))
    return messages
