"""What a worker is asked to do, and what it reports back. Workers see token ids, never text."""

import asyncio
import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from kvbaton_core.hashing import hash_blocks, token_bytes

GREEDY_BELOW = 1e-5
"""Lower temperatures sample greedily, since dividing by them could overflow."""
MAX_LABEL_IDS = 128
"""The most `label_ids` in one job, which is vLLM's limit."""
MAX_SCORED_ROWS = 128
"""The most prompt tokens whose logits exist at once, for `prompt_logprobs`. Each has one for the whole vocabulary."""
_HASHED_AT_ONCE = 2048  # tokens


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"


class Priority(StrEnum):
    HIGH = "high"
    NORMAL = "normal"
    BACKGROUND = "background"


@dataclass(frozen=True, slots=True)
class Sampling:
    """Sampling parameters, validated by the router and with every default filled in."""

    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()
    """Every token that ends an answer, the model's own end-of-text tokens included."""
    min_tokens: int = 0
    logprobs: int | None = None
    """How many alternatives to report beside each token's own log probability. None reports nothing."""
    grammar: str = ""
    """What each choice must match, in llguidance's dialect of Lark. Empty allows anything."""
    label_ids: tuple[int, ...] = ()
    """Tokens to report as the alternatives, likely or not. `logprobs` is then their number."""
    prompt_logprobs: int | None = None
    """How many alternatives to report beside each prompt token's log probability. None reports nothing."""

    def finish_reason(self, last_token: int, generated_count: int) -> FinishReason | None:
        if last_token in self.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if generated_count >= self.max_tokens else None


@dataclass(frozen=True, slots=True)
class Image:
    """One image of a prompt. The router knows its file, and a worker says the rest."""

    hash: bytes
    data: bytes = field(repr=False)
    """The file, as the client sent it."""
    start: int = 0
    end: int = 0
    """The range of its tokens in the prompt."""
    layout: bytes = field(default=b"", repr=False)
    """What an engine needs besides the pixels, such as the grid for M-RoPE. Only engines read it."""


def image_marks(images: Iterable[Image], start: int = 0) -> list[tuple[int, bytes]]:
    """Returns the `marks` with which `hash_blocks` tells images apart, for a prompt's tokens from `start` on."""
    return [(each.start - start, each.hash + token_bytes([each.start, each.end]) + each.layout) for each in images]


@dataclass(frozen=True, slots=True)
class Job:
    """One attempt at a request. A request that is placed again gets a new job id."""

    id: str
    prompt: list[int]
    sampling: Sampling
    cache_root: bytes = b""
    choices: dict[int, list[int]] = field(default_factory=lambda: {0: []})
    """The tokens generated so far for each unfinished choice, by its index."""
    priority: Priority = Priority.NORMAL
    """High is prefilled ahead of other prompts, in at most every other step. Background gets what the others leave."""
    keep_seconds: float = 0
    """For how long the client asked to have its prompt's KV kept."""
    adapter: str = ""
    """The hash of its LoRA adapter, if it has one. `cache_root` then covers that hash too."""
    images: tuple[Image, ...] = ()
    """In the order of their tokens, which are all in `prompt`."""
    _hashes: dict[int, list[bytes]] = field(default_factory=dict, init=False, compare=False, repr=False)
    _distinct: "array[int]" = field(default_factory=lambda: array("i"), init=False, compare=False, repr=False)

    def distinct_tokens(self) -> "array[int]":
        """Returns each token that is in the prompt, once. The array is the job's own, and is not to be changed."""
        if not self._distinct:
            self._distinct.extend(set(self.prompt))
        return self._distinct

    def prompt_hashes(self, block_size: int, end: int | None = None) -> list[bytes]:
        """Returns the hashes of the prompt's full blocks, at least up to `end`. Each is worked out only once.

        The list is the job's own, and is not to be changed.
        """
        known = self._hashes.setdefault(block_size, [])
        known += self.hashes_after(known, self.prompt[len(known) * block_size : end], block_size)
        return known

    def hashes_after(self, known: Sequence[bytes], tokens: Sequence[int], block_size: int) -> list[bytes]:
        """Returns the hashes of the full blocks in `tokens`, which follow the `known` blocks of prompt and answer."""
        if len(tokens) < block_size:
            return []
        marks = image_marks(self.images, len(known) * block_size) if self.images else ()
        return hash_blocks(known[-1] if known else self.cache_root, tokens, block_size, marks)

    async def hash_in_slices(self, block_size: int) -> None:
        """Works out the prompt's hashes. On the engine's thread, 100,000 tokens would take longer than a step."""
        for end in range(_HASHED_AT_ONCE, len(self.prompt), _HASHED_AT_ONCE):
            self.prompt_hashes(block_size, end)
            await asyncio.sleep(0)
        self.prompt_hashes(block_size)

    def prefix(self, job_id: str, tokens: list[int], block_size: int, hashes: list[bytes]) -> "Job":
        """Returns a job that only reserves pages for some leading tokens, whose hashes are known."""
        job = Job(job_id, tokens, Sampling(max_tokens=2), self.cache_root, priority=self.priority, adapter=self.adapter)
        job._hashes[block_size] = hashes[: len(tokens) // block_size]
        return job


@dataclass(frozen=True, slots=True)
class Started:
    """The job has left the queue, and its first forward pass is about to run."""

    job_id: str
    cached_tokens: int
    at: float = field(default_factory=time.monotonic)
    """On the worker's clock."""
    from_host: int = 0
    from_store: int = 0
    """The parts of `cached_tokens` that were restored from each tier."""


@dataclass(frozen=True, slots=True)
class Token:
    job_id: str
    choice: int
    position: int
    """Counted from the choice's first generated token."""
    token_id: int
    finish_reason: FinishReason | None = None
    logprob: float | None = None
    top_logprobs: dict[int, float] = field(default_factory=dict)
    at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """The log probabilities of consecutive prompt tokens. A job reports each once, in order, and before any `Token`."""

    job_id: str
    start: int
    """The first row's position in the prompt. The token at 0 has no row, since nothing predicts it."""
    width: int
    """The length of a row, which has the prompt's own token and then the likeliest ones."""
    token_ids: "array[int]"
    logprobs: "array[float]"

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids) // self.width

    def between(self, start: int, end: int) -> "PromptLogprobs":
        """Returns the rows from position `start`, which is not before its own, and up to `end`."""
        part = slice((start - self.start) * self.width, (end - self.start) * self.width)
        return PromptLogprobs(self.job_id, start, self.width, self.token_ids[part], self.logprobs[part])


@dataclass(frozen=True, slots=True)
class Recomputed:
    """KV that had been computed before was lost, to preemption, a failed transfer or a move, and computed again."""

    job_id: str
    tokens: int


@dataclass(frozen=True, slots=True)
class Drafted:
    """A step verified draft tokens. Those that it accepted follow as tokens like any other."""

    job_id: str
    tokens: int
    accepted: int


@dataclass(frozen=True, slots=True)
class Received:
    """The transfer into the decode worker is over."""

    job_id: str
    size_bytes: int
    wait_ms: float
    """How long it went on after the first token: the part not hidden behind prefill."""


@dataclass(frozen=True, slots=True)
class Refused:
    """The worker will not run the job."""

    job_id: str
    reason: str
    unsupported: bool = False
    """The fault is in the request: no worker set up like this one would run it."""


JobEvent = Started | Token | PromptLogprobs | Recomputed | Drafted | Received | Refused
