"""Parses an answer with `transformers`, by the checkpoint's `response_template`.

It gives calls whole and no grammar, so it serves only where the chat template's format is not understood.
"""

import logging
from typing import Any

from kvbaton_core.results import ToolCall
from router.processing.json_input import to_text
from router.processing.parsers.answer import Parsed, new_call_id
from router.processing.parsers.markup import Markup

logger = logging.getLogger(__name__)
_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def load_response_template(given: Any) -> Any:
    """Returns the compiled template, or None if there is none that can be used."""
    from transformers.utils.chat_parsing.response_templates import load_response_template as load

    try:
        return given and load(given)
    except ValueError as error:
        logger.warning("the model's response_template is not used: %s", error)
        return None


class ResponseTemplateParser:
    can_end_thinking = left_call_open = False

    def __init__(self, markup: Markup) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.call_count = 0
        tools: list[Any] = [{"name": name, "parameters": schema} for name, schema in markup.tools.items()]
        self._parser = ResponseParser(markup.response_template, markup.prompt_ending, tools=tools)
        self._unread_call = ""
        self._failed = False

    def push(self, text: str) -> Parsed:
        if self._failed:
            return Parsed("", text, [])
        try:
            return self._collect(self._parser.feed(text))
        except Exception:  # a malformed call fails in whichever way its field's parser does
            self._failed = True
            return Parsed("", self._unread_call + text, [])

    def finish(self, cut_off: bool = False) -> Parsed:
        try:
            return Parsed("", "", []) if self._failed else self._collect(self._parser.finalize()[1], cut_off)
        except Exception:
            return Parsed("", self._unread_call, [])

    def _collect(self, events: list[dict[str, Any]], cut_off: bool = False) -> Parsed:
        reasoning, text, calls = "", "", []
        for event in events:
            field, piece = event["field"], event.get("text", "")
            reasoning += piece if field in _THINKING_FIELDS else ""
            text += piece if field == "content" else ""
            if field == "tool_calls":
                self._unread_call += piece
                if event["type"] == "region_close" and not cut_off:
                    value, self._unread_call = event["value"], ""
                    calls += [self._call(call) for call in (value if isinstance(value, list) else [value])]
        return Parsed(reasoning, text, calls)

    def _call(self, given: dict[str, Any]) -> ToolCall:
        function = given.get("function", given)
        name, arguments = str(function["name"]), to_text(function.get("arguments") or {}, "a call")
        self.call_count += 1
        return ToolCall(self.call_count - 1, new_call_id(), name, arguments)
