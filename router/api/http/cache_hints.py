"""Reads the cache hints of OpenAI's and Anthropic's APIs. A hint changes no answer, so none is ever refused."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import ModelWrapValidatorHandler, model_validator

from kvbaton_core.durations import parse_seconds
from router.api.http.fields import Fields
from router.processing.json_input import Json

_SHORT_SECONDS = 300  # Anthropic's default, and the least that OpenAI's `in_memory` gives
_BREAKPOINT_SECONDS = 1800  # OpenAI's default
_LONGEST_TTL = 20  # characters
_PROMPT_FIELDS = ("system", "messages", "input", "tools")
# Not a tool's schema or a call's arguments, where a key of the same name is the client's data.
_INNER_FIELDS = ("content", "source", "output", "tool_calls", "function", "tools", "tool_references")


class CacheHints(Fields):
    """A request body that may have cache hints."""

    _keep_seconds: float = 0

    @model_validator(mode="wrap")
    @classmethod
    def _read_hints(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        body = validate(given)
        body._keep_seconds = max(_hinted_seconds(given), default=0)
        return body


def _hinted_seconds(body: Json) -> Iterator[float]:
    """Yields the time that each hint asks for."""
    options = body.get("prompt_cache_options")
    options = options if isinstance(options, dict) else {}
    request_ttl = _seconds(options.get("ttl"), _BREAKPOINT_SECONDS)
    if options.get("mode") != "explicit":  # which asks for nothing but the breakpoints
        if options:
            yield request_ttl
        if body.get("prompt_cache_key"):
            yield _SHORT_SECONDS
        if retention := body.get("prompt_cache_retention"):
            yield _seconds(retention, _SHORT_SECONDS)
    for part in (body, *_objects_in([body.get(name) for name in _PROMPT_FIELDS])):
        if isinstance(control := part.get("cache_control"), dict) and control.get("type") == "ephemeral":
            yield _seconds(control.get("ttl"), _SHORT_SECONDS)
        if isinstance(point := part.get("prompt_cache_breakpoint"), dict):
            yield _seconds(point.get("ttl"), request_ttl)


def _objects_in(value: Any) -> Iterator[Json]:
    """Yields each message, block and tool, nested ones included."""
    if isinstance(value, dict):
        yield value
        value = [value[name] for name in _INNER_FIELDS if name in value]
    if isinstance(value, list):
        for each in value:
            if isinstance(each, dict | list):
                yield from _objects_in(each)


def _seconds(ttl: Any, default: float) -> float:
    seconds = parse_seconds(ttl) if isinstance(ttl, str) and len(ttl) <= _LONGEST_TTL else None
    return default if seconds is None else seconds
