"""Reads a value that is written as JSON, as Python, or with bare keys and a marker for quotes, as Gemma does."""

import json
import re
from functools import cache
from typing import Any

import regex
from pydantic_core import from_json

from router.processing.parsers.scanner import Marker, Markers, Reader, Scanner, Sink

ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[^xu])"
_WORDS = {"True": "true", "False": "false", "None": "null"}


def copy_value(scanner: Scanner, sink: Sink, quote: str = "") -> Reader[None]:
    """Passes one value to `sink`, up to its closing bracket, or else up to the comma or bracket that follows it.

    Strings are between `"`, or between `quote` if one is given.
    """
    depth = 0
    while found := (yield from scanner.until(_punctuation(quote), sink)):
        mark = found.match[0]
        if not depth and mark in ",)]}":
            scanner.text = mark + scanner.text
            return
        sink(mark)
        if found.meaning == "quote":
            while inside := (yield from scanner.until(_string_end(mark), sink)):
                sink(inside.match[0])
                if inside.meaning == "quote":
                    break
        elif mark != ",":
            depth += 1 if mark in "([{" else -1
            if not depth:
                return


def parse_value(text: str, quote: str = "") -> Any:
    """Returns the value, or raises `ValueError`. `quote` is a marker around strings that have no escapes."""

    def as_json(token: re.Match[str]) -> str:
        if token["word"]:
            return _WORDS[token["word"]]
        if token["escaped"]:
            return f'"{json_escaped(token["escaped"][1:-1])}"'
        return json.dumps(token["key"] or token["raw"])

    return from_json(_tokens(quote).sub(as_json, text), allow_inf_nan=False)


def json_escaped(text: str) -> str:
    """Returns the inside of a JSON string for the inside of a Python or JSON one."""

    def convert(match: re.Match[str]) -> str:
        found = match[0]
        if len(found) == 4:
            return f"\\u00{found[2:]}"
        if len(found) == 6 or (len(found) == 2 and found[1] in '"\\/bfnrt'):
            return found
        return "'" if found == "\\'" else json.dumps(found, ensure_ascii=False)[1:-1]

    return re.sub(rf'{ESCAPE}|["\\\x00-\x1f]', convert, text)


@cache
def _punctuation(quote: str) -> Markers[str]:
    quotes = [(Marker.of(each), "quote") for each in dict.fromkeys([quote, '"']) if each]
    return Markers([*quotes, (Marker(regex.compile(r"[][(){},]"), "[](){},"), "bracket")])


@cache
def _string_end(quote: str) -> Markers[str]:
    escape = [(Marker(regex.compile(r"\\[\s\S]"), "\\"), "escape")] if len(quote) == 1 else []
    return Markers([(Marker.of(quote), "quote"), *escape])


@cache
def _tokens(quote: str) -> re.Pattern[str]:
    marker = re.escape(quote) if len(quote) > 1 else "(?!)"
    kinds = (
        rf"{marker}(?P<raw>.*?){marker}",
        r"""(?P<escaped>"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')""",
        r"""(?<=[{,])\s*+(?P<key>[^][{}<,:"']++)(?=:)""",
        r"\b(?P<word>True|False|None)\b",
    )
    return re.compile("|".join(kinds), re.DOTALL)
