"""Formats answers as OpenAI does."""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import chain
from typing import ClassVar

from pydantic_core import to_json

from kvbaton_core.errors import KvbatonError
from kvbaton_core.results import Choice, Chunk, Logprob, TokenLogprobs, ToolCall, Usage, join_choices
from router.api.http.errors import openai_error
from router.api.http.openai.completion_requests import CompletionBody
from router.api.http.openai.echo import Echo, TextOffset
from router.api.http.priorities import OPENAI_TIERS
from router.processing.json_input import Json


class _OpenAiFormatter(ABC):
    stream_type = b"text/event-stream; charset=utf-8"
    keep_alive = b": keep-alive\n\n"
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
        is_first, has_logprobs = chunk.choice not in self._begun, chunk.logprobs or chunk.prompt_logprobs
        if is_first:
            self._begun.add(chunk.choice)
            null_usage = {"usage": None} if self._include_usage else {}
            self._head = self._head or self._heading(chunk, self.chunk_object) | null_usage
        elif not (chunk.text or chunk.reasoning or chunk.tool_calls or chunk.finish_reason or has_logprobs):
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
        tier = {"service_tier": OPENAI_TIERS[chunk.priority]} if chunk.priority else {}
        return {
            "id": f"{self.id_prefix}-{chunk.request_id}",
            "object": kind,
            "created": self._created,
            "model": self._model,
        } | tier

    @abstractmethod
    def _delta(self, chunk: Chunk, is_first: bool) -> Json: ...

    @abstractmethod
    def _choice(self, choice: Choice) -> Json: ...


class ChatFormatter(_OpenAiFormatter):
    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(self, model: str, include_usage: bool, shows_reasoning: bool) -> None:
        super().__init__(model, include_usage)
        self._shows_reasoning = shows_reasoning

    def _delta(self, chunk: Chunk, is_first: bool) -> Json:
        delta: Json = {"role": "assistant", "content": ""} if is_first else {}
        if chunk.text:
            delta["content"] = chunk.text
        if chunk.reasoning and self._shows_reasoning:
            delta |= _reasoning(chunk.reasoning)
        if chunk.tool_calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in chunk.tool_calls]
        logprobs = _chat_logprobs(chunk.logprobs)
        return {"index": chunk.choice, "delta": delta, "logprobs": logprobs} | _ending(chunk)

    def _choice(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning and self._shows_reasoning:
            message |= _reasoning(choice.reasoning)
        if choice.tool_calls:
            message |= {"content": choice.text or None, "tool_calls": [_call(call) for call in choice.tool_calls]}
        logprobs = _chat_logprobs(choice.logprobs)
        return {"index": choice.index, "message": message, "logprobs": logprobs} | _ending(choice)


class CompletionFormatter(_OpenAiFormatter):
    id_prefix, chunk_object, whole_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, body: CompletionBody, echoes: list[Echo]) -> None:
        """`echoes` has one for each prompt, or is empty."""
        super().__init__(model, body.stream_options.include_usage)
        self._body = body
        self._echoes = echoes
        self._echoed = Counter[int]()  # prompt tokens, by choice
        self._offsets: dict[int, TextOffset] = {}
        self._scored: dict[int, list[Collection[TokenLogprobs]]] = defaultdict(list)  # of a whole answer, by prompt

    @property
    def _choices_per_prompt(self) -> int:
        return int(self._body.n or 1)  # checked by the time that there is an answer

    def format_chunk(self, chunk: Chunk) -> bytes:
        if not chunk.prompt_logprobs:
            return super().format_chunk(self._as_asked(chunk))
        # They come once, under the prompt's first choice, and every choice echoes them.
        entries, choices = list(chunk.prompt_logprobs), range(chunk.choice, chunk.choice + self._choices_per_prompt)
        copies = (replace(chunk, choice=choice, prompt_logprobs=entries) for choice in choices)
        return b"".join(map(super().format_chunk, copies))

    def format_whole(self, chunks: list[Chunk]) -> Json:
        for chunk in chunks:
            if chunk.prompt_logprobs:
                self._scored[chunk.choice // self._choices_per_prompt].append(chunk.prompt_logprobs)
        return super().format_whole([self._as_asked(chunk) for chunk in chunks])

    def _as_asked(self, chunk: Chunk) -> Chunk:
        """Returns the chunk, less its token if the request was for none."""
        if not self._body.prompt_only:
            return chunk
        usage = chunk.usage and replace(chunk.usage, completion_tokens=0, total_tokens=chunk.usage.prompt_tokens)
        return Chunk(
            chunk.request_id, chunk.choice, "", [], [], "length", usage, chunk.timings, priority=chunk.priority
        )

    def _delta(self, chunk: Chunk, is_first: bool) -> Json:
        return self._part(chunk.choice, chunk, is_first, chunk.prompt_logprobs)

    def _choice(self, choice: Choice) -> Json:
        scored = self._scored[choice.index // self._choices_per_prompt]
        part = self._part(choice.index, choice, is_first=True, scored=chain(*scored))
        if part["logprobs"]:  # the JSON encoder holds the GIL throughout a list, but not a generator
            part["logprobs"]["top_logprobs"] = (each for each in part["logprobs"]["top_logprobs"])
        if (alternatives := self._body.prompt_logprobs) is not None:
            part["prompt_logprobs"] = _vllm_prompt_logprobs(chain(*scored), alternatives)
        return part

    def _part(self, index: int, part: Chunk | Choice, is_first: bool, scored: Iterable[TokenLogprobs]) -> Json:
        """Returns a choice's next part: the echo of the prompt's first token and of those `scored`, then `part`."""
        logprobs, echoed, answer_start = _LegacyLogprobs(self._body.logprobs or 0), "", 0
        if self._echoes:
            echo, start = self._echoes[index // self._choices_per_prompt], self._echoed[index]
            if echo.first_token:
                if is_first:
                    logprobs.add_first(echo.first_token)
                for position, entry in enumerate(scored, start + is_first):
                    logprobs.add(entry, echo.bounds[position])
            end = self._echoed[index] = start + (len(logprobs.tokens) or is_first)
            echoed, answer_start = echo.text[echo.bounds[start] : echo.bounds[end]], len(echo.text)
        if part.logprobs and index not in self._offsets:
            self._offsets[index] = TextOffset(answer_start)
        for entry in part.logprobs:
            logprobs.add(entry, self._offsets[index].advance(entry.chosen.utf8))
        return {"index": index, "text": echoed + part.text, "logprobs": logprobs.as_json()} | _ending(part)


class _LegacyLogprobs:
    """Log probabilities in the shape of a text completion's, which has one list for each field."""

    def __init__(self, alternatives: int) -> None:
        self.tokens: list[str] = []
        self._alternatives = alternatives
        self._chosen: list[float | None] = []
        self._top: list[dict[str, float] | None] = []
        self._offsets: list[int] = []

    def add_first(self, token: Logprob) -> None:
        self.tokens, self._chosen, self._top, self._offsets = [_legacy_name(token)], [None], [None], [0]

    def add(self, entry: TokenLogprobs, offset: int) -> None:
        self.tokens.append(_legacy_name(entry.chosen))
        self._chosen.append(entry.chosen.logprob)
        top: dict[str, float] = {}
        for each in (*entry.top[: self._alternatives], entry.chosen):
            top.setdefault(_legacy_name(each), each.logprob)  # of two tokens that read the same, the likelier
        self._top.append(top)
        self._offsets.append(offset)

    def as_json(self) -> Json | None:
        lists = {"token_logprobs": self._chosen, "top_logprobs": self._top, "text_offset": self._offsets}
        return {"tokens": self.tokens} | lists if self.tokens else None


def _vllm_prompt_logprobs(entries: Iterable[TokenLogprobs], alternatives: int) -> Iterator[Json | None]:
    """Yields vLLM's shape. The prompt's own token comes first, and has a rank only if it is among the alternatives."""
    yield None
    for entry in entries:
        ranked = [(None, entry.chosen), *enumerate(entry.top[:alternatives], 1)]
        yield {
            str(each.token_id): {"logprob": each.logprob, "rank": rank, "decoded_token": each.text}
            for rank, each in ranked
        }


def _ending(part: Chunk | Choice) -> Json:
    """Returns `finish_reason`, and once there is one, vLLM's `stop_reason`: the stop string that matched, if any."""
    if not part.finish_reason:
        return {"finish_reason": None}
    return {"finish_reason": part.finish_reason, "stop_reason": part.stop_string or None}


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
