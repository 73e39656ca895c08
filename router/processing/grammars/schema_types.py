"""Looks up what a JSON schema allows at one place in a value, through its references and unions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from router.processing.grammars.schemas import Schema, follow_pointer
from router.processing.parsers.markup import json_type

MORE_PATTERNS = "x-more-patterns"
"""In a branch, the patterns of `allOf` that `pattern` has no room for."""
_MOST_BRANCHES = 4096
_UNIONS = ("anyOf", "oneOf")


@dataclass(frozen=True, slots=True)
class SchemaNode:
    """The schemas of which a value must match one. They may be malformed, and then say nothing."""

    root: Schema
    options: tuple[Any, ...]

    @classmethod
    def of(cls, root: Schema) -> "SchemaNode":
        return cls(root, (root,))

    def branches(self) -> Iterator[Schema]:
        """Yields the alternatives, with references followed and unions taken apart."""
        pending = list(reversed(self.options))
        for _ in range(_MOST_BRANCHES + len(pending)):  # references may form a loop
            if not pending:
                return
            if not isinstance(schema := pending.pop(), dict):
                yield from [] if schema is False else [{}]
                continue
            if isinstance(schema.get("$ref"), str):
                pending.append(_merged(schema, "$ref", [follow_pointer(self.root, schema["$ref"])]))
            elif isinstance(schema.get("allOf"), list):
                pending.append(_merged(schema, "allOf", schema["allOf"]))
            elif union := next((key for key in _UNIONS if isinstance(schema.get(key), list)), None):
                pending += [_merged(schema, union, [each]) for each in reversed(schema[union])]
            else:
                yield schema

    def types(self) -> frozenset[str]:
        """Returns the JSON types allowed, with integers as numbers, or none if any is."""
        found = [types_in(branch) for branch in self.branches()]
        names = {"number" if name == "integer" else name for names in found for name in names}
        return frozenset(names if all(found) else ())

    def keys(self) -> set[str]:
        return {
            key for branch in self.branches() if isinstance(named := branch.get("properties"), dict) for key in named
        }

    def lists(self, text: str) -> bool:
        """Whether this string is among the values that the schema lists."""
        listed = (branch.get("enum", [branch.get("const")]) for branch in self.branches())
        return any(isinstance(values, list) and text in values for values in listed)

    def member(self, key: str) -> "SchemaNode":
        objects = [branch for branch in self.branches() if isinstance(branch.get("properties"), dict)]
        named = [branch["properties"][key] for branch in objects if key in branch["properties"]]
        return SchemaNode(self.root, tuple(named) or self._under("additionalProperties"))

    def item(self, index: int) -> "SchemaNode":
        given = self._under("prefixItems") or self._under("items")
        options = (each[min(index, len(each) - 1)] if each and isinstance(each, list) else each for each in given)
        return SchemaNode(self.root, tuple(options))

    def _under(self, keyword: str) -> tuple[Any, ...]:
        return tuple(branch[keyword] for branch in self.branches() if keyword in branch)


def types_in(branch: Schema) -> list[str]:
    """Returns the types that one branch names or implies."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    named = branch.get("type") or ("object" if "properties" in branch else [])
    if isinstance(values, list):
        named = [json_type(value) for value in values]
    names = [name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)]
    return [*names, "null"] if names and branch.get("nullable") is True else names


def _merged(schema: Schema, keyword: str, parts: list[Any]) -> Schema:
    """Returns `schema` with `parts` in the place of `keyword`. Of two values for one keyword, the later stands."""
    merged = {key: value for key, value in schema.items() if key != keyword}
    for part in parts:
        for key, value in part.items() if isinstance(part, dict) else ():
            if key == "pattern" and key in merged:  # all of them hold
                merged[MORE_PATTERNS] = [*merged.get(MORE_PATTERNS, ()), merged[key]]
            both = key in ("properties", "required") and type(merged.get(key)) is type(value)
            if both and isinstance(value, dict | list):
                value = merged[key] | value if isinstance(value, dict) else merged[key] + value
            merged[key] = value
    return merged
