"""Enforces a tool's schema on arguments that are written one by one, and not as JSON."""

import json
import re
from itertools import product
from typing import Any

from kvbaton_core.errors import invalid
from router.processing.grammars.lark import ANY, Rules, as_regex, one_of
from router.processing.grammars.schema_types import MORE_PATTERNS, SchemaNode, types_in
from router.processing.grammars.schemas import Schema
from router.processing.parsers.markup import ITEM_KEY, KEY, MOST_NESTED, TYPE, Parameters, json_type

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_COUNTED_ITEMS = 256
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # as in JavaScript, whose patterns schemas have
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(\d+W|\d+D|(\d+D)?T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S))",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}",
}


class ParameterGrammar:
    """Builds the rules for one tool."""

    def __init__(self, rules: Rules, form: Parameters, schema: Schema) -> None:
        self._rules = rules
        self._form = form
        self._root = schema
        self._containers: dict[str, str] = {}
        self._depth = 0

    def arguments(self) -> str:
        return one_of([self._members(branch) for branch in SchemaNode.of(self._root).branches()])

    def _members(self, schema: Schema) -> str:
        """Returns the properties in order, each optional unless it is required, and then any others allowed."""
        rules, separator = self._rules, self._rules.literal(self._form.separator)
        named, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(named, dict) or not isinstance(required, list):
            raise invalid(f"{rules.source} cannot be enforced: properties must be an object, and required a list")
        others = schema.get("additionalProperties", True)
        keys = list(dict.fromkeys([*named, *map(str, required)]))
        first = later = ""  # what may follow, if nothing has been written yet and if something has
        if others is not False:
            other = rules.rule(self._parameter(KEY, others))
            later = f"({separator} {other})*"
            first = f"({other} {later})?"
        for key in reversed(sorted(keys) if self._form.sorts_keys else keys):
            if (described := named.get(key, others)) is False:
                continue
            member = rules.rule(self._parameter(key, described))
            if key in required:
                first, later = rules.rule(f"{member} {later}"), rules.rule(f"{separator} {member} {later}")
            else:
                first = rules.rule(one_of([f"{member} {later}", first]))
                later = rules.rule(f"({separator} {member})? {later}")
        return first

    def _parameter(self, key: str | None, schema: Any) -> str:
        """Returns one parameter with its markers. With no key, it is an item between brackets."""
        options = []
        for branch in SchemaNode(self._root, (schema,)).branches():
            values = [branch["const"]] if "const" in branch else branch.get("enum")
            if isinstance(values, list):
                options += [self._constant(key, value) for value in values]
            else:
                options += [self._typed(key, branch, kind) for kind in types_in(branch) or _ALL_TYPES]
        if not options:
            raise invalid(f"{self._rules.source} cannot be enforced: no value matches {key or 'its items'}")
        return one_of(options)

    def _markers(self, key: str | None, kind: str) -> tuple[str, str]:
        form = self._form
        opening, closing = form.string if kind == "string" else form.other
        if key is None:
            return opening.removeprefix(form.other.open), closing
        return opening.replace(TYPE, kind.replace("integer", "number")).replace(KEY, key), closing.replace(KEY, key)

    def _constant(self, key: str | None, value: Any) -> str:
        kind = json_type(value)
        if kind != "string":
            return self._typed(key, _only(value), kind)
        opening, closing = self._markers(key, kind)
        return self._rules.literal(opening + self._form.spell(value) + closing)

    def _typed(self, key: str | None, schema: Schema, kind: str) -> str:
        rules, (opening, closing) = self._rules, self._markers(key, kind)
        if kind == "string":
            return f"{rules.literal(opening)} {self._string(schema, closing)}"
        if kind == "null":
            value = '("null" | "None")' + "?" * (self._form.nesting == "tags")
        elif kind == "boolean":
            truths = [schema["const"]] if "const" in schema else [True, False]
            value = one_of([f'"{spell(truth)}"' for truth, spell in product(truths, (json.dumps, str))])
        elif kind in ("object", "array") and self._form.nesting != "json":
            value = self._container(schema, kind)
        else:
            value = rules.json(self._standalone(schema | {"type": kind}))
        return f"{rules.literal(opening)} {value} {rules.literal(closing)}"

    def _string(self, schema: Schema, closing: str) -> str:
        """Returns a string's text and its closing marker."""
        patterns = [schema.get("pattern"), *schema.get(MORE_PATTERNS, ())]
        limits = [_searching(pattern) for pattern in patterns if isinstance(pattern, str)]
        if isinstance(name := schema.get("format"), str) and name in _FORMATS:
            limits.append(_FORMATS[name].replace(r"\d", "[0-9]"))
        if "minLength" in schema or "maxLength" in schema:
            limits.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
        if self._form.escapes:  # the limits are on the text as it is meant, which an escape would change
            plain = rf"[^\\\n{as_regex(closing)}]"
            limits.append(f"{plain}*" if limits else rf"""({plain}|\\[\\'"nrt]|\\u[0-9a-f]{{4}})*""")
            return self._rules.rule(f"{_all_of(limits)} {json.dumps(closing)}", "TERMINAL")
        if self._form.is_inline and len(closing) == 1:  # with no escapes, what follows a quote tells if it is the end
            limits.append(f"([^{closing}]|{closing}[^{closing},)])*")
            return self._rules.rule(f"{_all_of(limits)} {json.dumps(closing)}", "TERMINAL")
        return self._rules.text_until(closing, _all_of(limits) if limits else "")

    def _container(self, schema: Schema, kind: str) -> str:
        """Returns an object or array whose members are written like parameters. Its schema may refer to itself."""
        identity = json.dumps([kind, schema])
        if identity not in self._containers:
            if self._depth == MOST_NESTED:
                raise invalid(f"{self._rules.source} cannot be enforced: it is nested over {MOST_NESTED} levels deep")
            self._containers[identity] = name = self._rules.new_name()
            self._depth += 1
            inside, brackets = (self._members(schema), "{}") if kind == "object" else (self._items(schema), "[]")
            self._depth -= 1
            in_brackets = self._form.nesting == "braces"
            self._rules.define(name, f'"{brackets[0]}" {inside} "{brackets[1]}"' if in_brackets else one_of([inside]))
        return self._containers[identity]

    def _items(self, schema: Schema) -> str:
        rules, key = self._rules, ITEM_KEY if self._form.nesting == "tags" else None
        separator, leading = rules.literal(self._form.separator), schema.get("prefixItems", schema.get("items"))
        if leading and isinstance(leading, list):
            return f" {separator} ".join(self._parameter(key, each) for each in leading)
        least, most = schema.get("minItems", 0), schema.get("maxItems", _MOST_COUNTED_ITEMS + 1)
        if not all(isinstance(count, int) for count in (least, most)) or least > _MOST_COUNTED_ITEMS:
            raise invalid(f"{rules.source} cannot be enforced: minItems must be a number up to {_MOST_COUNTED_ITEMS}")
        if most == 0 or schema.get("items") is False:
            return ""
        item = rules.rule(self._parameter(key, schema.get("items", True)))
        count = f"{{{max(0, least - 1)},{most - 1 if most <= _MOST_COUNTED_ITEMS else ''}}}"
        further = f"({separator} {item}){count}" if most > 1 else ""
        return f"({item} {further})" + "?" * (not least)

    def _standalone(self, schema: Schema) -> Schema:
        """Returns a part of the tool's schema with the definitions that it refers to, directly or through others."""
        definitions, used, unread = self._root.get("$defs", {}), {}, [schema]
        while unread:
            for name in re.findall(r'"\$ref": "#/\$defs/(\w+)"', json.dumps(unread.pop())):
                if name in definitions and name not in used:
                    used[name] = definitions[name]
                    unread.append(used[name])
        return schema | {"$defs": used} if used else schema


def _only(value: Any) -> Schema:
    """Returns the schema that this value alone matches."""
    if isinstance(value, dict):
        properties = {key: {"const": each} for key, each in value.items()}
        return {"const": value, "properties": properties, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        return {"const": value, "maxItems": len(value)} | (
            {"prefixItems": [{"const": each} for each in value]} if value else {}
        )
    return {"const": value}


def _searching(pattern: str) -> str:
    """Returns the expression for the texts in which a schema's pattern finds a match."""
    flags = found[0] if (found := re.match(r"\(\?[a-z-]+\)", pattern)) else ""
    ascii_only = re.sub(r"\\.", lambda escape: _ASCII.get(escape[0], escape[0]), pattern.removeprefix(flags))
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in re.findall(r"\\.|\[\^?(?:\\.|\[[^]]*\]|[^]\\])*\]|.", ascii_only, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    return flags + "|".join(
        ANY * ("^" not in pieces) + "".join(each for each in pieces if each not in "^$") + ANY * ("$" not in pieces)
        for pieces in alternatives
    )


def _all_of(expressions: list[str]) -> str:
    def quoted(expression: str) -> str:
        return re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), expression)

    return f"({' & '.join(f'/{quoted(each)}/' for each in expressions)})"
