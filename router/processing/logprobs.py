"""Gives workers' log probabilities their tokens' text. A prompt's stay in compact arrays until a client reads them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import Tokenizer

from kvbaton_core.jobs import PromptLogprobs, Token
from kvbaton_core.results import Chunk, Logprob, TokenLogprobs
from router.processing.detokenizer import spell_token

_CHUNK_LOGPROBS = 256  # few enough that writing one chunk does not hold up the event loop


class Spellings(dict[int, tuple[str, bytes]]):
    """Each token's text and bytes, as it reads in the middle of a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> tuple[str, bytes]:
        text, utf8 = spell_token(self._tokenizer, token)
        # SentencePiece drops the space that starts a text, so only a token's second copy shows it.
        if self._tokenizer.decode([token, token], skip_special_tokens=False) == f"{text} {text}":
            text, utf8 = f" {text}", b" " + utf8
        return self.setdefault(token, (text, utf8))

    def logprob(self, token: int, logprob: float) -> Logprob:
        text, utf8 = self[token]
        return Logprob(token, text, logprob, utf8)


def token_logprobs(token: Token, spellings: Spellings) -> list[TokenLogprobs]:
    if token.logprob is None:
        return []
    possible = (item for item in token.top_logprobs.items() if math.isfinite(item[1]))  # vLLM lists masked tokens
    top = [spellings.logprob(*item) for item in sorted(possible, key=lambda item: (-item[1], item[0]))]
    return [TokenLogprobs(spellings.logprob(token.token_id, token.logprob), top)]


def prompt_chunks(request_id: str, scored: PromptLogprobs, spellings: Spellings) -> Iterator[Chunk]:
    rows = _CHUNK_LOGPROBS // scored.width
    for start in range(scored.start, scored.end, rows):
        entries = _PromptEntries(scored.between(start, start + rows), spellings)
        yield Chunk(request_id, 0, "", [], prompt_logprobs=entries)


@dataclass(frozen=True, slots=True)
class _PromptEntries:
    """Makes its entries as they are read. As objects, those of one long prompt would take hundreds of megabytes."""

    scored: PromptLogprobs
    spellings: Spellings

    def __len__(self) -> int:
        return self.scored.end - self.scored.start

    def __contains__(self, entry: object) -> bool:
        return any(entry == own for own in self)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        flat, width = list(map(self.spellings.logprob, self.scored.token_ids, self.scored.logprobs)), self.scored.width
        return (TokenLogprobs(flat[first], flat[first + 1 : first + width]) for first in range(0, len(flat), width))
