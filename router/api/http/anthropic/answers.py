"""Formats answers as Anthropic does."""

import json
import re
from dataclasses import asdict

from pydantic_core import from_json, to_json

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Chunk, Usage
from router.api.http.anthropic.requests import MessagesBody
from router.api.http.errors import anthropic_error
from router.api.http.fields import pack_thought
from router.api.http.priorities import ANTHROPIC_TIERS
from router.processing.json_input import Json, to_text

_CHECK_GROWTH = 1.02  # arguments are parsed again only when this much longer, so that the cost stays linear
_OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+')
_KEY = re.compile(rf'\s*[{{,]\s*{_OPEN_STRING.pattern}"\s*:\s*')
_VALUE_END = re.compile(r"\s*[,}]")


class MessagesFormatter:
    stream_type = b"text/event-stream; charset=utf-8"
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, model: str, body: MessagesBody, unique_id: str, request_id: str) -> None:
        self._head = {"id": f"msg_{unique_id}", "type": "message", "role": "assistant", "model": model}
        self._request_id = request_id
        self._max_tokens = body.max_tokens
        self._stop_sequences = body.stop_sequences
        self._edits: Json = {"context_management": {"applied_edits": []}} if body.context_management else {}
        self._blocks = _Blocks(omit_thoughts=bool(body.thinking and body.thinking.display == "omitted"))
        self._begun = False

    def format_chunk(self, chunk: Chunk) -> bytes:
        events = self._blocks.add(chunk) if self._max_tokens else []
        if not self._begun:
            self._begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            assert chunk.prompt_usage
            usage = _usage(chunk.prompt_usage, output_tokens=0) | _tier(chunk)
            events.insert(0, {"type": "message_start", "message": self._head | empty | {"usage": usage}})
        if chunk.usage:
            events.append({"type": "message_delta", "delta": self._stop(chunk)} | self._figures(chunk))
            events.append({"type": "message_stop"})
        return b"".join(map(_event, events))

    def format_error(self, error: KvbatonError) -> bytes:
        return _event(anthropic_error(error, self._request_id, in_stream=True))

    def format_whole(self, chunks: list[Chunk]) -> Json:
        events = [event for chunk in chunks for event in self._blocks.add(chunk)] if self._max_tokens else []
        return self._head | {"content": _join_blocks(events)} | self._stop(chunks[-1]) | self._figures(chunks[-1])

    def _stop(self, last: Chunk) -> Json:
        assert last.usage
        if last.finish_reason == "length" or not self._max_tokens:
            had_room = last.usage.completion_tokens >= self._max_tokens
            return {"stop_reason": "max_tokens" if had_room else "model_context_window_exceeded", "stop_sequence": None}
        if self._blocks.broken_call:
            return {"stop_reason": "schema_enforcement_failed", "stop_sequence": None}
        if last.stop_string in self._stop_sequences:  # any other is the model's own way to end its turn
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        return {"stop_reason": "tool_use" if last.finish_reason == "tool_calls" else "end_turn", "stop_sequence": None}

    def _figures(self, last: Chunk) -> Json:
        assert last.usage and last.timings
        usage = _usage(last.usage, min(last.usage.completion_tokens, self._max_tokens)) | _tier(last)
        return {"usage": usage, "timings": asdict(last.timings)} | self._edits


class _Blocks:
    """Cuts an answer into content blocks, as the events that stream them.

    A call's arguments are sent only as far as they are the start of a JSON object: the SDK raises on anything else.
    A value that may be unfinished is held back, or the SDK would take a part of it for the whole.
    """

    def __init__(self, omit_thoughts: bool) -> None:
        self.broken_call = False
        self._omit_thoughts = omit_thoughts
        self._events: list[Json] = []
        self._index, self._kind = -1, ""  # of the open block
        self._space = ""  # which would be a block of its own, unless text follows
        self._written = ""  # the open block's arguments, or its omitted thought
        self._sent_length = self._checked_length = 0

    def add(self, chunk: Chunk) -> list[Json]:
        self._events = []
        for piece in chunk.tool_calls:
            if not piece.id:
                self._add_arguments(piece.arguments)
        if chunk.reasoning:
            self._add_thought(chunk.reasoning)
        if chunk.text:
            self._add_text(chunk.text)
        for call in chunk.tool_calls:
            if call.id:
                self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
                self._add_arguments(call.arguments)
        if chunk.finish_reason:
            if self._space and self._index < 0:
                self._add_text("", even_if_blank=True)
            self._close()
        return self._events

    def _add_thought(self, thought: str) -> None:
        if self._kind != "thinking":
            self._open({"type": "thinking", "thinking": "", "signature": ""})
        if self._omit_thoughts:
            self._written += thought
        else:
            self._delta({"type": "thinking_delta", "thinking": thought})

    def _add_text(self, text: str, even_if_blank: bool = False) -> None:
        if self._kind != "text":
            text = self._space = self._space + text
            if text.isspace() and not even_if_blank:
                return
            self._open({"type": "text", "text": ""})
        self._delta({"type": "text_delta", "text": text})

    def _add_arguments(self, piece: str) -> None:
        self._written += piece
        if len(self._written) > self._checked_length * _CHECK_GROWTH:
            self._send_arguments()

    def _send_arguments(self) -> None:
        self._checked_length = len(self._written)
        settled = _settled(self._written)
        if self._sent_length < len(settled) and _is_object(settled, partial=True):
            self._delta({"type": "input_json_delta", "partial_json": settled[self._sent_length :]})
            self._sent_length = len(settled)

    def _open(self, block: Json) -> None:
        self._close()
        self._index, self._kind = self._index + 1, block["type"]
        self._space = self._written = ""
        self._sent_length = self._checked_length = 0
        self._events.append({"type": "content_block_start", "index": self._index, "content_block": block})

    def _close(self) -> None:
        if self._kind == "thinking":
            self._delta({"type": "signature_delta", "signature": pack_thought(self._written)})
        elif self._kind == "tool_use":
            self._send_arguments()
            self.broken_call |= not _is_object(self._written, partial=False)
        if self._kind:
            self._events.append({"type": "content_block_stop", "index": self._index})

    def _delta(self, delta: Json) -> None:
        self._events.append({"type": "content_block_delta", "index": self._index, "delta": delta})


def _join_blocks(events: list[Json]) -> list[Json]:
    """Returns the blocks that a client would put together from these events."""
    blocks: list[Json] = []
    pieces: dict[str, list[str]] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
            pieces = {}
        elif event["type"] == "content_block_delta":
            _, (name, piece) = event["delta"].items()
            pieces.setdefault(name, []).append(piece)
        elif arguments := pieces.get("partial_json"):
            blocks[-1]["input"] = from_json("".join(arguments), allow_partial=True)
        else:
            blocks[-1] |= {name: "".join(parts) for name, parts in pieces.items()}
    return blocks


def _settled(arguments: str) -> str:
    """Returns the arguments up to their last finished value, and a string after it unclosed, which clients drop."""
    if _is_object(arguments, partial=False):
        return arguments
    end, decoder = 0, json.JSONDecoder()
    while key := _KEY.match(arguments, end):
        try:
            _, value_end = decoder.raw_decode(arguments, key.end())
        except (ValueError, RecursionError):
            value_end = len(arguments)
        if not _VALUE_END.match(arguments, value_end):
            string = _OPEN_STRING.match(arguments, key.end())
            return arguments[: string.end() if string else end]
        end = value_end
    return arguments[:end]


def _is_object(text: str, partial: bool) -> bool:
    try:
        value = from_json(text, allow_inf_nan=False, allow_partial=partial)
        to_text(value, "a call")
    except (ValueError, KvbatonError):
        return False
    return isinstance(value, dict)


def _usage(usage: Usage, output_tokens: int) -> Json:
    """Anthropic's three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": output_tokens,
    }


def _tier(chunk: Chunk) -> Json:
    return {"service_tier": ANTHROPIC_TIERS[chunk.priority]} if chunk.priority else {}


def _event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), to_json(data))
