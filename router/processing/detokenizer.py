"""Incremental detokenizing. Half characters and possible stop strings are held back."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# A byte-level vocabulary spells each printable byte as itself, and the others in order from U+0100.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE_BYTES)))
}
_CONTEXT_TOKENS = (4, 5, 6, 7)  # a character has up to four bytes, so one of these starts on a whole one
_CHARACTER_TOKENS = 4
_MOST_HELD_TOKENS = 16


def spell_token(tokenizer: Tokenizer, token: int) -> tuple[str, bytes]:
    """Returns one token's text, and its bytes, which tell more when it is part of a character."""
    text, piece = tokenizer.decode([token], skip_special_tokens=False), tokenizer.id_to_token(token) or ""
    if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return text, bytes.fromhex(piece[3:5])
    if "\ufffd" in text and all(character in _BYTE_OF for character in piece):
        return text, bytes(_BYTE_OF[character] for character in piece)
    return text, text.encode()


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int] = ()) -> None:
        """`preceding` tokens give no text, but decide whether the first new one starts with a space."""
        self._tokenizer = tokenizer
        self._emitted = list(preceding[-max(_CONTEXT_TOKENS) :])  # the last tokens that gave text
        self._stream = self._stream_after(self._emitted)
        self._held: list[int] = []
        self._sent_early = 0  # characters of the held tokens' text

    @property
    def is_holding(self) -> bool:
        """Whether the last tokens have given no text yet, as when they are part of a character."""
        return bool(self._held)

    def push(self, token: int) -> str:
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # `tokenizers` raises nothing narrower
            # With byte fallback, a stray byte changes how the bytes before it decode. What was sent must stand.
            self._stream = self._stream_after([token])
            return self.flush()
        if text is not None:
            return self._release(text)
        return self._trim_held() if len(self._held) > _MOST_HELD_TOKENS else ""

    def flush(self) -> str:
        """Returns the text that is still held when the answer ends inside a character."""
        return self._release(self._tokenizer.decode(self._held))

    def _release(self, held_text: str) -> str:
        text = held_text[self._sent_early :]
        self._emitted, self._held, self._sent_early = self._held, [], 0
        return text

    def _trim_held(self) -> str:
        """Returns the held tokens' settled text, and keeps only the last few.

        A `DecodeStream` decodes all that it holds at each step, and holds any run of special tokens or stray bytes.
        """
        decode = self._tokenizer.decode
        held = [token for token in self._held if decode([token])]
        settled: str = decode(held)[self._sent_early : -1]
        self._held = held[-_CHARACTER_TOKENS:]
        self._sent_early = len(decode(self._held)[:-1])
        self._stream = self._stream_after(self._emitted)
        for token in self._held:
            self._stream.step(self._tokenizer, token)
        return settled

    def _stream_after(self, tokens: Sequence[int]) -> DecodeStream:
        # Context that ends inside a character would be held back, and then sent as new text.
        contexts = (list(tokens[-count:]) for count in _CONTEXT_TOKENS)
        whole = next((ids for ids in contexts if not self._tokenizer.decode(ids).endswith("\ufffd")), [])
        return DecodeStream(whole, skip_special_tokens=True)


class StopFilter:
    """Passes text on up to the first stop string, as if it had been read one character at a time."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched = ""
        """The stop string that ended the text, if one has."""
        self._stops = sorted(stops)
        self._held = ""

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        searched, text = len(self._held), self._held + text
        starts = ((text.find(stop, max(0, searched - len(stop))), stop) for stop in self._stops)
        found = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if found:
            _, start, self.matched = min(found)
            self._held = ""
            return text[:start]
        cut = _start_of_partial(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, sorted_stops: list[str]) -> int:
    """Returns where the longest ending of `text` begins that more text could turn into a stop string.

    What a position costs hardly depends on the number of strings, and one that fails is sent and never tried again.
    """
    for start in range(max(0, len(text) - max(map(len, sorted_stops), default=0)), len(text)):
        ending = text[start:]
        place = bisect_left(sorted_stops, ending)
        if place < len(sorted_stops) and sorted_stops[place].startswith(ending):
            return start
    return len(text)
