"""Validates and tokenizes the `RawRequest` from any API into the `Request` that the router runs."""

import re
import reprlib
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from grpc import StatusCode

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.hashing import cache_root
from kvbaton_core.jobs import Image, Priority, Sampling
from kvbaton_core.tenants import TenantPolicy, Tenants
from router.errors import ContextError
from router.processing.chat import Chat, check_schema_size
from router.processing.grammars.builder import Grammar, build_grammar
from router.processing.grammars.checker import GrammarChecker
from router.processing.images import RefusedImageError, check_images
from router.processing.json_input import as_object
from router.processing.offload import off_loop
from router.processing.options import NO_LIMIT, ModelDefaults, SamplingOptions
from router.processing.parsers.markup import Markup
from router.processing.tokenizer import PromptTokenizer, check_length
from router.processing.vision_template import VisionTemplate

CLIENT_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_MOST_KEEP_SECONDS = 24 * 3600  # the longest that OpenAI or Anthropic offers

ExpandImages = Callable[[list[int], Sequence[bytes], str], Awaitable[tuple[list[int], tuple[Image, ...]]]]
"""Takes a prompt with a placeholder for each image, their files and the tenant. Returns what a job needs."""


@dataclass(frozen=True, slots=True)
class Resume:
    """What a client says that it has received of an answer. inference.proto explains each field."""

    token: bytes
    token_ids: list[int]
    choices: list[int]


@dataclass(frozen=True, slots=True)
class RawRequest:
    """A request as an API received it, not yet validated. It has one of `chat`, `text` and `token_ids`."""

    options: dict[str, Any]
    model: str = ""
    chat: Chat | None = None
    text: str = ""
    token_ids: list[int] | None = None
    trim_max_tokens: bool = False
    """Whether a `max_tokens` that does not fit the context is lowered, rather than refused."""
    size_bytes: int = 0
    """The size of the body or message that it came in."""
    label_ids: tuple[int, ...] = ()
    """For a decision: the tokens whose log probabilities it needs."""
    id: str = ""
    """A unique id, if the router has made one already. Never the client's choice."""
    client_id: str = ""
    """The client's own id for the request, which answers and records then carry."""
    keep_seconds: float = 0
    """For how long the client's cache hints ask to have the prompt's KV kept."""
    priority: Priority | None = None
    """What the client asked for, if anything."""
    digest: bytes = b""
    """A hash of all of it but `resume`, if its API lets a client resume the answer."""
    resume: Resume | None = None

    def priority_under(self, policy: TenantPolicy) -> Priority:
        """Returns the priority that it runs at. A decision is one short pass, so a normal tenant's may be high."""
        if self.label_ids and policy.max_priority is not Priority.BACKGROUND:
            return self.priority or Priority.HIGH
        return policy.grant(self.priority)


@dataclass(frozen=True, slots=True)
class Request:
    """A validated and tokenized request."""

    id: str
    arrived_at: float
    prompt: list[int]
    is_chat: bool
    sampling: Sampling
    choice_count: int
    stop: list[str]
    cache_root: bytes
    markup: Markup = field(default_factory=Markup)
    priority: Priority = Priority.NORMAL
    job_prefix: str = ""
    """What its jobs' ids start with. Unlike `id`, which a client may choose, it is unique."""
    keep_seconds: float = 0
    asked_for_priority: bool = False
    adapter: str = ""
    """The hash of its LoRA adapter, if it has one."""
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    chat: Chat | None
    """The validated chat, if the prompt was rendered from one."""
    markup: Markup
    images: tuple[Image, ...] = ()


class RequestValidator:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: PromptTokenizer,
        takes_biases: bool = True,
        tenants: Tenants | None = None,
    ) -> None:
        self._name = checkpoint.name
        self.tokenizer = tokenizer
        self.expand_images: ExpandImages | None = None
        self._tenants = tenants or Tenants()
        self._grammars = GrammarChecker()
        self._vocab_size = checkpoint.vocab_size
        self._weights_hash = checkpoint.weights_hash
        self._defaults = ModelDefaults(checkpoint.generation_config, checkpoint.vocab_size, takes_biases)

    async def validate(self, raw: RawRequest, context_len: int, tenant: str = "", adapter: str = "") -> Request:
        """Returns the tokenized request, or raises.

        `context_len` bounds the prompt and its answer together. `adapter` is the hash of the one that it names.
        """
        arrived_at = time.monotonic()
        if raw.client_id and not CLIENT_ID.fullmatch(raw.client_id):
            given = reprlib.repr(raw.client_id)
            raise invalid(f"a request's id needs from 1 to 128 letters, digits or _-.:/=+ (got {given})", "request_id")
        if not raw.keep_seconds >= 0:
            raise invalid(f"keep_seconds should be 0 or more (got {raw.keep_seconds:g})", "keep_seconds")
        options = self._defaults.under(raw.options)
        priority = raw.priority_under(self._tenants.policy(tenant))
        expanded = await self.image_prompt(raw, context_len, tenant) if raw.chat and raw.chat.has_images else None
        prompt, sampling, grammar = await off_loop(
            raw.size_bytes, lambda: self._prepare(raw, options, context_len, expanded), priority is Priority.BACKGROUND
        )
        if grammar:
            with _blaming(_grammar_field(options, prompt.chat)):
                await self._grammars.check(grammar)
        unique_id = raw.id or secrets.token_hex(12)
        return Request(
            id=raw.client_id or unique_id,
            job_prefix=unique_id,
            arrived_at=arrived_at,
            prompt=prompt.tokens,
            markup=replace(prompt.markup, enforced=True) if grammar else prompt.markup,
            is_chat=raw.chat is not None,
            sampling=sampling,
            choice_count=options.n,
            stop=options.stop if grammar or options.ignore_eos else options.stop + self._defaults.stop,
            cache_root=cache_root(self._weights_hash, tenant, adapter),
            adapter=adapter,
            images=prompt.images,
            priority=priority,
            asked_for_priority=raw.priority is not None,
            keep_seconds=min(raw.keep_seconds, _MOST_KEEP_SECONDS),
        )

    def images_problem(self) -> str:
        """Returns why the model takes no images, or nothing if it takes them."""
        template = self.tokenizer.template
        if not isinstance(template, VisionTemplate):
            return "it is not a vision model"
        if not template.takes_images:
            return "its chat template has no place for one; --chat-template can give it another"
        return "" if self.expand_images else "the built-in engine reads only text; serve it with --engine vllm"

    async def image_prompt(self, raw: RawRequest, context_len: int, tenant: str) -> Prompt:
        """Returns the prompt of a chat with images, in which a worker has put each image's own tokens."""
        if problem := self.images_problem():
            raise RefusedImageError(f"{self._name} takes no images: {problem}")
        chat, template = raw.chat, self.tokenizer.template
        assert chat and self.expand_images and isinstance(template, VisionTemplate)

        def render() -> tuple[Prompt, list[bytes]]:
            check_images(chat.messages)
            prompt = chat_prompt(chat, self.tokenizer, context_len)
            self.check_ids("the prompt", prompt.tokens)
            return prompt, template.files_in_order(prompt.chat or chat)

        is_background = raw.priority_under(self._tenants.policy(tenant)) is Priority.BACKGROUND
        prompt, files = await off_loop(raw.size_bytes, render, is_background)
        try:
            tokens, images = await self.expand_images(prompt.tokens, files, tenant)
        except KvbatonError as error:
            raise RefusedImageError(error.message) if error.code is StatusCode.INVALID_ARGUMENT else error from None
        return replace(prompt, tokens=tokens, images=images)

    def _prepare(
        self, raw: RawRequest, options: SamplingOptions, context_len: int, expanded: Prompt | None
    ) -> tuple[Prompt, Sampling, Grammar | None]:
        with _blaming("json_schema"):
            schema = None if options.json_schema is None else as_object(options.json_schema, "the JSON schema")
            check_schema_size(schema, "the JSON schema")
        prompt = expanded or self._prompt(raw, context_len)
        if not prompt.tokens:
            raise invalid("the prompt is empty")
        trim = raw.trim_max_tokens or raw.options.get("max_tokens") in (None, NO_LIMIT)
        sampling = self._sampling(options, _max_tokens(options, len(prompt.tokens), context_len, trim))
        if not expanded:  # an image's own tokens may lie outside the vocabulary
            self.check_ids("the prompt", prompt.tokens)
        if raw.label_ids:
            self.check_ids("a label", list(raw.label_ids))
            sampling = replace(sampling, label_ids=raw.label_ids, logprobs=len(raw.label_ids))
        with _blaming(_grammar_field(options, prompt.chat)):
            grammar = build_grammar(schema, prompt.chat, prompt.markup, self.tokenizer.marker_ids)
        if grammar:
            _check_fits_grammar(options, sampling, prompt.chat)
            sampling = replace(sampling, grammar=grammar.text)
        elif "min_tokens" not in raw.options:  # the model's own minimum gives way to a grammar and to max_tokens
            sampling = replace(sampling, min_tokens=min(self._defaults.min_tokens, sampling.max_tokens))
        return prompt, sampling, grammar

    def _prompt(self, raw: RawRequest, context_len: int) -> Prompt:
        if raw.chat is not None:
            return chat_prompt(raw.chat, self.tokenizer, context_len)
        if raw.text and raw.token_ids:
            raise invalid("give prompt or prompt_token_ids, not both")
        tokens = self.tokenizer.encode_text(raw.text, context_len) if raw.text else raw.token_ids or []
        return Prompt(tokens, None, Markup())

    def _sampling(self, options: SamplingOptions, max_tokens: int) -> Sampling:
        self.check_ids("logit_bias", list(options.logit_bias))
        self.check_ids("stop_token_ids", options.stop_token_ids)
        if options.min_tokens > max_tokens:
            message = f"min_tokens is {options.min_tokens}, but at most {max_tokens} tokens may be generated"
            raise invalid(message, "min_tokens")
        eos_ids = [] if options.ignore_eos else [id_ for id_ in self.tokenizer.eos_ids if 0 <= id_ < self._vocab_size]
        return Sampling(
            max_tokens=max_tokens,
            top_k=max(0, options.top_k),
            stop_token_ids=frozenset([*options.stop_token_ids, *eos_ids]),
            **options.model_dump(
                exclude={"max_tokens", "top_k", "stop_token_ids", "stop", "ignore_eos", "n", "json_schema"}
            ),
        )

    def check_ids(self, what: str, token_ids: list[int]) -> None:
        for token in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token < self._vocab_size:
                field = what if what in SamplingOptions.model_fields else ""
                raise invalid(f"{what} has token id {token}, but ids go from 0 to {self._vocab_size - 1}", field)


def chat_prompt(given: Chat, tokenizer: PromptTokenizer, context_len: int) -> Prompt:
    chat = given.checked(tokenizer.template.source)
    if chat.continue_final_message and chat.must_call:
        raise invalid("tool_choice cannot require a call while the last message is being continued")
    arguments = (call.arguments for message in chat.messages for call in message.tool_calls)
    check_length(sum(len(each) for each in arguments if isinstance(each, str)), context_len)  # before they are parsed
    tokens, markup = tokenizer.encode_chat(chat, context_len)
    return Prompt(tokens, chat, markup)


@contextmanager
def _blaming(field: str | None) -> Iterator[None]:
    """Names the field in a refusal that names none."""
    try:
        yield
    except KvbatonError as error:
        if field and error.code is StatusCode.INVALID_ARGUMENT and not error.field:
            raise invalid(error.message, field) from None
        raise


def _grammar_field(options: SamplingOptions, chat: Chat | None) -> str | None:
    """Returns the field that a request's grammar comes from, or None if it comes from two."""
    if options.json_schema is None:
        return "tools"
    return None if chat and chat.tools else "json_schema"


def _check_fits_grammar(options: SamplingOptions, sampling: Sampling, chat: Chat | None) -> None:
    """Refuses options that clash with a grammar, which alone says where the answer starts and ends."""
    clashes = {
        "ignore_eos": options.ignore_eos,
        "min_tokens": options.min_tokens,
        "continue_final_message": chat and chat.continue_final_message,
    }
    if name := next((name for name, given in clashes.items() if given), None):
        raise invalid(f"{name} cannot be used with a JSON schema or an enforced tool call", name)
    if not sampling.stop_token_ids:
        raise invalid("this model has no end-of-text token, so a JSON schema needs stop_token_ids")


def _max_tokens(options: SamplingOptions, prompt_length: int, context_len: int, trim: bool) -> int:
    available = context_len - prompt_length
    if available < 1:
        raise ContextError(
            f"the prompt has {prompt_length} tokens, but the context holds {context_len}, answer included"
        )
    if options.max_tokens is not None and options.max_tokens > available and not trim:
        raise ContextError(
            f"the prompt has {prompt_length} tokens and max_tokens is {options.max_tokens}, "
            f"but the context holds {context_len} in all"
        )
    return min(options.max_tokens or available, available)
