"""Formats an answer as the Responses API does: as output items, and as the events that build them."""

import json
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from pydantic_core import to_json

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Chunk, TokenLogprobs, ToolCall
from router.api.http.errors import openai_error
from router.api.http.fields import pack_thought
from router.api.http.openai.answers import logprob_entries
from router.api.http.priorities import OPENAI_TIERS
from router.api.http.responses.items import item_id
from router.api.http.responses.tools import Toolbox
from router.processing.json_input import Json, as_object, to_text

Event = tuple[str, Json]

_INPUT_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# As much of a JSON string as is whole. A high surrogate waits for the low one.
_WHOLE_TEXT = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB]).{4}|\\u.{4}(?:\\u.{4}|(?=[^\\]|\\[^u])))*+', re.DOTALL)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


class _Output(ABC):
    """An output item as it is written. Each event must be serialized before the next is asked for."""

    def __init__(self, item: Json, index: int) -> None:
        self.item = item
        self._index = index
        self._pieces: list[str] = []

    def start(self) -> Iterator[Event]:
        yield "output_item.added", {"output_index": self._index, "item": self.item}

    @abstractmethod
    def add(self, text: str) -> Iterator[Event]: ...

    def finish(self, status: str) -> Iterator[Event]:
        """Ends the item. A call that must not run is left `incomplete`, with none of the events that would run it."""
        text = "".join(self._pieces)
        events, is_usable = list(self._fill(text)), self._is_usable(text, status)
        self.item["status"] = status if is_usable else "incomplete"
        if is_usable:
            yield from events
            yield "output_item.done", {"output_index": self._index, "item": self.item}

    def _is_usable(self, text: str, status: str) -> bool:
        return True

    def is_cut_call(self) -> bool:
        """Returns whether this is a call whose arguments are not a whole object so far."""
        return False

    @abstractmethod
    def _fill(self, text: str) -> Iterator[Event]:
        """Puts the whole text in the item, and yields the events that say so."""

    def _event(self, kind: str, **fields: Any) -> Event:
        return kind, {"item_id": self.item["id"], "output_index": self._index} | fields


class _Thought(_Output):
    def start(self) -> Iterator[Event]:
        yield from super().start()
        yield self._event("content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""})

    def add(self, text: str) -> Iterator[Event]:
        self._pieces.append(text)
        yield self._event("reasoning_text.delta", content_index=0, delta=text)

    def _fill(self, text: str) -> Iterator[Event]:
        part = {"type": "reasoning_text", "text": text}
        self.item["content"] = [part]
        if "encrypted_content" in self.item:
            self.item["encrypted_content"] = pack_thought(text)
        yield self._event("reasoning_text.done", content_index=0, text=text)
        yield self._event("content_part.done", content_index=0, part=part)


class _Text(_Output):
    def __init__(self, item: Json, index: int) -> None:
        super().__init__(item, index)
        self._logprobs: list[Json] = []

    def start(self) -> Iterator[Event]:
        yield from super().start()
        yield self._event("content_part.added", content_index=0, part=self._part(""))

    def add(self, text: str, logprobs: Sequence[Json] = ()) -> Iterator[Event]:
        self._pieces.append(text)
        self._logprobs += logprobs
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _fill(self, text: str) -> Iterator[Event]:
        self.item["content"] = [self._part(text)]
        yield self._event("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
        yield self._event("content_part.done", content_index=0, part=self._part(text))

    def _part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}


class _Call(_Output):
    def is_cut_call(self) -> bool:
        return _object_in("".join(self._pieces)) is None


class _FunctionCall(_Call):
    def add(self, text: str) -> Iterator[Event]:
        self._pieces.append(text)
        yield self._event("function_call_arguments.delta", delta=text)

    def _is_usable(self, text: str, status: str) -> bool:
        """The client gets malformed arguments as they were written, and can tell the model what is wrong with them."""
        return status == "completed" or not self.is_cut_call()

    def _fill(self, text: str) -> Iterator[Event]:
        self.item["arguments"] = text
        yield self._event("function_call_arguments.done", name=self.item["name"], arguments=text)


class _SearchCall(_Call):
    def add(self, text: str) -> Iterator[Event]:
        self._pieces.append(text)
        return iter(())

    def _is_usable(self, text: str, status: str) -> bool:
        return not self.is_cut_call()

    def _fill(self, text: str) -> Iterator[Event]:
        self.item["arguments"] = _object_in(text) or {}
        return iter(())


class _CustomCall(_Call):
    """A custom tool's call, whose input is the string in the arguments `{"input": "..."}`.

    If the arguments are cut or malformed it has no input, since a client cannot tell a part of a text from the whole.
    """

    _unread = ""
    _in_string = False

    def add(self, text: str) -> Iterator[Event]:
        self._pieces.append(text)
        self._unread += text
        if not self._in_string and (opening := _INPUT_OPENING.match(self._unread)):
            self._in_string, self._unread = True, self._unread[opening.end() :]
        if self._in_string and (whole := _WHOLE_TEXT.match(self._unread)):
            self._unread = self._unread[whole.end() :]
            yield self._event("custom_tool_call_input.delta", delta=_ESCAPES.sub(_unescape, whole[0]))

    def _is_usable(self, text: str, status: str) -> bool:
        return _input_in(text) is not None

    def _fill(self, text: str) -> Iterator[Event]:
        self.item["input"] = given = _input_in(text) or ""
        if not self._in_string:
            yield self._event("custom_tool_call_input.delta", delta=given)
        yield self._event("custom_tool_call_input.done", input=given)


def _input_in(arguments: str) -> str | None:
    """Returns the argument `input`, or the only one if the model has named it otherwise."""
    found = _object_in(arguments) or {}
    text = next(iter(found.values())) if len(found) == 1 else found.get("input")
    return text if isinstance(text, str) else None


def _unescape(escapes: re.Match[str]) -> str:
    text: str = json.loads(f'"{escapes[0]}"')
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _object_in(arguments: str) -> Json | None:
    try:
        found = as_object(arguments, "the arguments")
        to_text(found, "the arguments")
    except KvbatonError:
        return None
    return found


class ResponsesFormatter:
    stream_type = b"text/event-stream; charset=utf-8"
    keep_alive = b": keep-alive\n\n"

    def __init__(self, head: Json, toolbox: Toolbox, packs_thoughts: bool) -> None:
        """`head` has the response's fields that do not depend on the answer."""
        self._head = head
        self._toolbox = toolbox
        self._packs_thoughts = packs_thoughts
        self._output: list[Json] = []
        self._open: _Output | None = None
        self._event_count = self._reasoning_tokens = 0
        self._silent_tokens = 0  # markers and text that is held back, which count with whatever comes out next
        self._blank = ""  # white space that is no message yet, as between two calls
        self._logprobs: list[TokenLogprobs] = []  # of tokens whose text has not come out

    def format_chunk(self, chunk: Chunk) -> bytes:
        self._note_tier(chunk)
        events = ((kind, fields) for kind, fields in self._add(chunk) if fields.get("delta") != "")
        return self._opening() + b"".join(self._event(f"response.{kind}", fields) for kind, fields in events)

    def format_error(self, error: KvbatonError) -> bytes:
        """Returns an `error` event, at which OpenAI's packages raise, and `response.failed`, which Codex reads."""
        fault = openai_error(error)["error"]
        fault["code"] = fault["code"] or ("server_error" if fault["type"] == "server_error" else "invalid_prompt")
        opening = self._opening()
        list(self._close("incomplete"))  # not announced, or a client might run a call that was cut short
        failed = self._response("failed") | {"error": fault, "store": False}
        events = self._event("error", fault | {"error": fault}) + self._event("response.failed", {"response": failed})
        return opening + events

    def format_whole(self, chunks: list[Chunk]) -> Json:
        """Returns the response that a stream of these chunks would end with. A stream in progress is not affected."""
        self._note_tier(chunks[-1])
        fresh = ResponsesFormatter(self._head, self._toolbox, self._packs_thoughts)
        ((_, last),) = deque((event for chunk in chunks for event in fresh._add(chunk)), maxlen=1)
        return dict(last["response"])

    def _note_tier(self, chunk: Chunk) -> None:
        if chunk.priority:
            self._head["service_tier"] = OPENAI_TIERS[chunk.priority]

    def _add(self, chunk: Chunk) -> Iterator[Event]:
        self._silent_tokens += len(chunk.token_ids)
        if chunk.finish_reason in (None, "length") or chunk.stop_string:  # an end-of-text token is not in the text
            self._logprobs += chunk.logprobs
        calls = chunk.tool_calls
        if calls and not calls[0].id:  # the rest of a call comes before any text that follows it
            yield from self._add_call(calls[0])
            calls = calls[1:]
        if chunk.reasoning:
            yield from self._add_thought(chunk.reasoning)
        if chunk.text:
            yield from self._add_text(chunk.text)
        for call in calls:
            yield from self._add_call(call)
        if chunk.reasoning or chunk.text or chunk.tool_calls:
            self._silent_tokens = 0
        if chunk.usage:
            yield from self._end(chunk)

    def _add_thought(self, text: str) -> Iterator[Event]:
        self._reasoning_tokens += self._silent_tokens
        if not isinstance(self._open, _Thought):
            packed = {"encrypted_content": None} if self._packs_thoughts else {}
            yield from self._start(_Thought, {"type": "reasoning", "summary": [], "content": []} | packed)
        assert self._open
        yield from self._open.add(text)

    def _add_text(self, text: str, even_if_blank: bool = False) -> Iterator[Event]:
        if not isinstance(self._open, _Text):
            text = self._blank = self._blank + text
            if text.isspace() and not even_if_blank:
                return
            if self._output:
                self._logprobs = _spelling(text, self._logprobs)
            yield from self._start(_Text, {"type": "message", "role": "assistant", "content": []})
        assert isinstance(self._open, _Text)
        logprobs, self._logprobs = logprob_entries(self._logprobs), []
        yield from self._open.add(text, logprobs)

    def _add_call(self, call: ToolCall) -> Iterator[Event]:
        if call.id:
            tool = self._toolbox.called(call.name)
            item: Json = {"type": tool.kind, "call_id": call.id}
            named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
            if tool.kind == "function_call":
                yield from self._start(_FunctionCall, item | named | {"arguments": ""})
            elif tool.kind == "custom_tool_call":
                yield from self._start(_CustomCall, item | named | {"input": ""})
            else:
                yield from self._start(_SearchCall, item | {"execution": "client", "arguments": {}})
        assert self._open
        yield from self._open.add(call.arguments)

    def _start(self, kind: type[_Output], fields: Json) -> Iterator[Event]:
        yield from self._close("completed")
        index = len(self._output)
        item = {"id": item_id(fields["type"], self._head["id"], index), "status": "in_progress"} | fields
        self._output.append(item)
        self._open, self._blank = kind(item, index), ""
        yield from self._open.start()

    def _close(self, status: str) -> Iterator[Event]:
        if self._open:
            yield from self._open.finish(status)
        self._open = None

    def _end(self, last: Chunk) -> Iterator[Event]:
        assert last.usage and last.timings
        out_of_tokens = last.finish_reason == "length"
        stopped_in_call = last.stop_string and self._open and self._open.is_cut_call()
        status = "incomplete" if out_of_tokens or stopped_in_call else "completed"
        only_thought = all(item["type"] == "reasoning" for item in self._output)
        if not self._output or (only_thought and status == "completed"):  # clients take a message for the turn's end
            yield from self._add_text("", even_if_blank=True)
        yield from self._close(status)
        if any(item["status"] == "incomplete" for item in self._output):
            status = "incomplete"
        details = {"reason": "max_output_tokens" if out_of_tokens else None}  # OpenAI has no word for a broken call
        seconds = (last.timings.ttft_ms + last.timings.predicted_ms) / 1000
        ending = {
            "completed_at": self._head["created_at"] + round(seconds) if status == "completed" else None,
            "incomplete_details": details if status == "incomplete" else None,
            "usage": {
                "input_tokens": last.usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": last.usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": last.usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": last.usage.total_tokens,
            },
            "timings": asdict(last.timings),
        }
        yield status, {"response": self._response(status) | ending}

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._head | {"status": status, "output": self._output} | unknown

    def _opening(self) -> bytes:
        if self._event_count:
            return b""
        begun = {"response": self._response("in_progress")}
        return self._event("response.created", begun) + self._event("response.in_progress", begun)

    def _event(self, kind: str, fields: Json) -> bytes:
        data = to_json(fields | {"type": kind, "sequence_number": self._event_count})
        self._event_count += 1
        return b"event: %s\ndata: %s\n\n" % (kind.encode(), data)


def _spelling(text: str, entries: list[TokenLogprobs]) -> list[TokenLogprobs]:
    """Returns the last entries, as many as it took to write `text`. Those before were a thought's or a call's."""
    start, missing_bytes = len(entries), len(text.encode())
    while start and missing_bytes > 0:
        start -= 1
        missing_bytes -= len(entries[start].chosen.utf8)
    return entries[start:]
