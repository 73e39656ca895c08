"""Rewrites a client's JSON schema into one that llguidance can enforce."""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from router.processing.grammars.patterns import plain_patterns

Schema = dict[str, Any]

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties", "propertyNames")
_SCHEMA_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_SCHEMA_MAPS = ("properties", "patternProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_KEPT = {*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, *_COUNTS, *_BOUNDS}
_KEPT |= {"$ref", "type", "const", "enum", "required", "pattern", "format", "multipleOf"}
_ADD_PROPERTIES = {"then", "else", "dependentSchemas", "dependencies"}

_TYPE_NAMES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
}
_LARGEST, _SMALLEST = 2**63 - 1024, 1e-30  # of the bounds that llguidance takes
_MOST = {"maxItems": 4096, "maxProperties": 4096, "maxLength": 2**31}  # it writes a rule for each item
_MOST_STEP_DIGITS = 9
_MOST_LISTED = 512
_MOST_ALTERNATIVES = 16

_OWN_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_USUAL_TIME = r"^[^:t]*:\d\d:[0-5][^z]*$"  # no leap second, and T and Z in capitals
_BASE64 = "^(?:{0}{{4}})*(?:{0}{{2}}==|{0}{{3}}=)?$"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_UUID = "^{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-[89abAB]{0}{{3}}-{0}{{12}}$"
# For formats that llguidance does not know, or reads more widely than pydantic and zod do.
_FORMAT_PATTERNS = {
    "date-time": _USUAL_TIME,
    "time": _USUAL_TIME,
    "email": r"^[\w.'+-]*[\w+-]@[^@]+\.[A-Za-z]{2,}$",
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "fraction": r"^-?\d+(?:/[1-9]\d*)?$",
    **dict.fromkeys(("ipv4network", "ipv4interface"), rf"^{_IPV4}(?:/(?:3[0-2]|[12]?\d))?$"),
    **{f"uuid{version}": _UUID.format("[0-9a-fA-F]", version) for version in range(1, 9)},
}
_ANY_UUID = _UUID.format("[0-9a-fA-F]", "[1-8]")


def enforceable(given: Schema) -> Schema:
    """Returns a copy of the schema that llguidance compiles, with as much of its constraint as it can enforce.

    Each reference in it is to an entry of the root's `$defs`. A malformed part is left for llguidance to report.
    """
    return _Rewriter(given).run()


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._written: list[Schema] = []
        self._definitions: dict[str, Any] = {}
        self._may_close = True
        everything = list(_objects(root))
        self._by_id = {
            each[key]: each for each in everything for key in ("id", "$id") if isinstance(each.get(key), str)
        }
        self._by_id |= {f"#{each['$anchor']}": each for each in everything if isinstance(each.get("$anchor"), str)}
        targets = (self._target(each.get("$ref")) for each in everything)
        self._targets = {id(each): each for each in targets if each is not None}
        self._names = {key: f"d{number}" for number, key in enumerate(self._targets)}
        tags = (each["discriminator"] for each in everything if isinstance(each.get("discriminator"), dict))
        self._tags = {str(each.get("propertyName")) for each in tags}

    def run(self) -> Schema:
        top = self._root
        if top.keys() & _KEPT <= {"$ref", "type"} and isinstance(target := self._target(top.get("$ref")), dict):
            top = {key: top[key] for key in ("type",) if key in top} | target  # so that its properties are in view
        schema = self._rewrite(top)
        for key, target in self._targets.items():
            self._definitions[self._names[key]] = self._rewrite(target) if isinstance(target, dict) else target
        for each in self._written:
            _close(each, self._may_close)
        own = {key: self._root[key] for key in ("x-guidance",) if key in self._root}
        return schema | own | ({"$defs": self._definitions} if self._definitions else {})

    def _target(self, reference: Any) -> Schema | bool | None:
        if not isinstance(reference, str):
            return None
        if reference in self._by_id and not reference.startswith("#/"):
            return self._by_id[reference]
        base, _, pointer = reference.partition("#")
        found = follow_pointer(self._by_id.get(base) if base else self._root, pointer)
        return found if isinstance(found, dict | bool) and pointer[:1] in ("", "/") else None

    def _inner(self, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if id(given) in self._names:  # written once, however many references lead into it
            return {"$ref": f"#/$defs/{self._names[id(given)]}"}
        return self._rewrite(given)

    def _rewrite(self, given: Schema) -> Schema:
        if given.get("not") in ({}, True):
            return {"enum": []}
        schema = {key: value for key, value in given.items() if key in _KEPT and (value is not None or key == "const")}
        _mend(schema)
        for key, value in schema.items():
            if key in _SCHEMA_LISTS and isinstance(value, list):
                schema[key] = [self._inner(each) for each in value]
            elif key in _SCHEMA_MAPS and isinstance(value, dict):
                schema[key] = {name: self._property(each) for name, each in value.items()}
            elif key in _ONE_SCHEMA:
                schema[key] = self._inner(value)
        if isinstance(target := self._target(schema.get("$ref")), dict | bool):
            schema["$ref"] = f"#/$defs/{self._names[id(target)]}"
            if isinstance(target, dict) and target.get("type") == schema.get("type"):
                schema.pop("type", None)  # a recursive reference may have nothing beside it
        if "oneOf" in schema:  # llguidance takes it only if it can prove that no two options overlap
            _add(schema, "anyOf", schema.pop("oneOf"))
        if schema.keys() == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
            schema = schema["allOf"][0] if isinstance(schema["allOf"][0], dict) else schema
        else:
            self._rewrite_object(schema, given)
            _rewrite_string(schema, given)
            _rewrite_number(schema)
            self._written.append(schema)
        return {"anyOf": [schema, {"type": "null"}]} if given.get("nullable") is True else schema

    def _property(self, given: Any) -> Any:
        return {} if given is True else {"enum": []} if given is False else self._inner(given)

    def _rewrite_object(self, schema: Schema, given: Schema) -> None:
        if schema.pop("propertyNames", None) and not schema.keys() & _SCHEMA_MAPS:
            self._limit_keys(schema, given["propertyNames"])
        if isinstance(by_pattern := schema.get("patternProperties"), dict):
            schema["patternProperties"] = {plain_patterns(key)[0]: value for key, value in by_pattern.items()}
        named, required = schema.get("properties", {}), schema.get("required", [])
        if isinstance(named, dict) and isinstance(required, list):
            optional = named.keys() - map(str, required)
            # pydantic reads a union's tag to choose a model, even where that model gives the tag a default.
            tags = [key for key in sorted(optional & self._tags) if _is_constant(named[key])]
            if tags:
                schema["required"] = required + tags
            if optional:  # llguidance cannot count these
                schema.pop("maxProperties", None)
                if schema.pop("minProperties", None) and len(optional) <= _MOST_ALTERNATIVES and not required:
                    schema.setdefault("additionalProperties", False)
                    _add(schema, "anyOf", [{"required": [key]} for key in named])
        shape, references = {"properties", "required"}, {"$ref", "anyOf"}
        parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
        combined = any(isinstance(part, dict) and part.keys() & (shape | references) for part in parts)
        if combined or given.keys() & _ADD_PROPERTIES or (schema.keys() & shape and schema.keys() & references):
            self._may_close = False  # one object is described in several places, and none of them has all its keys

    def _limit_keys(self, schema: Schema, keys: Any) -> None:
        """Says what `propertyNames` does with `properties` or `patternProperties`."""
        keys = (self._target(keys.get("$ref")) or keys) if isinstance(keys, dict) else None
        if not isinstance(keys, dict):
            return
        value = schema.get("additionalProperties", {})
        names = [keys["const"]] if "const" in keys else keys.get("enum")
        pattern = keys.get("pattern") or (_ANY_UUID if keys.get("format") == "uuid" else None)
        if isinstance(names, list) and len(names) <= _MOST_LISTED:
            self._definitions[name := f"v{len(self._definitions)}"] = value
            schema["properties"] = {str(each): {"$ref": f"#/$defs/{name}"} for each in names}
        elif isinstance(pattern, str):
            schema["patternProperties"] = {pattern: value}
        else:
            return
        schema["additionalProperties"] = False


def follow_pointer(target: Any, pointer: str) -> Any:
    """Returns what the JSON pointer in a reference's fragment names, or None."""
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _objects(root: Any) -> Iterator[Schema]:
    waiting = [root]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _is_constant(schema: Any) -> bool:
    return isinstance(schema, dict) and bool(schema.keys() & {"const", "enum"})


def _add(schema: Schema, key: str, value: Any) -> None:
    """Adds a constraint, beside any that the schema has under that key."""
    if key not in schema:
        schema[key] = value
    elif isinstance(parts := schema.setdefault("allOf", []), list):
        parts.append({key: value})


def _mend(schema: Schema) -> None:
    """Corrects what other dialects and hand-written schemas say in their own way."""
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = _TYPE_NAMES.get(kind, kind.lower())
    for key, asks_nothing in (("type", ("any", "")), ("required", (True, False)), ("properties", ([],))):
        if schema.get(key) in asks_nothing:
            del schema[key]
    for key in _COUNTS:
        if isinstance(count := schema.get(key), int | float):
            schema[key] = int(count)
            if count > _MOST.get(key, math.inf):
                del schema[key]


def _rewrite_string(schema: Schema, given: Schema) -> None:
    pattern, name = schema.get("pattern"), str(schema.pop("format", given.get("contentEncoding")))
    if name in _OWN_FORMATS:
        schema["format"] = name
    elif name == "ipvanyaddress":
        _add(schema, "anyOf", [{"format": "ipv4"}, {"format": "ipv6"}])
    if isinstance(pattern, str):
        schema["pattern"], *conditions = plain_patterns(pattern)
        for each in conditions:
            _add(schema, "pattern", each)
    elif name in _FORMAT_PATTERNS:
        _add(schema, "pattern", _FORMAT_PATTERNS[name])


def _rewrite_number(schema: Schema) -> None:
    for key, side in _BOUNDS.items():
        bound: Any = schema.get(key)
        if type(bound) not in (int, float):
            continue
        if abs(bound) > _LARGEST and schema.get("type") == "integer" and bound * side > 0:
            schema[key] = _LARGEST * side
        elif abs(bound) > _LARGEST:
            del schema[key]
        elif 0 < abs(bound) < _SMALLEST:
            schema[key] = math.copysign(_SMALLEST, bound)
    if type(schema.get("multipleOf")) in (int, float) and schema["multipleOf"] > 0:
        _rewrite_multiples(schema)


def _rewrite_multiples(schema: Schema) -> None:
    """Allows the negative multiples that a schema's bounds ask for, since llguidance writes only the others."""
    step = Decimal(str(schema["multipleOf"]))
    low, high = (_bound(schema, side) for side in (-1, 1))
    if len(f"{step:f}".replace(".", "").lstrip("0")) > _MOST_STEP_DIGITS or step.adjusted() < -_MOST_STEP_DIGITS:
        del schema["multipleOf"]
    elif low is not None and high is not None and low < 0 and (high - low) / step <= _MOST_LISTED:
        del schema["multipleOf"]
        multiples = (step * each for each in range(math.ceil(low / step), math.floor(high / step) + 1))
        _add(schema, "enum", [int(each) if each == int(each) else float(each) for each in multiples])
    elif (low is not None and low < 0) or (high is not None and high <= 0):
        _add(schema, "anyOf", [{"multipleOf": schema.pop("multipleOf"), "minimum": 0}, {"exclusiveMaximum": 0}])


def _bound(schema: Schema, side: int) -> Decimal | None:
    given = (schema.get(key) for key in _BOUNDS if _BOUNDS[key] == side)
    return next((Decimal(str(each)) for each in given if type(each) in (int, float)), None)


def _close(schema: Schema, may_close: bool) -> None:
    """Forbids undeclared keys where that is safe. The model never sees the schema, so it would invent keys."""
    named, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(named, dict) and isinstance(required, list) and schema.keys() & _SCHEMA_MAPS):
        return
    needs_more = "minProperties" in schema and "patternProperties" not in schema
    if may_close and not needs_more and all(str(key) in named for key in required):
        schema.setdefault("additionalProperties", False)
    if schema.get("additionalProperties") is False and "properties" in schema:
        schema["properties"] = {key: each for key, each in named.items() if each != {"enum": []} or key in required}
