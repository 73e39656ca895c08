"""Schemas as pydantic and zod write them compile, and what llguidance then allows is valid."""

import copy
import datetime
import enum
import fractions
import ipaddress
import itertools
import json
import pathlib
import random
import re
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from pydantic import BaseModel, Field, WithJsonSchema

from router.processing.grammars.schemas import enforceable

BYTES = LLTokenizer("byte")
# Written by zod 4.6's toJSONSchema and by zod-to-json-schema 3.25, for each of their targets.
ZOD = json.loads((pathlib.Path(__file__).parent / "data" / "zod_schemas.json").read_text())
ZOD_3_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
WEIGHTS = np.ones(256)
WEIGHTS[list(b'"]},@-/z')] = 30  # so that an answer ends


def matcher(schema):
    grammar = f"start: %json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
    compiled = LLMatcher(BYTES, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    assert not compiled.get_error()
    return compiled


def allows(compiled, value):
    state = compiled.deep_copy()
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return state.consume_tokens(list(text.encode())) and state.is_accepting()


def samples(schema, count=8):
    """Yields answers that a model which picks bytes at random gives under the schema."""
    start, rng = matcher(enforceable(schema)), random.Random(0)
    for _ in range(count):
        state, text = start.deep_copy(), bytearray()
        while not state.is_accepting():
            allowed = np.unpackbits(np.frombuffer(state.compute_bitmask(), np.uint8), count=256, bitorder="little")
            assert not state.get_error() and len(text) < 5000, text[:200]
            text += bytes(rng.choices(range(256), (allowed * WEIGHTS).tolist()))
            state.consume_token(text[-1])
        yield text.decode()


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", Field(discriminator="kind")]


def decimal_text(pattern, **limits):
    """A Decimal's string form as pydantic 2.12 describes it."""
    schema = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + pattern}
    return Annotated[Decimal, Field(**limits), WithJsonSchema(schema)]


PYDANTIC_TYPES = [
    decimal_text(r"\d*\.?\d*$"),
    decimal_text(r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)", max_digits=5, decimal_places=2),
    *(datetime.datetime, datetime.date, datetime.time, pathlib.Path, uuid.UUID, pydantic.UUID4, pydantic.UUID1),
    *(pydantic.IPvAnyAddress, ipaddress.IPv4Interface, pydantic.Base64Bytes, pydantic.SecretStr, bytes),
    Annotated[fractions.Fraction, WithJsonSchema({"type": "string", "format": "fraction"})],
    *(set[Colour], frozenset[bool], tuple[bool, Colour], tuple[()], Branch, list[Branch | None]),
    *(dict[Colour, bool], dict[Literal["a", "b"], Leaf], dict[uuid.UUID, bool]),
    dict[Annotated[str, Field(pattern="^[ab]{2}$")], bool],
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[int, Field(multiple_of=5, ge=-20, lt=0)],
    Annotated[float, Field(multiple_of=0.25, gt=-2, le=2)],
    Annotated[str, Field(pattern=re.compile(ZOD_3_EMAIL))],
    Annotated[list[bool], Field(max_length=2**53)],
]


@pytest.mark.parametrize("kind", PYDANTIC_TYPES, ids=lambda kind: str(kind)[:50])
def test_pydantic_accepts_the_answer(kind):
    model = pydantic.create_model("Answer", value=kind)
    for text in samples(model.model_json_schema(), 20):
        model.model_validate_json(text)


def test_answers_to_zods_schemas_are_valid():
    def pattern(validator, wanted, value, schema):  # `re` has no \p
        if isinstance(value, str) and not regex.search(wanted, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted}")

    def multiple_of(validator, step, value, schema):
        if Decimal(str(value)) % Decimal(str(step)):
            yield jsonschema.ValidationError(f"{value} is no multiple of {step}")

    for name, schema in ZOD.items():
        draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft4Validator)
        validator = jsonschema.validators.extend(draft, {"pattern": pattern, "multipleOf": multiple_of})(schema)
        if name.endswith(" never"):  # it is optional
            assert set(samples(schema)) == {"{}"}
            continue
        for value in map(json.loads, samples(schema, 4)):
            assert validator.is_valid(value) or ("openapi" in name and "null" in json.dumps(value)), name


def test_a_property_compiles_alone_with_the_roots_definitions():
    recursive = {"type": "object", "properties": {"next": {"$ref": "#"}, "up": {"$ref": "Node"}}, "$id": "Node"}
    for schema in [*ZOD.values(), Branch.model_json_schema() | {"type": "object"}, recursive]:
        before, rewritten = copy.deepcopy(schema), enforceable(schema)
        assert schema == before
        for each in rewritten["properties"].values():
            matcher(each | {"$defs": rewritten.get("$defs", {})})


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^(?!\.)(?!.*\.\.)[a1.]+(?<!\.)$",
        r"^(?=.*a)(?=.*\d)(?!.*\s).{3,}$",
        r"^(?!a1$|-|\.a)[\w-.]*(?<=a|11)$",
        r"^(?!\s*$).+",
        r"(?=.*a)(?=.*1).{3,}",
        r"^(?!$)a*1*$",
        r"\ba1\b",
        r"\A[[a]{,2}{\Z",
        r"(?i)^(?!A)[A-Z1]+$",
        r"^a$|^(?P<one>1)(?P=one)\1|-$",
    ],
)
def test_a_usual_look_around_is_enforced_exactly(pattern):
    compiled = matcher(enforceable({"type": "string", "pattern": pattern}))
    for length in range(4):
        for text in map("".join, itertools.product("a1.- {", repeat=length)):
            assert allows(compiled, text) == bool(regex.search(pattern, text)), text


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "string", "pattern": r"^([ab])-\1$"}, "a-a", "a-c"),
        ({"type": "string", "pattern": r"^a(?!b)[a-c](?<!c)\B[^]$"}, "aax", "adx"),
        ({"type": "string", "pattern": r"(^|,)a($|,)"}, "a,", "b"),
        ({"type": "string", "format": "colour", "maxLength": 2.0, "minLength": None}, "ab", "abc"),
        ({"type": "STRING", "nullable": True, "required": True}, None, 1),
        ({"type": "array", "uniqueItems": True, "contains": {"const": 1}, "items": {"type": "int"}}, [1], ["a"]),
        ({"oneOf": [{"type": "integer"}, {"type": "number", "maximum": 1}]}, 5, 5.5),
        ({"type": "number", "minimum": 5e-324, "maximum": 1e308}, 0.5, 0),
        ({"type": "integer", "multipleOf": 5, "minimum": -(10**6)}, -15, 7),
        ({"type": "number", "multipleOf": 1 / 3, "minimum": 0}, 1, -1),
        ({"$schema": "mine", "$id": "my schema", "type": "object", "properties": []}, {}, []),
        ({"properties": {"a": {}, "b": {}, "c": False}, "minProperties": 2, "type": "object"}, {"a": 1, "b": 1}, 1),
        ({"properties": {"a": {}, "b": {}}, "minProperties": 1}, {"b": 1}, {}),
        ({"properties": {"a": {"type": "null"}}, "if": {}, "then": {"required": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"properties": {"a": {"allOf": [{"$ref": "#"}], "title": "A"}}}, {"a": {"a": {}}}, {"a": {"b": 1}}),
        ({"$ref": "#/my%20types/a~1b/0", "my types": {"a/b": [{"const": 1}]}}, 1, 2),
        ({"items": {"$ref": "#one"}, "$defs": {"a": {"$anchor": "one", "const": 1}}}, [1], [2]),
        ({"properties": {"not": {"const": {"not": {}}}, "format": {}}}, {"not": {"not": {}}, "format": 1}, {"not": 1}),
    ],
)
def test_the_rest_of_a_loosened_schema_still_holds(schema, allowed, refused):
    compiled = matcher(enforceable(schema))
    assert (allows(compiled, allowed), allows(compiled, refused)) == (True, False)


KEYWORDS = [
    *("$ref", "$id", "type", "enum", "const", "not", "nullable", "required", "properties", "patternProperties"),
    *("propertyNames", "items", "allOf", "anyOf", "oneOf", "additionalProperties", "pattern", "format", "minimum"),
    *("maximum", "multipleOf", "maxItems", "minProperties", "discriminator"),
]
LEAVES = st.sampled_from(
    [None, True, False, 0, -1, 0.5, 10**400, 1e308, "#", "#/items/0", "integer", "(", r"^(?!a)\1["]
)
JSON = st.recursive(
    LEAVES, lambda each: st.lists(each, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), each), max_leaves=6
)


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from(KEYWORDS), JSON, max_size=8))
def test_any_object_is_rewritten_to_json_and_left_as_it_was(schema):
    before = copy.deepcopy(schema)
    assert isinstance(json.loads(json.dumps(enforceable(schema), allow_nan=False)), dict)
    assert schema == before
