"""Resume tokens, with which a client carries an answer from one router to another.

A token has what the router chose for the request, and how far the answer has got. Its signature also covers the
tenant, the request and every token id sent so far, which the client gives back. So no router keeps any of them.
"""

import asyncio
import contextlib
import hashlib
import hmac
import json
import struct
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from grpc import StatusCode

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.registry.answers import AnswerMark, AnswerMarks
from kvbaton_core.registry.interface import REQUEST_TTL_SECONDS, Registry, RegistryError
from kvbaton_core.results import Chunk
from router.processing.offload import off_loop_if_large
from router.processing.request import RawRequest, Request, Resume

_FRESH_SECONDS = 120
_REGISTRY_SECONDS = 1
_VERSION = b"\1"
_STATE = struct.Struct("<12sq8sqIIIII")
_PAIR = struct.Struct("<II")  # a choice and a token id
_SIGNATURE_BYTES = 16
_EPOCH = datetime(1970, 1, 1)  # on the first router's wall clock, so that another's time zone changes no date


class _State(NamedTuple):
    answer_id: bytes
    rendered_at: int
    """The time that the chat template saw, in seconds from `_EPOCH`."""
    fingerprint: bytes = b""
    """Of the model and the prompt's tokens."""
    seed: int = 0
    max_tokens: int = 0
    cached_tokens: int = 0
    scored_tokens: int = 0
    characters: int = 0
    """In all chunks so far. A release that reads the same tokens otherwise would lose or repeat some."""
    signed_at: int = 0


class Resumable:
    """One call's part of an answer. It checks the token that the call came with, if any, and signs each chunk."""

    def __init__(self, raw: RawRequest, tenant: str, secret: str) -> None:
        """Raises unless a resumed request is just what its token was signed for."""
        key = hmac.digest(secret.encode(), raw.digest + tenant.encode(errors="surrogatepass"), "sha256")
        self._sent = hashlib.blake2s(key=key, digest_size=_SIGNATURE_BYTES)
        self.resume = raw.resume
        if self.resume:
            self._state = self._verify(self.resume)
        else:
            self._state = _State(bytes.fromhex(raw.id), int((datetime.now() - _EPOCH).total_seconds()))
        self.cached_tokens, self.scored_tokens = self._state.cached_tokens, self._state.scored_tokens
        self.characters = self._state.characters
        self._start = self.scored_tokens + len(self.resume.token_ids) if self.resume else 0

    @property
    def is_fresh(self) -> bool:
        """Whether its last chunk was sent so lately that the answer still counts as admitted."""
        return time.time() - self._state.signed_at < _FRESH_SECONDS

    def pin(self, raw: RawRequest) -> RawRequest:
        """Returns the request with all that would otherwise differ from one call to the next."""
        state = self._state
        raw = replace(raw, chat=raw.chat and replace(raw.chat, now=_EPOCH + timedelta(seconds=state.rendered_at)))
        if not self.resume:
            return raw
        options = raw.options | {"seed": state.seed, "max_tokens": state.max_tokens}
        return replace(raw, options=options, client_id=raw.client_id or state.answer_id.hex())

    async def bind(self, request: Request, checkpoint: Checkpoint) -> None:
        """Ties the tokens to the validated request. Raises if an earlier router had another model or prompt."""
        fingerprint = await off_loop_if_large(len(request.prompt), lambda: _fingerprint(checkpoint, request))
        if self.resume and fingerprint != self._state.fingerprint:
            raise model_changed()
        sampling = request.sampling
        self._state = self._state._replace(fingerprint=fingerprint, seed=sampling.seed, max_tokens=sampling.max_tokens)

    def token_after(self, chunk: Chunk) -> bytes:
        """Returns the token that resumes the answer after this chunk. It must see every chunk, in order."""
        for token_id in chunk.token_ids:
            self._sent.update(_PAIR.pack(chunk.choice, token_id))
        if chunk.prompt_usage:
            self.cached_tokens = chunk.prompt_usage.cached_tokens
        self.scored_tokens += len(chunk.prompt_logprobs)
        self.characters += characters_in(chunk)
        progress = self.cached_tokens, self.scored_tokens, self.characters, int(time.time())
        state = _VERSION + _STATE.pack(*self._state[: -len(progress)], *progress)
        return state + self._signature(state)

    def resumed_mark(self, request_seconds: float) -> AnswerMark:
        """Returns the mark of this call's start, which keeps the answer's other marks until the call has ended."""
        keep_seconds = REQUEST_TTL_SECONDS + int(min(request_seconds, 7 * 24 * 3600))
        return AnswerMark(self._state.answer_id.hex(), f"resumed:{self._start}", 0, keep_seconds)

    def counted_mark(self, total_tokens: int) -> AnswerMark:
        return AnswerMark(self._state.answer_id.hex(), f"counted:{self._start}", total_tokens, REQUEST_TTL_SECONDS)

    def _signature(self, state: bytes) -> bytes:
        signing = self._sent.copy()
        signing.update(state)
        return signing.digest()

    def _verify(self, resume: Resume) -> _State:
        state, signature = resume.token[:-_SIGNATURE_BYTES], resume.token[-_SIGNATURE_BYTES:]
        if len(state) != 1 + _STATE.size or not state.startswith(_VERSION):
            raise invalid("resume.token is not a resume_token that this release can read", "resume.token")
        self._sent.update(b"".join(map(_PAIR.pack, resume.choices, resume.token_ids)))
        if not hmac.compare_digest(signature, self._signature(state)):
            message = "resume.token does not match: it needs the same tenant and request, and every token up to its own"
            raise invalid(message, "resume.token")
        return _State(*_STATE.unpack(state[1:]))


class AnswerLedger:
    """The marks that keep an answer from being counted twice, and a token from being used twice for free."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._own = AnswerMarks()

    async def redeem(self, call: Resumable, request_seconds: float) -> bool:
        """Returns whether the call resumes an answer that has had its turn, and its charge to the limits.

        It does not if the token is old or was used before, or one admission could start any amount of work.
        """
        if not call.resume:
            return False
        (accepted,) = await self.add([call.resumed_mark(request_seconds)])
        return accepted is not None and call.is_fresh

    async def add(self, marks: Sequence[AnswerMark]) -> list[int | None]:
        """Returns what `Registry.mark_answers` does. With no registry, it goes by what this router has seen since."""
        with contextlib.suppress(RegistryError, TimeoutError):
            async with asyncio.timeout(_REGISTRY_SECONDS):
                earlier = await self._registry.mark_answers(list(marks))
            self._own = AnswerMarks()
            return earlier
        return [self._own.add(mark) for mark in marks]


def characters_in(chunk: Chunk) -> int:
    in_calls = sum(len(call.name) + len(call.arguments) for call in chunk.tool_calls) if chunk.tool_calls else 0
    return len(chunk.text) + len(chunk.reasoning) + in_calls


def model_changed() -> KvbatonError:
    message = (
        "the model, its adapter, its tokenizer or its chat template has changed since this answer began; ask again"
    )
    return KvbatonError(StatusCode.FAILED_PRECONDITION, message, reason="MODEL_CHANGED")


def _fingerprint(checkpoint: Checkpoint, request: Request) -> bytes:
    weights, prompt = checkpoint.weights_hash + request.adapter, request.prompt
    model = json.dumps([weights, checkpoint.tokenizer_hash, checkpoint.generation_config])
    return hashlib.sha256(model.encode() + struct.pack(f"<{len(prompt)}I", *prompt)).digest()[:8]
