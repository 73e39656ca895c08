"""Prompt lookup (n-gram) drafting: proposes the tokens that followed an earlier occurrence of the last few."""

from collections.abc import Iterator

# For a match of at least so many tokens, the chance that the next one matches too, until the text shows otherwise.
_FIRST_CHANCES = {16: 0.9, 8: 0.8, 4: 0.6, 3: 0.45, 2: 0.3, 1: 0.15}
_FIRST_WEIGHT = 2  # as if so many guesses had shown it
_MEMORY = 0.95  # what a guess still counts for after one more of its kind
_KIND = {length: max(kind for kind in _FIRST_CHANCES if kind <= length) for length in range(1, max(_FIRST_CHANCES) + 1)}


class PromptLookup:
    """Drafts for one sequence. It scores a guess for every token, drafted or not, so spotting failure is free."""

    def __init__(self, tokens: list[int]) -> None:
        self._text = "".join(map(chr, tokens))  # a character for each token, so that searching is one call into C
        self._hits = {kind: chance * _FIRST_WEIGHT for kind, chance in _FIRST_CHANCES.items()}
        self._tries: dict[int, float] = dict.fromkeys(_FIRST_CHANCES, _FIRST_WEIGHT)
        self._matched, self._source = self._search()

    def catch_up(self, tokens: list[int]) -> None:
        for character in map(chr, tokens[len(self._text) :]):
            if kind := self._matched:
                self._hits[kind] = _MEMORY * self._hits[kind] + (self._text[self._source] == character)
                self._tries[kind] = _MEMORY * self._tries[kind] + 1
            self._text += character
            self._matched, self._source = self._search()

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """Yields the next tokens, each with the chance that it and all before it are right."""
        chance, period = 1.0, len(self._text) - self._source
        for ahead in range(most if self._matched else 0):
            kind = _KIND[min(self._matched + ahead, len(_KIND))]
            chance *= self._hits[kind] / self._tries[kind]
            yield ord(self._text[self._source + ahead % period]), chance

    def _search(self) -> tuple[int, int]:
        """Returns how many of the last tokens occurred before, and where the latest such occurrence ends."""
        text, found = self._text, (0, 0)
        for length in reversed(_FIRST_CHANCES):
            start = text.rfind(text[-length:], 0, len(text) - 1)
            if start < 0:
                break
            found = length, start + length
        return found
