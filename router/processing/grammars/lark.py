"""Writes rules in llguidance's dialect of Lark, for markers that may be tokens of their own."""

import json
import re
from collections.abc import Mapping
from itertools import count

from kvbaton_core.errors import invalid
from router.processing.grammars.schemas import Schema
from router.processing.parsers.markup import HOLE, ID, INDEX, KEY, TYPE, atoms, tags

ANY = "(?s:.*)"
_MOST_CHARACTERS = 4 << 20
_EMPTY = '""'
# Given free rein over white space, a model can write it until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_HOLES = {ID: "[A-Za-z0-9_-]{1,40}", INDEX: "[0-9]{1,4}", KEY: r"[\p{L}\p{N}_$@.-]{1,64}", TYPE: "[a-z]{4,7}"}


class Rules:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` are the special tokens, which to llguidance are not text."""
        self.lines: list[str] = []
        self.sources: list[str] = []
        """What each line came from, to name in an error."""
        self.source = "the model's format"
        self._marker_ids = marker_ids
        longest_first = sorted(marker_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._size = 0
        self._numbers = count()
        self._names: dict[tuple[str, str], str] = {}

    def new_name(self, kind: str = "rule") -> str:
        return f"{kind}_{next(self._numbers)}"

    def define(self, name: str, body: str) -> str:
        self._size += len(body)
        if self._size > _MOST_CHARACTERS:
            raise invalid(f"{self.source} cannot be enforced: the grammar would take over {_MOST_CHARACTERS >> 20} MiB")
        self.lines.append(f"{name}: {body}")
        self.sources.append(self.source)
        return name

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Returns the name of a rule with this body, or with `kind` in capitals, of a terminal."""
        if (kind, body) not in self._names:
            self._names[kind, body] = name = self.new_name(kind)
            self.define(name + options, body)
        return self._names[kind, body]

    def json(self, schema: Schema) -> str:
        own = schema.get("x-guidance", {})
        return self.rule(
            f"%json {json.dumps(schema | {'x-guidance': _SPACING | own if isinstance(own, dict) else own})}"
        )

    def literal(self, marker: str) -> str:
        """Returns a marker as a sequence. Each atom is a lexeme, since the lexer never backs out of a longer one."""
        symbols = []
        for index, piece in enumerate(self._special.split(marker)):
            if index % 2:
                symbols.append(f"<[{self._marker_ids[piece]}]>")
            else:
                symbols += [f"/{as_regex(atom)}/" if HOLE.search(atom) else json.dumps(atom) for atom in atoms(piece)]
        return " ".join(symbols)

    def text_until(self, marker: str, text: str = "") -> str:
        """Returns free text and then `marker`. The text cannot hold the marker's start, up to its first tag.

        `text` is a terminal that the text must match.
        """
        marker = marker if text else marker.lstrip()  # the parser takes it without its white space too
        before, *special = self._special.split(marker, maxsplit=1)
        if special and not tags(before):
            free = f"{text or f'/{ANY}/'} /{as_regex(before)}/" if before else text or f"/{ANY}/"
            return f"{self.rule(free, 'TERMINAL')} {self.literal(''.join(special))}"
        first_tag = "".join(tags(marker)[:1])
        start = marker[: marker.index(first_tag) + len(first_tag)] if first_tag else marker
        rest = self.literal(marker.removeprefix(start))
        if not text:
            return f"{self.rule(f'/{ANY}{as_regex(start)}/', 'until', '[lazy]')} {rest}"
        without_marker = f"({text} & ~/{ANY}{as_regex(start.strip())}{ANY}/)"
        return f"{self.rule(f'{without_marker} /{as_regex(start)}/', 'TERMINAL')} {rest}"


def one_of(options: list[str]) -> str:
    return f"({' | '.join(option.strip() or _EMPTY for option in dict.fromkeys(options))})"


def as_regex(marker: str) -> str:
    def escape(text: str) -> str:
        return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)

    return "".join(_HOLES.get(piece) or escape(piece) for piece in HOLE.split(marker))
