"""Formats answers as OpenAI does."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import asdict
from typing import Any, ClassVar

from pydantic_core import to_json

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Choice, Chunk, Logprob, TokenLogprobs, ToolCall, Usage, join_choices
from router.api.http.errors import openai_error

Json = dict[str, Any]


class _OpenAiFormatter(ABC):
    stream_type = b"text/event-stream; charset=utf-8"
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, model: str, include_usage: bool) -> None:
        self._model = model
        self._include_usage = include_usage
        self._created = int(time.time())
        self._head: Json = {}
        self._begun: set[int] = set()

    def format_chunk(self, chunk: Chunk) -> bytes:
        is_first = chunk.choice not in self._begun
        if is_first:
            self._begun.add(chunk.choice)
            null_usage = {"usage": None} if self._include_usage else {}
            self._head = self._head or self._heading(chunk, self.chunk_object) | null_usage
        elif not (chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs or chunk.finish_reason):
            return b""
        event = self._head | {"choices": [self._delta(chunk, is_first)]}
        if chunk.usage is None or chunk.timings is None:
            return _event(event)
        timings = {"timings": asdict(chunk.timings)}
        if self._include_usage:
            last = _event(event) + _event(self._head | {"choices": [], "usage": _usage(chunk.usage)} | timings)
        else:
            last = _event(event | timings)
        return last + b"data: [DONE]\n\n"

    def format_error(self, error: KvbatonError) -> bytes:
        return _event(openai_error(error))

    def format_whole(self, chunks: list[Chunk]) -> Json:
        last = chunks[-1]
        assert last.usage and last.timings
        choices = [self._choice(choice) for choice in join_choices(chunks)]
        ending = {"choices": choices, "usage": _usage(last.usage), "timings": asdict(last.timings)}
        return self._heading(last, self.whole_object) | ending

    def _heading(self, chunk: Chunk, kind: str) -> Json:
        return {
            "id": f"{self.id_prefix}-{chunk.request_id}",
            "object": kind,
            "created": self._created,
            "model": self._model,
        }

    @abstractmethod
    def _delta(self, chunk: Chunk, is_first: bool) -> Json: ...

    @abstractmethod
    def _choice(self, choice: Choice) -> Json: ...


class ChatFormatter(_OpenAiFormatter):
    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def _delta(self, chunk: Chunk, is_first: bool) -> Json:
        delta: Json = {"role": "assistant", "content": ""} if is_first else {}
        if chunk.text:
            delta["content"] = chunk.text
        if chunk.reasoning:
            delta |= _reasoning(chunk.reasoning)
        if chunk.tool_calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in chunk.tool_calls]
        logprobs = _chat_logprobs(chunk.logprobs)
        return {"index": chunk.choice, "delta": delta, "logprobs": logprobs, "finish_reason": chunk.finish_reason}

    def _choice(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning:
            message |= _reasoning(choice.reasoning)
        if choice.tool_calls:
            message |= {"content": choice.text or None, "tool_calls": [_call(call) for call in choice.tool_calls]}
        logprobs = _chat_logprobs(choice.logprobs)
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason}


class CompletionFormatter(_OpenAiFormatter):
    id_prefix, chunk_object, whole_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, include_usage: bool, echoes: list[str], choices_per_prompt: Any) -> None:
        """`echoes` has each prompt's text, or is empty."""
        super().__init__(model, include_usage)
        self._echoes = echoes
        self._choices_per_prompt = choices_per_prompt  # checked by the time that there is an answer
        self._offsets = Counter[int]()

    def _delta(self, chunk: Chunk, is_first: bool) -> Json:
        return self._part(chunk.choice, chunk, is_first)

    def _choice(self, choice: Choice) -> Json:
        return self._part(choice.index, choice, is_first=True)

    def _part(self, index: int, part: Chunk | Choice, is_first: bool) -> Json:
        echo = self._echoes[index // int(self._choices_per_prompt)] if self._echoes and is_first else ""
        logprobs = self._logprobs(index, part.logprobs) if part.logprobs else None
        return {"index": index, "text": echo + part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _logprobs(self, index: int, entries: list[TokenLogprobs]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.chosen.utf8)  # characters that it begins
        return {
            "tokens": [_legacy_name(entry.chosen) for entry in entries],
            "token_logprobs": [entry.chosen.logprob for entry in entries],
            "top_logprobs": [
                {_legacy_name(each): each.logprob for each in (*entry.top, entry.chosen)} for entry in entries
            ],
            "text_offset": offsets,
        }


def logprob_entries(entries: list[TokenLogprobs]) -> list[Json]:
    """Returns logprobs in OpenAI's chat shape, which is Ollama's too."""
    return [_logprob(entry.chosen) | {"top_logprobs": [_logprob(each) for each in entry.top]} for entry in entries]


def _chat_logprobs(entries: list[TokenLogprobs]) -> Json | None:
    return {"content": logprob_entries(entries), "refusal": None} if entries else None


def _logprob(entry: Logprob) -> Json:
    return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.utf8)}


def _legacy_name(entry: Logprob) -> str:
    """Returns a token's text, or its bytes if it is part of a character: as keys, those cannot all be U+FFFD."""
    whole = entry.text.encode() == entry.utf8
    return entry.text if whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.utf8)


def _reasoning(text: str) -> Json:
    """Returns the reasoning under both names that clients look for, since OpenAI has no such field."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _event(data: Json) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
