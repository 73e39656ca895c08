"""Protobuf from outside. Two bytes of it can become eighty in memory, so its fields are counted before it is parsed."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from kvbaton_core.errors import invalid
from router.processing.json_input import MAX_FIELDS

M = TypeVar("M", bound=Message)

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LEAST_FIELD_BYTES = 2
_MOST_VARINT_BYTES = 10


def parse_message(data: bytes, kind: type[M]) -> M:
    try:
        could_have_too_many = len(data) > MAX_FIELDS * _LEAST_FIELD_BYTES
        if could_have_too_many and any(islice(_fields(memoryview(data), kind.DESCRIPTOR), MAX_FIELDS, None)):
            raise invalid(f"the request has more than the limit of {MAX_FIELDS} fields")
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"the request is not a valid {kind.DESCRIPTOR.full_name}, or its text is not UTF-8") from None


def _fields(data: memoryview, descriptor: Any) -> Iterator[bool]:
    """True for each field, those of inner messages included. A packed list is one field."""
    place = 0
    while place < len(data):
        tag, place = _varint(data, place)
        number, wire_type = divmod(tag, 8)
        yield True
        if wire_type == _VARINT:
            _, place = _varint(data, place)
        elif wire_type == _SIZED:
            size, place = _varint(data, place)
            field = descriptor.fields_by_number.get(number) if number < 2**29 else None
            if field and field.message_type:
                yield from _fields(data[place : place + size], field.message_type)
            place += size
        else:
            place += _FIXED_BYTES.get(wire_type, 0)


def _varint(data: memoryview, place: int) -> tuple[int, int]:
    """Its value, and the place after it."""
    value = 0
    for index, byte in enumerate(data[place : place + _MOST_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, place + index + 1
    raise DecodeError
