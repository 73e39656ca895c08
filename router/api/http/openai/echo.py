"""A text completion's prompt as `echo` gives it back: its text, and where each token begins in that."""

import codecs
from dataclasses import dataclass
from itertools import accumulate

from kvbaton_core.results import Logprob
from router.processing.logprobs import Spellings
from router.processing.request import RawRequest
from router.processing.tokenizer import PromptTokenizer


class TextOffset:
    """Counts the characters that some tokens have begun. The rest of a split character adds none."""

    def __init__(self, start: int = 0) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoded = self._offset = start

    def advance(self, utf8: bytes) -> int:
        """Returns the offset of the token with these bytes, and moves past it."""
        self._decoded += len(self._decoder.decode(utf8))
        unfinished, _ = self._decoder.getstate()
        offset, self._offset = self._offset, self._decoded + bool(unfinished)
        return offset


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    bounds: list[int]
    """Where each token begins, and then the text's length. Without log probabilities, all is one token."""
    first_token: Logprob | None = None
    """With log probabilities, the token that has none."""


def plain_echo(raw: RawRequest, tokenizer: PromptTokenizer) -> Echo:
    text = raw.text or tokenizer.decode(raw.token_ids or [])
    return Echo(text, [0, len(text)])


def echo_by_token(raw: RawRequest, tokenizer: PromptTokenizer, spellings: Spellings, context_len: int) -> Echo:
    tokens = tokenizer.encode_text(raw.text, context_len) if raw.text else raw.token_ids or []
    if not 0 < len(tokens) < context_len:  # the validator is about to refuse it
        return Echo("", [0])
    if text := raw.text:
        # Only the tokenizer knows where a token came from, since it may have normalized the text or added to it.
        spans = tokenizer.backend.encode_batch([text])[0].offsets[-len(tokens) :]
        starts = [*accumulate((end for _, end in spans[:-1]), max, initial=0)]
    else:
        pieces = [spellings[token][1] for token in tokens]
        text, starts = b"".join(pieces).decode(errors="replace"), [*map(TextOffset().advance, pieces)]
    return Echo(text, [*starts, len(text)], spellings.logprob(tokens[0], 0))
