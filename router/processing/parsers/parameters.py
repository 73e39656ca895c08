"""Turns arguments that are written one by one into JSON, as they come, with the types that the tool's schema gives."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

import regex

from router.processing.grammars.schema_types import SchemaNode
from router.processing.parsers.literals import ESCAPE, copy_value, json_escaped, parse_value
from router.processing.parsers.markup import (
    BARE_KEY,
    ITEM_KEY,
    KEY,
    MOST_NESTED,
    Parameters,
    Wrap,
    atoms,
    json_type,
    tags,
)
from router.processing.parsers.scanner import SPACE, Found, Marker, Markers, Reader, Scanner, Sink, pattern_of


class ParameterReader:
    """Reads one call's arguments. Strings are sent on as they are written, and other values when they are whole."""

    def __init__(self, form: Parameters, tail: str, enforced: bool, scanner: Scanner, emit: Sink) -> None:
        self._form = form
        self._markers = _compile(form, tail, enforced)
        self._scanner = scanner
        self._emit = emit
        self._unused_keys: set[str] = set()

    def read(self, schema: SchemaNode, brackets: str = "{}", depth: int = 0) -> Reader[None]:
        self._emit(brackets[0])
        count, self._unused_keys = 0, schema.keys()
        while found := (yield from self._next_parameter()):
            key, comma = found.match["key"].strip(), ", " if count else ""
            self._unused_keys.discard(key)
            self._emit(f"{comma}{_to_json(key)}: " if brackets == "{}" else comma)
            yield from self._value(found.meaning, schema.member(key) if brackets == "{}" else schema.item(count), depth)
            count += 1
        self._close(brackets[1])

    def _next_parameter(self) -> Reader[Found[Wrap] | None]:
        yield from self._scanner.skip_space()
        yield from self._scanner.skip(self._form.separator.strip())
        yield from self._scanner.skip_space()
        return (yield from self._scanner.match(self._markers.opens))

    def _value(self, wrap: Wrap, schema: SchemaNode, depth: int) -> Reader[None]:
        form, types = self._form, schema.types()
        marked_string = wrap == form.string != form.other
        marked_other = wrap != form.string
        yield from self._scanner.skip(wrap.open[len(wrap.open.rstrip()) :])
        if form.nesting == "tags" and depth < MOST_NESTED and (brackets := (yield from self._brackets(types))):
            yield from self.read(schema, brackets, depth + 1)
            yield from self._scanner.match(self._markers.ends[wrap])
        elif (yield from self._scanner.skip(form.verbatim.open)):
            yield from self._string(Wrap(close=form.verbatim.close + wrap.close))
        elif marked_string and ("string" in types or not types):
            yield from self._string(wrap)
        elif not marked_other and "string" in types and types <= {"string", "null"}:
            if "null" in types and (yield from self._scanner.match(self._markers.null)):
                self._emit("null")
            else:
                yield from self._string(wrap)
        else:
            yield from self._whole_value(wrap, schema, marked_other)

    def _brackets(self, types: frozenset[str]) -> Reader[str]:
        """Returns the brackets of the object or array whose members come next, or nothing for any other value."""
        if types and not types & {"object", "array"}:
            return ""
        member = yield from self._scanner.match(self._markers.opens, consume=False)
        if not member and (not types or types - {"object", "array"}):
            return ""
        looks_like_array = member is not None and member.match["key"] == ITEM_KEY and "object" not in types
        return "[]" if looks_like_array or ("array" in types and "object" not in types) else "{}"

    def _string(self, wrap: Wrap) -> Reader[None]:
        self._emit('"')
        if (yield from self._up_to_end(wrap, lambda text: self._emit(_to_json(text)[1:-1]), self._emit)):
            self._emit('"')
        else:
            self._close('"')

    def _whole_value(self, wrap: Wrap, schema: SchemaNode, marked_other: bool) -> Reader[None]:
        pieces: list[str] = []
        quote = self._form.string.close if self._form.is_inline else ""
        if marked_other and self._form.is_inline:
            yield from copy_value(self._scanner, pieces.append, quote)
        else:
            yield from self._up_to_end(wrap, pieces.append, pieces.append)
        text = "".join(pieces)
        is_listed = not marked_other and schema.lists(text)
        self._close(_to_json(text) if is_listed else _typed(text, schema.types(), quote, marked_other))

    def _up_to_end(self, wrap: Wrap, sink: Sink, escape_sink: Sink) -> Reader[bool]:
        """Reads a value's text, with its escapes as JSON has them. Returns whether it ended before the answer did."""
        while found := (yield from self._scanner.until(self._markers.ends[wrap], sink)):
            if found.meaning == "escape":
                escape_sink(json_escaped(found.match[0]))
            elif found.meaning == "end" or found.match["key"] in self._unused_keys:
                return True
            else:
                sink(found.match[0])
        return False

    def _close(self, text: str) -> None:
        """Sends the end of a value, unless the answer was cut off: half of a file to write must not look whole."""
        if not self._scanner.cut_off:
            self._emit(text)


def _typed(text: str, types: frozenset[str], quote: str, marked_other: bool) -> str:
    """Returns a value's JSON. It is a string, unless it reads as something else that the schema prefers."""
    try:
        value = parse_value(text, quote) if text.strip() or "null" not in types else None
        is_wanted = marked_other if isinstance(value, str) else json_type(value) in types or "string" not in types
        return _to_json(value if is_wanted else text)
    except ValueError:
        return _to_json(text)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


@dataclass(frozen=True, slots=True)
class _Markers:
    opens: Markers[Wrap]
    ends: dict[Wrap, Markers[str]]
    null: Markers[None]


@cache
def _compile(form: Parameters, tail: str, enforced: bool) -> _Markers:
    """Returns the patterns. A closing marker ends a value only if a parameter or the call's end follows it."""
    opens = {
        wrap: wrap.open.replace(KEY, BARE_KEY) if form.is_inline else wrap.open for wrap in (form.string, form.other)
    }
    following = [form.separator + opening for opening in opens.values()]
    following += [*atoms(tail.strip())[:1], *tags(tail), *([form.string.close] if form.nesting == "tags" else [])]
    follows = "|".join(map(pattern_of, following))

    def ends(close: str) -> Markers[str]:
        if form.escapes:
            return Markers([(Marker.of(close), "end"), (Marker(regex.compile(ESCAPE), "\\"), "escape")])
        space = close[: len(close) - len(close.lstrip())]
        padding, first = f"(?:{regex.escape(space)})?", space[:1] + close.lstrip()[:1]
        closed, closed_at_end = (
            regex.compile(f"{padding}{pattern_of(close)}(?={SPACE}(?:{after}))")
            for after in (follows, rf"{follows}|\Z")
        )
        entries = [(Marker(closed, first, closed_at_end), "end")]
        if len(tags(tail)) > 1 and space and not enforced:  # models sometimes forget to close a parameter
            for meaning, text in (("end", tail), ("next", form.string.open)):
                entries.append((Marker(regex.compile(f"{regex.escape(space)}(?={pattern_of(text)})"), first), meaning))
        return Markers(entries)

    verbatim = Wrap(close=form.verbatim.close + form.string.close)
    return _Markers(
        opens=Markers((Marker.of(opening), wrap) for wrap, opening in opens.items()),
        ends={wrap: ends(wrap.close) for wrap in (*opens, verbatim)},
        null=Markers([(Marker(regex.compile(f"(?:null|None){SPACE}{pattern_of(form.string.close)}"), "nN"), None)]),
    )
