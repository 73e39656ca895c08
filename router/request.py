"""The one request type that every front door maps to, and the checks that make it."""

import asyncio
import secrets
import time
from dataclasses import dataclass
from typing import Annotated, Any

from grpc import StatusCode
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError, SetupError, describe, invalid
from kvbaton_core.hashing import cache_root
from kvbaton_core.jobs import Sampling
from router.tokenizer import Message, PromptTokenizer

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_MAX_MESSAGES = 10_000


class SamplingOptions(BaseModel):
    """As a client gives them. inference.proto says what each means. The limits hold for every engine."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int = Field(default_factory=lambda: secrets.randbits(63), ge=-(2**63), lt=2**63)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    stop_token_ids: list[int] = Field([], max_length=64)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    n: int = Field(1, ge=1, le=128)


@dataclass(frozen=True, slots=True)
class Ask:
    """What a front door received, unchecked. It has one of `messages`, `text` and `token_ids`."""

    options: dict[str, Any]
    model: str = ""
    messages: list[Message] | None = None
    text: str = ""
    token_ids: list[int] | None = None


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    arrived_at: float
    prompt: list[int]
    is_chat: bool
    sampling: Sampling
    choice_count: int
    stop: list[str]
    cache_root: bytes


class RequestValidator:
    def __init__(self, checkpoint: Checkpoint, tokenizer: PromptTokenizer) -> None:
        self._name = checkpoint.name
        self._tokenizer = tokenizer
        self._vocab_size = checkpoint.vocab_size
        self._weights_hash = checkpoint.weights_hash
        given = checkpoint.generation_config
        self._defaults = {name: given[name] for name in _MODEL_DEFAULTS if given.get(name) is not None}
        try:
            SamplingOptions(**self._defaults)
        except ValidationError as error:
            raise SetupError(f"in the model's generation_config.json, {describe(error)}") from None

    async def validate(self, ask: Ask, context: int, tenant: str = "") -> Request:
        """`context` is the most tokens that a prompt and its answer may have together."""
        arrived_at = time.monotonic()
        if ask.model not in ("", self._name):
            raise KvbatonError(StatusCode.NOT_FOUND, f"this cluster serves {self._name}, not {ask.model[:200]!r}")
        try:
            options = SamplingOptions(**self._defaults | ask.options)
        except ValidationError as error:
            raise invalid(describe(error)) from None
        prompt = await asyncio.to_thread(self._prompt, ask, context)
        return Request(
            id=secrets.token_hex(12),
            arrived_at=arrived_at,
            prompt=prompt,
            is_chat=ask.messages is not None,
            sampling=self._sampling(options, _max_tokens(options, len(prompt), context)),
            choice_count=options.n,
            stop=options.stop,
            cache_root=cache_root(self._weights_hash, tenant),
        )

    def _prompt(self, ask: Ask, context: int) -> list[int]:
        if ask.messages is not None:
            _check_messages(ask.messages)
            prompt = self._tokenizer.encode_chat(ask.messages, context)
        elif ask.text and ask.token_ids:
            raise invalid("give prompt or prompt_token_ids, not both")
        else:
            prompt = self._tokenizer.encode_text(ask.text, context) if ask.text else ask.token_ids or []
        if not prompt:
            raise invalid("the prompt is empty")
        self._check_ids("the prompt", prompt)
        return prompt

    def _sampling(self, options: SamplingOptions, max_tokens: int) -> Sampling:
        self._check_ids("logit_bias", list(options.logit_bias))
        self._check_ids("stop_token_ids", options.stop_token_ids)
        if options.min_tokens > max_tokens:
            raise invalid(f"min_tokens is {options.min_tokens}, but at most {max_tokens} tokens may be generated")
        eos_ids = [] if options.ignore_eos else [id_ for id_ in self._tokenizer.eos_ids if 0 <= id_ < self._vocab_size]
        return Sampling(
            max_tokens=max_tokens,
            top_k=max(0, options.top_k),
            stop_token_ids=frozenset([*options.stop_token_ids, *eos_ids]),
            **options.model_dump(exclude={"max_tokens", "top_k", "stop_token_ids", "stop", "ignore_eos", "n"}),
        )

    def _check_ids(self, field: str, token_ids: list[int]) -> None:
        for token in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token < self._vocab_size:
                raise invalid(f"{field} has token id {token}, but ids go from 0 to {self._vocab_size - 1}")


def _check_messages(messages: list[Message]) -> None:
    if not 0 < len(messages) <= _MAX_MESSAGES:
        raise invalid(f"a chat needs from 1 to {_MAX_MESSAGES} messages (got {len(messages)})")
    for index, message in enumerate(messages):
        if not message["role"]:
            raise invalid(f"message {index} has no role; the usual ones are system, user and assistant")


def _max_tokens(options: SamplingOptions, prompt_length: int, context: int) -> int:
    room = context - prompt_length
    if room < 1:
        raise invalid(f"the prompt has {prompt_length} tokens, but the context holds {context}, answer included")
    if options.max_tokens is not None and options.max_tokens > room:
        raise invalid(
            f"the prompt has {prompt_length} tokens and max_tokens is {options.max_tokens}, "
            f"but the context holds {context} in all"
        )
    return options.max_tokens or room
