"""Settings that are not single values. Each can be written as YAML in a file, or on one line in a flag or variable."""

import contextlib
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError
from pydantic_settings import NoDecode

from kvbaton_core.durations import parse_seconds


def field_name(key: str) -> str:
    """A key may be spelled as its flag is."""
    return key.lower().replace("-", "_")


def _as_arguments(given: object) -> object:
    if isinstance(given, str):
        with contextlib.suppress(yaml.YAMLError):
            given = yaml.safe_load(given)
    if not isinstance(given, dict):
        raise PydanticCustomError("mapping", "should be names with values, such as {max_num_seqs: 64}")
    return {field_name(str(name).lstrip("-")): value for name, value in given.items()}


def _as_seconds(given: object) -> object:
    if not isinstance(given, str):
        return given
    if (seconds := parse_seconds(given, default_unit="s")) is None:
        raise PydanticCustomError("time", "should be a time, such as 50ms or 2s")
    return seconds


def _as_words(given: object) -> list[str]:
    items = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(item, str | int) and not isinstance(item, bool) for item in items):
        raise PydanticCustomError("words", "should be a word, or a list of words")
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]


def _as_number(given: object) -> object:
    return int(given) if isinstance(given, str) and given.strip().isdecimal() else given


def _as_tenants(given: object) -> dict[str, str]:
    groups = given.items() if isinstance(given, dict) else [("", given)]
    tenants = [(key, str(tenant)) for tenant, keys in groups for key in _as_words(keys)]
    if not tenants and given not in ({}, []):  # such as a shell variable that was not set
        raise PydanticCustomError("keys", "should not be empty")
    if len(dict(tenants)) < len(set(tenants)):
        raise PydanticCustomError("keys", "should give each key to one tenant only")
    return dict(tenants)


VllmArguments = Annotated[dict[str, Any], NoDecode, BeforeValidator(_as_arguments)]
Seconds = Annotated[float, Field(ge=1e-6, le=1e7), BeforeValidator(_as_seconds)]
"""A number, or one with its unit, such as 50ms."""
WeightBits = Annotated[Literal[8], BeforeValidator(_as_number)]
KvBits = Annotated[Literal[16], BeforeValidator(_as_number)]
Words = Annotated[list[str], NoDecode, BeforeValidator(_as_words)]
ApiKeys = Annotated[dict[str, str], NoDecode, BeforeValidator(_as_tenants)]
"""Given as keys, or as tenants with their keys. Held as each key's tenant, which is empty for a key on its own."""
