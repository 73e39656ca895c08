"""Formats answers as Ollama does."""

import json
import time
from dataclasses import asdict
from datetime import UTC, datetime

from pydantic_core import to_json

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Chunk, TokenLogprobs, ToolCall, join_calls, join_choices
from router.api.http.errors import ollama_error
from router.api.http.openai.answers import logprob_entries
from router.processing.json_input import Json, as_object, to_text


class OllamaFormatter:
    stream_type = b"application/x-ndjson"
    keep_alive = b" "  # a blank line would break readers of JSON lines, but the next line may start with a space

    def __init__(self, model: str, is_chat: bool, began_ns: int) -> None:
        self._model = model
        self._is_chat = is_chat
        self._began_ns = began_ns
        self._call_pieces: list[ToolCall] = []  # Ollama sends a call whole

    def format_chunk(self, chunk: Chunk) -> bytes:
        self._call_pieces += chunk.tool_calls
        calls, broken = _parse_calls(join_calls(self._call_pieces)) if chunk.finish_reason else ([], "")
        text, lines = chunk.text + broken, b""
        if text or chunk.reasoning or calls or chunk.logprobs:
            lines = _line(self._message(text, chunk.reasoning, calls, chunk.logprobs))
        return lines + _line(self._message() | self._ending(chunk)) if chunk.usage else lines

    def format_error(self, error: KvbatonError) -> bytes:
        return _line(ollama_error(error))

    def format_whole(self, chunks: list[Chunk]) -> Json:
        (choice,) = join_choices(chunks)
        calls, broken = _parse_calls(choice.tool_calls)
        return self._message(choice.text + broken, choice.reasoning, calls, choice.logprobs) | self._ending(chunks[-1])

    def loaded(self) -> Json:
        return self._message() | {"done": True, "done_reason": "load"}

    def _message(
        self,
        text: str = "",
        thinking: str = "",
        calls: list[Json] | None = None,
        logprobs: list[TokenLogprobs] | None = None,
    ) -> Json:
        content: Json = {"role": "assistant", "content": text} if self._is_chat else {"response": text}
        if thinking:
            content["thinking"] = thinking
        if calls:
            content["tool_calls"] = calls
        message = {
            "model": self._model,
            "created_at": datetime.now(UTC),
            **({"message": content} if self._is_chat else content),
            "done": False,
        }
        return message | {"logprobs": logprob_entries(logprobs)} if logprobs else message

    def _ending(self, last: Chunk) -> Json:
        assert last.usage and last.timings
        return {
            "done": True,
            "done_reason": "length" if last.finish_reason == "length" else "stop",
            "total_duration": time.monotonic_ns() - self._began_ns,
            "load_duration": round(last.timings.load_ms * 1e6),
            "prompt_eval_count": last.usage.prompt_tokens,
            "prompt_eval_cached_count": last.usage.cached_tokens,
            "prompt_eval_duration": round(last.timings.prompt_ms * 1e6),
            "eval_count": last.usage.completion_tokens,
            "eval_duration": round(last.timings.predicted_ms * 1e6),
            "timings": asdict(last.timings),
        }


def _parse_calls(calls: list[ToolCall]) -> tuple[list[Json], str]:
    """Returns the valid calls, and the cut-off or malformed ones as text, since Ollama's arguments must be objects."""
    sound, broken = list[Json](), ""
    for call in calls:
        try:
            arguments = as_object(call.arguments, "a call")
            to_text(arguments, "a call")
        except KvbatonError:
            broken += f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}'
        else:
            sound.append({"id": call.id, "function": {"index": len(sound), "name": call.name, "arguments": arguments}})
    return sound, broken


def _line(data: Json) -> bytes:
    return to_json(data) + b"\n"
