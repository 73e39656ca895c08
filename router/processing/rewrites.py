"""Rewrites of a chat's messages, from which a `Dialect` picks those that its template needs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from kvbaton_core.errors import KvbatonError
from router.processing.chat import Message, PastCall
from router.processing.json_input import JsonObject, as_object
from router.processing.parsers.markup import CallFormat, Wrap

RESULT = Wrap("<tool_response>\n", "\n</tool_response>")
"""Around a tool's result that is given as the user's text."""
_MOST_REPAIRED = 1 << 20


def past_arguments(given: JsonObject) -> dict[str, Any]:
    """Returns an earlier call's arguments as an object, even if the model left them cut off or malformed."""
    try:
        return as_object(given or {}, "the arguments")
    except KvbatonError:
        assert isinstance(given, str)
    try:
        start = from_json(given[:_MOST_REPAIRED], allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        start = None
    return start if start and isinstance(start, dict) and len(given) <= _MOST_REPAIRED else {"arguments": given}


def with_ids(messages: list[Message], make_id: Callable[[PastCall, int], str]) -> list[Message]:
    """Gives each call an id, and each result the id and name of its call: the one that it names, or else the next."""
    linked: list[Message] = []
    unanswered: dict[str, list[PastCall]] = {}  # by the id that the client gave
    count = 0
    for message in messages:
        if message.tool_calls:
            calls = [replace(call, id=make_id(call, count + index)) for index, call in enumerate(message.tool_calls)]
            unanswered, count = {}, count + len(calls)
            for given, call in zip(message.tool_calls, calls, strict=True):
                unanswered.setdefault(given.id, []).append(call)
            message = replace(message, tool_calls=calls)
        elif message.role == "tool" and unanswered:
            given_id = message.tool_call_id if message.tool_call_id in unanswered else next(iter(unanswered))
            call = unanswered[given_id].pop(0)
            if not unanswered[given_id]:
                del unanswered[given_id]
            message = replace(message, tool_call_id=call.id, name=message.name or call.name)
        linked.append(message)
    return linked


def with_calls_as_text(message: Message, form: CallFormat) -> Message:
    if not message.tool_calls:
        return message
    calls = form.write(
        [(call.name, form.write_arguments(past_arguments(call.arguments))) for call in message.tool_calls]
    )
    return replace(message, content="\n".join(filter(None, [message.content, calls])), tool_calls=[])


def one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Yields the messages with each call in a turn of its own, just before its result."""
    waiting: dict[str, Message] = {}
    for message in messages:
        if message.role != "tool":
            yield from waiting.values()
            waiting = {}
        elif message.tool_call_id in waiting:
            yield waiting.pop(message.tool_call_id)
        if len(message.tool_calls) > 1:
            waiting = {call.id: Message("assistant", tool_calls=[call]) for call in message.tool_calls[1:]}
            message = replace(message, tool_calls=message.tool_calls[:1])
        yield message
    yield from waiting.values()


def results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Yields the messages with results in the order of their calls, since many templates show no ids."""
    places: dict[str, int] = {}
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        for message in sorted(run, key=lambda each: places.get(each.tool_call_id, len(places))) if are_results else run:
            places = places if are_results else {call.id: index for index, call in enumerate(message.tool_calls)}
            yield message


def is_empty(message: Message) -> bool:
    return message.role == "assistant" and not (message.content or message.tool_calls)


def text_beside_calls(message: Message) -> list[Message]:
    return [message]


def text_before_calls(message: Message) -> list[Message]:
    if not message.content.strip():
        return [replace(message, content="")]
    return [replace(message, tool_calls=[]), replace(message, content="", reasoning="")]


def text_in_thinking(message: Message) -> list[Message]:
    return [replace(message, content="", reasoning="\n\n".join(filter(None, [message.reasoning, message.content])))]


def joined(turn: list[Message]) -> Message:
    only_results = all(message.content.startswith(RESULT.open) for message in turn)
    content = ("\n" if only_results else "\n\n").join(message.content for message in turn if message.content)
    reasoning = "\n\n".join(message.reasoning for message in turn if message.reasoning)
    return replace(turn[0], content=content, reasoning=reasoning, tool_calls=turn[-1].tool_calls)
