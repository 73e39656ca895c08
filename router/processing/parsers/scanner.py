"""Finds markers in text that comes in pieces. A reader is a generator, which yields when it needs more text."""

import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import regex

from router.processing.parsers.markup import BARE_KEY, HOLE, ID, INDEX, KEY, NAME, REST, TYPE, atoms

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], object]

# Every pattern has a greatest length, which bounds the text that is held back and searched again.
SPACE = r"\s{0,16}"
_HOLES = {
    NAME: r"(?P<name>[A-Za-z0-9_.:/-]{1,128})",
    KEY: r'(?P<key>(?!/)[^<>"\n]{1,128}?)',
    BARE_KEY: r"""["]?(?P<key>[^<>"'\n,=(){}]{1,128}?)["]?""",
    REST: r"[^\n{]{0,160}?",
    ID: r"[\w.:-]{1,160}",
    INDEX: r"\d{1,9}",
    TYPE: r"[a-z]{1,8}",
}


@dataclass(frozen=True, slots=True)
class Marker:
    pattern: regex.Pattern[str]
    first: str
    """The characters that a match can start with."""
    at_end: regex.Pattern[str] | None = None
    """A looser pattern, for when no more text will come."""

    @classmethod
    def of(cls, text: str, then: str = "") -> "Marker":
        """Returns the marker for `text`, with any white space inside. `then` is a pattern for what must follow."""
        return cls(regex.compile(pattern_of(text) + then), text.lstrip()[:1])


def pattern_of(marker: str) -> str:
    def fill(atom: str) -> str:
        if atom in ("arguments", "parameters"):  # models write either, whichever their template has
            return "(?:arguments|parameters)"
        return "".join(_HOLES.get(piece) or regex.escape(piece) for piece in HOLE.split(atom))

    return SPACE.join(fill(atom) for atom in atoms(marker) if not atom.isspace())


class Markers(Generic[T]):
    """Markers with their meanings. Of two that match at one place, the earlier in the list counts."""

    def __init__(self, entries: Iterable[tuple[Marker, T]]) -> None:
        self.entries = list(entries)
        firsts = "".join(marker.first for marker, _ in self.entries)
        self.firsts = re.compile(f"[{re.escape(firsts)}]" if firsts else "(?!)")


@dataclass(frozen=True, slots=True)
class Found(Generic[T]):
    meaning: T
    match: regex.Match[str]


def discard(text: str) -> None:
    """A sink that keeps nothing."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has come and has not been read."""
        self.ended = False
        self.cut_off = False
        """Whether the text ended because the answer ran out of tokens."""

    def skip_space(self, sink: Sink = discard) -> Reader[None]:
        while True:
            sink(self._take(len(self.text) - len(self.text.lstrip())))
            if self.text or self.ended:
                return
            yield

    def skip(self, literal: str) -> Reader[bool]:
        """Reads `literal` if it comes next."""
        while len(self.text) < len(literal) and literal.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(literal) and bool(self._take(len(literal)))

    def match(self, markers: Markers[T], consume: bool = True) -> Reader[Found[T] | None]:
        """Reads the marker that comes next, if any."""
        while (found := self._at(0, markers)) and found.match.partial:
            yield
        if found and consume:
            self._take(found.match.end())
        return found

    def until(self, markers: Markers[T], sink: Sink) -> Reader[Found[T] | None]:
        """Passes text to `sink` up to the next marker, and reads that. Returns None at the end of the text."""
        while True:
            found = None
            for candidate in markers.firsts.finditer(self.text):
                if found := self._at(candidate.start(), markers):
                    break
            if before := self._take(found.match.start() if found else len(self.text)):
                sink(before)
            if found and not found.match.partial:
                self._take(len(found.match[0]))
                return found
            if self.ended:
                return None
            yield

    def ends_inside(self, markers: Markers[T]) -> bool:
        """Whether the text has ended, and all that is left of it is the start of a marker."""
        return self.ended and any(marker.pattern.fullmatch(self.text, partial=True) for marker, _ in markers.entries)

    def _at(self, position: int, markers: Markers[T]) -> Found[T] | None:
        for marker, meaning in markers.entries:
            pattern = marker.at_end if self.ended and marker.at_end else marker.pattern
            if match := pattern.match(self.text, position, partial=not self.ended):
                return Found(meaning, match)
        return None

    def _take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken
