"""Parses untrusted JSON. The parser holds the GIL, so its work is measured and bounded before it starts."""

import json
import re
from typing import Any

import numpy as np
from pydantic_core import from_json

from kvbaton_core.errors import invalid

MAX_DEPTH = 100
MAX_VALUES = 1_000_000
MAX_FIELDS = 250_000  # each costs many times what a number in a list does

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(b"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))

Json = dict[str, Any]
JsonObject = Json | str
"""An object, or JSON text that should hold one."""


def parse_object(data: bytes, what: str) -> dict[str, Any]:
    """Parses a JSON object. Half a character becomes U+FFFD. NaN and integers of thousands of digits are refused."""
    if len(data) > MAX_FIELDS or data.count(b"{") + data.count(b"[") > MAX_DEPTH:
        _check_shape(data, what)
    try:
        value = _parse(data)
    except ValueError as error:
        raise invalid(f"{what} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise invalid(f"{what} must be a JSON object")
    return value


def as_object(given: JsonObject, what: str) -> dict[str, Any]:
    return parse_object(given.encode(), what) if isinstance(given, str) else given


def to_text(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise invalid(f"{what} has a number too large for a float") from None


def _parse(data: bytes) -> Any:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        # Clients cut text at a count of bytes or of UTF-16 units. An escaped backslash starts no escape, so it hides
        # meanwhile as bytes that UTF-8 never has.
        hidden = data.decode(errors="replace").encode().replace(b"\\\\", b"\xff\xff")
        mended = _LONE_SURROGATE.sub(rb"\\ufffd", hidden).replace(b"\xff\xff", b"\\\\")
        return from_json(mended, allow_inf_nan=False)


def _check_shape(data: bytes, what: str) -> None:
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    opens = (outside_strings == ord("{")) | (outside_strings == ord("["))
    closes = (outside_strings == ord("}")) | (outside_strings == ord("]"))
    if np.count_nonzero(opens) + np.count_nonzero(outside_strings == ord(",")) > MAX_VALUES:
        raise invalid(f"{what} has more than the limit of {MAX_VALUES} JSON values")
    if np.count_nonzero(opens) + np.count_nonzero(outside_strings == ord(":")) > MAX_FIELDS:
        raise invalid(f"{what} has more than the limit of {MAX_FIELDS} fields, objects and arrays")
    steps = opens.view(np.int8) - closes.view(np.int8)
    if steps[steps != 0].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise invalid(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels")
