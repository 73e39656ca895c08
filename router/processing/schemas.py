"""Rewrites a client's JSON schema into one that llguidance can enforce."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]


def enforceable(given: Schema) -> Schema:
    """Returns a copy of the schema that llguidance compiles, with as much of its constraint as it can enforce."""
    schema: Schema = json.loads(json.dumps(given))
    _close_objects(list(_subschemas(schema)))
    return schema


def _close_objects(schemas: list[Schema]) -> None:
    """Forbids undeclared keys where that is safe. The model never sees the schema, so it would invent keys."""
    shape, references = {"properties", "required"}, {"$ref", "anyOf", "oneOf"}
    if any("allOf" in each or (each.keys() & shape and each.keys() & references) for each in schemas):
        return  # one object is described in several places, and none of them has all its keys
    for schema in schemas:
        named, required = schema.get("properties"), schema.get("required", [])
        needs_more = not isinstance(required, list) or schema.keys() & {"patternProperties", "minProperties"}
        if isinstance(named, dict) and not needs_more and all(str(key) in named for key in required):
            schema.setdefault("additionalProperties", False)


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _subschemas(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _subschemas(list(named.values()))
