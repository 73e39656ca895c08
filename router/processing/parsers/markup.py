"""A model's way of marking its thinking, text and tool calls, as data.

Markers are plain strings, as the model writes them, with holes such as `«name»` for what varies.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

NAME, ID, INDEX, KEY, TYPE = "«name»", "«id»", "«index»", "«key»", "«type»"
BARE_KEY, REST = "«barekey»", "«rest»"
"""A key with no markers around it, and whatever else a model puts in a header. The second is never enforced."""
HOLE = re.compile("(«[a-z]+»)")
ITEM_KEY = "item"
MOST_NESTED = 32
_TAG = r"<[^<>\n]+>|\[/?[A-Z_ ]{3,}\]"
_ATOM = re.compile(rf"{_TAG}|{HOLE.pattern}|\w+|.", re.DOTALL)


def atoms(marker: str) -> list[str]:
    """Splits a marker into tags, holes, words and single characters. Markers are only ever cut between these."""
    return [match[0] for match in _ATOM.finditer(marker)]


def tags(marker: str) -> list[str]:
    return re.findall(_TAG, marker)


def can_follow_text(marker: str) -> bool:
    """Whether a marker starts with a tag. Any other could be ordinary text, and counts only where a part starts."""
    marker = marker.lstrip()
    return not marker.startswith(NAME) and bool(tags("".join(atoms(marker)[:2])))


def json_type(value: Any) -> str:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


class Wrap(NamedTuple):
    open: str = ""
    close: str = ""


@dataclass(frozen=True, slots=True)
class Parameters:
    """How a call's arguments are written one by one, as in `<parameter=«key»>7</parameter>` or `«key»=7`."""

    string: Wrap
    other: Wrap
    """Around a value that is not a string. If it equals `string`, only the tool's schema tells `7` from `"7"`."""
    separator: str = ""
    escapes: bool = False
    """Whether strings have backslash escapes."""
    nesting: Literal["json", "braces", "tags"] = "json"
    """An object or array is JSON, or has members written like these parameters, between brackets or without."""
    sorts_keys: bool = False
    verbatim: Wrap = Wrap()  # noqa: RUF009
    """What may be around a string that has markup in it, inside `string`."""

    @property
    def is_inline(self) -> bool:
        """Whether a value that is not a string has no closing marker, as in a program's source."""
        return not self.other.close.strip()

    def write(self, arguments: Mapping[str, Any]) -> str:
        """Returns arguments as the model would write them, with objects and arrays as JSON."""
        return self.separator.join(self._write_one(key, value) for key, value in arguments.items())

    def _write_one(self, key: str, value: Any) -> str:
        wrap, text = self.other, json.dumps(value, ensure_ascii=False)
        if isinstance(value, str):
            wrap, text = self.string, self.spell(value)
        opening, closing = (marker.replace(TYPE, json_type(value)).replace(KEY, key) for marker in wrap)
        return opening + text + closing

    def spell(self, text: str) -> str:
        """Returns a string as it is written between its markers."""
        if not self.escapes:
            return text
        escaped = json.dumps(text, ensure_ascii=False)[1:-1]
        return escaped.replace('\\"', '"').replace("'", "\\'") if self.string.close == "'" else escaped


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are written as: section.open, head, arguments, tail, separator, head, arguments, tail, section.close."""

    heads: tuple[str, ...]
    """The forms in which the model names a tool, the usual one first."""
    tail: str = ""
    separator: str | None = ""
    """None if a turn has one call at most."""
    section: Wrap = Wrap()  # noqa: RUF009
    parameters: Parameters | None = None
    """None if the arguments are one JSON object."""

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Returns the text for calls, each given as a name and its written arguments."""
        texts = (
            self.heads[0].replace(ID, f"call{index:05}").replace(INDEX, str(index)).replace(NAME, name)
            + arguments
            + self.tail.replace(ID, f"call{index:05}")
            for index, (name, arguments) in enumerate(calls)
        )
        return self.section.open + (self.separator or "").join(texts) + self.section.close

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return self.parameters.write(arguments) if self.parameters else json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class AnswerFormat:
    """An answer is a run of parts: thinking, text and calls."""

    thinking: Wrap | None = None
    text_opens: tuple[str, ...] = ()
    """What may start a part that is text, the usual one first."""
    text_close: str = ""
    """What follows the last text, short of the stop token."""
    part_break: str = ""
    """What stands between text and a further part."""
    calls: CallFormat | None = None
    other_opens: tuple[str, ...] = ()
    """What starts a part that is not for the client, such as a call of a built-in tool. It counts as thinking."""

    def markers(self) -> Iterator[str]:
        def strings_in(value: object) -> Iterator[str]:
            if isinstance(value, str):
                yield value
            elif isinstance(value, tuple):
                for each in value:
                    yield from strings_in(each)

        return strings_in(astuple(self))


class Start(Enum):
    """Where in its answer the prompt leaves the model."""

    MAY_THINK = auto()
    THINKING = auto()
    AFTER_THINKING = auto()
    IN_TEXT = auto()


@dataclass(frozen=True, slots=True)
class Markup:
    """What there is to parse in one request's answer."""

    format: AnswerFormat = AnswerFormat()
    start: Start = Start.IN_TEXT
    tools: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """The schema of each tool that may be called."""
    hidden_markers: Mapping[int, str] = field(default_factory=dict)
    """The special tokens in the format's markers, by id. The detokenizer leaves these out."""
    enforced: bool = False
    """Whether a grammar holds the answer to the format. Then nothing is taken for a mistake of the model's."""
    thinking_budget: int | None = None
    thinking_end: tuple[int, ...] = ()
    """The tokens that are written for the model when it has thought for `thinking_budget` tokens."""
    response_template: Any = None
    """The checkpoint's, if that is to be read in the place of `format`."""
    prompt_ending: str = ""
    """The text that a response template reads first."""
