"""Checks an embedding request, and tokenizes its texts as sentence-transformers would."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from kvbaton_core.embeddings.options import EmbeddingFormat
from kvbaton_core.errors import invalid
from kvbaton_core.jobs import Priority
from kvbaton_core.rpc.network import MAX_MESSAGE_BYTES
from router.errors import ContextError
from router.processing.request import CLIENT_ID

MAX_INPUTS = 2048
GRPC_MOST_VALUES = (MAX_MESSAGE_BYTES - (1 << 16)) // 4
_CHARACTERS_PER_TOKEN = 64  # no more of a text is tokenized; the margin is for runs of white space
_GROUP_CHARACTERS = 1 << 18  # tokenizing takes hundreds of bytes for each token
_ID_BYTES = 48  # an `int`, its place in a list, and its copies in arrays
_FOREIGN_TOKENS = "LangChain sends another model's tokens unless it has check_embedding_ctx_length=False"


@dataclass(frozen=True, slots=True)
class RawEmbedRequest:
    inputs: Sequence[str | Sequence[int]]
    """All texts, or all lists of the model's own tokens."""
    model: str = ""
    dimensions: int | None = None
    truncate: bool = False
    client_id: str = ""
    priority: Priority | None = None
    size_bytes: int = 0
    most_values: int | None = None
    """The most numbers that the API can put in one answer."""
    max_tokens: int | None = None
    """A limit for each input, below the model's own."""
    unit_length: bool = False
    """Whether the vectors are normalized whatever the checkpoint says, as shortened ones always are."""

    @property
    def has_texts(self) -> bool:
        return isinstance(self.inputs[0], str)

    @property
    def held_bytes(self) -> int:
        """About how much memory the inputs and their tokens take."""
        return 2 * self.size_bytes if self.has_texts else _ID_BYTES * sum(map(len, self.inputs))

    def check(self) -> None:
        """Raises for a fault that shows without the model."""
        if not 1 <= len(self.inputs) <= MAX_INPUTS:
            raise invalid(f"a request needs from 1 to {MAX_INPUTS} inputs (got {len(self.inputs)})", "input")
        if any(isinstance(each, str) != self.has_texts for each in self.inputs):
            raise invalid("the inputs should be all texts or all lists of token ids", "input")
        if self.client_id and not CLIENT_ID.fullmatch(self.client_id):
            given = reprlib.repr(self.client_id)
            raise invalid(f"a request's id needs from 1 to 128 letters, digits or _-.:/=+ (got {given})", "request_id")

    def width(self, form: EmbeddingFormat) -> int:
        """Returns the length of the answer's vectors, or raises if it cannot have them."""
        width = form.dimensions if self.dimensions is None else self.dimensions
        if not 1 <= width <= form.dimensions:
            raise invalid(f"dimensions should be from 1 to {form.dimensions} (got {width})", "dimensions")
        if self.most_values and len(self.inputs) > (most := self.most_values // width):
            raise invalid(f"one message holds {most} vectors of {width} values (got {len(self.inputs)})", "input")
        return width


class InputReader:
    """Turns one request's inputs into tokens."""

    def __init__(self, raw: RawEmbedRequest, tokenizer: Tokenizer, form: EmbeddingFormat, context: int) -> None:
        self._raw = raw
        self._tokenizer = tokenizer
        self._form = form
        self._limit = min(context, raw.max_tokens or context)
        # A tokenizer that lowers case by itself leaves special tokens such as [SEP] whole.
        self._lowers = form.lower_case and (not tokenizer.normalizer or "A" in tokenizer.normalizer.normalize_str("A"))

    def read(self, vocab_size: int) -> list[np.ndarray]:
        inputs = self._from_texts() if self._raw.has_texts else self._from_ids(vocab_size)
        for number, tokens in enumerate(inputs):
            if not len(tokens):
                raise invalid(f"input {number} has no tokens", "input")
            if (highest := tokens.max()) >= vocab_size:  # on a GPU it would end the worker
                token = self._tokenizer.id_to_token(highest)
                raise invalid(f"input {number} has the token {token}, which only the tokenizer knows", "input")
        return inputs

    def _from_ids(self, vocab_size: int) -> list[np.ndarray]:
        inputs = []
        for number, ids in enumerate(self._raw.inputs):
            given = np.array(ids, np.int64)
            if len(foreign := given[(given < 0) | (given >= vocab_size)]):
                problem = f"input {number} has the token id {foreign[0]}, and the model's are below {vocab_size}"
                raise invalid(f"{problem}; {_FOREIGN_TOKENS}", "input")
            self._check_length(number, len(given))
            inputs.append((given[-self._limit :] if self._form.keeps_end else given[: self._limit]).astype("<u4"))
        return inputs

    def _from_texts(self) -> list[np.ndarray]:
        inputs: list[np.ndarray] = []
        group, characters = [], 0
        for number, given in enumerate(self._raw.inputs):
            group.append(self._prepare(number, str(given)))
            characters += len(group[-1])
            if characters >= _GROUP_CHARACTERS or number == len(self._raw.inputs) - 1:
                inputs += self._tokenize(group, len(inputs))
                group, characters = [], 0
        return inputs

    def _prepare(self, number: int, text: str) -> str:
        most = self._limit * _CHARACTERS_PER_TOKEN
        if len(text) > most and not self._raw.truncate:
            raise ContextError(f"input {number} has {len(text)} characters, far more than {self._limit} tokens")
        text = self._form.prompt + (text[-most:] if self._form.keeps_end else text[:most])
        return text.lower() if self._lowers else text

    def _tokenize(self, texts: list[str], first_number: int) -> list[np.ndarray]:
        """Adds the special tokens last, so that a truncated text still has them."""
        special, inputs = self._tokenizer.num_special_tokens_to_add(is_pair=False), []
        if self._limit < special:
            raise invalid(f"an input cannot be cut to less than its {special} special tokens")
        for number, tokens in enumerate(self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)):
            self._check_length(first_number + number, len(tokens) + special)
            tokens.truncate(self._limit - special, direction="left" if self._form.keeps_end else "right")
            inputs.append(np.array(self._tokenizer.post_process(tokens).ids, "<u4"))
        return inputs

    def _check_length(self, number: int, tokens: int) -> None:
        if tokens > self._limit and not self._raw.truncate:
            problem = f"input {number} has {tokens} tokens, and the model reads {self._limit}"
            raise ContextError(f"{problem}; shorten it, or set truncate")
