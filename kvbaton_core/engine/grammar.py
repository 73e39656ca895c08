"""Which tokens a grammar allows next. That depends on the tokens so far alone, so any worker can work it out again."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.jobs import Job

_CACHED_GRAMMARS = 16
_OWN_END = "<|kvbaton_end_of_grammar|>"


class Constraint:
    """One choice's state in its grammar. Stop tokens are outside the grammar, and allowed wherever it may end."""

    def __init__(self, matcher: LLMatcher, stop_token_ids: frozenset[int], vocab_size: int, own_end: int) -> None:
        self._matcher = matcher
        self._stops = stop_token_ids
        self._vocab_size = vocab_size
        self._own_end = own_end

    @property
    def failure(self) -> str:
        """The error, if the grammar has run into one of llguidance's limits or into a dead end. Otherwise empty."""
        error = self._matcher.get_error()
        if error.startswith("Parser Error: Current row has"):  # the rest is advice for the grammar's author
            error = "it allows too many things at one point; an object may have about 500 optional properties"
        return error and f"the schema cannot be enforced: {error.splitlines()[0][:300]}"

    def allowed(self) -> NDArray[np.bool_]:
        """Returns a mask over token ids. After a failure it allows the stop tokens, so that a sampler can draw one."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        allowed[self._own_end : self._own_end + 1] = False  # a padded vocabulary includes it
        if self._matcher.is_accepting() or self._matcher.is_stopped():
            allowed[list(self._stops)] = True
        return allowed

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:  # one at a time, so that a long replay lets other threads have the GIL
            if token not in self._stops:
                self._matcher.consume_token(token)

    def acceptable(self, drafts: list[int]) -> list[int]:
        """Returns the leading drafts that fit, short of any stop token, which `rewind` could not take back."""
        end = next((index for index, token in enumerate(drafts) if token in self._stops), len(drafts))
        return [] if self._matcher.is_stopped() else drafts[: self._matcher.validate_tokens(drafts[:end])]

    def rewind(self, count: int) -> None:
        self._matcher.rollback(count)


Constraints = dict[int, Constraint]
"""By choice. A job with no grammar has none."""


class GrammarCompiler:
    """Compiles and caches grammars. It is safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Indexes the vocabulary now, and not beside live streams, since that holds the GIL for about a second."""
        self.vocab_size = checkpoint.vocab_size
        self.unavailable_reason: str | None = None
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)
        try:
            self._vocabulary = _index(_load_tokenizer(checkpoint), self.vocab_size)
        except Exception as error:  # `tokenizers` raises nothing narrower, and the model can still serve plain text
            self.unavailable_reason = f"structured output does not work with this model's tokenizer: {error}"

    def constraints(self, job: Job) -> Constraints:
        """Returns each choice's constraint, advanced over the tokens that it has generated already."""
        start = self._compiled(job.sampling.grammar)
        stops, constraints = job.sampling.stop_token_ids, {}
        for choice, generated in job.choices.items():
            constraints[choice] = Constraint(start.deep_copy(), stops, self.vocab_size, self._vocabulary.eos_token)
            constraints[choice].advance(generated)
        return constraints

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first mask is the slowest, and copies inherit what it built
        return matcher


def _load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if (path := checkpoint.folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(path))
    from transformers import AutoTokenizer  # takes seconds

    return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False).backend_tokenizer


def _index(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # llguidance wants one end-of-text token for all requests. It gets one that the model does not know.
    tokenizer.add_special_tokens([_OWN_END])
    own_end = max(tokenizer.get_added_tokens_decoder())
    return LLTokenizer(tokenizer.to_str(), n_vocab=max(vocab_size, own_end + 1), eos_token=own_end)
