"""The parts of an answer, as the router makes them and as clients return them. inference.proto explains each field."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from kvbaton_core.jobs import Priority
from kvbaton_core.stubs import inference_pb2 as pb


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    text: str
    logprob: float
    utf8: bytes


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    chosen: Logprob
    top: list[Logprob]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call, or in a chunk the next piece of one. Only its first piece has `id` and `name`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    total_tokens: int


@dataclass(frozen=True, slots=True)
class Timings:
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float
    queue_ms: float
    ttft_ms: float
    transfer_ms: float
    transfer_bytes: int
    recomputed_n: int
    migrations: int
    placement: str
    prefill_worker: str
    decode_worker: str
    placement_reason: str = ""
    fetched_n: int = 0
    draft_n: int = 0
    draft_n_accepted: int = 0
    restored_n: int = 0
    restored_host_n: int = 0
    restored_store_n: int = 0
    priority: str = Priority.NORMAL.value
    resumed_n: int = 0
    load_ms: float = 0


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next part of one choice. Only an answer's last chunk has `usage` and `timings`."""

    request_id: str
    choice: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str | None = None
    """On the last chunk of the choice, `stop`, `length` or `tool_calls`."""
    usage: Usage | None = None
    timings: Timings | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str = ""
    prompt_logprobs: Collection[TokenLogprobs] = field(default_factory=list)
    prompt_usage: Usage | None = field(default=None, compare=False, repr=False)
    """Only within the router, on the first token's chunk: the usage before any answer."""
    priority: Priority | None = field(default=None, compare=False, repr=False)
    """Only within the router, up to the first token and on the last chunk: the tier that the answer names."""


@dataclass(frozen=True, slots=True)
class Choice:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: str
    reasoning: str
    tool_calls: list[ToolCall]
    stop_string: str = ""


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    aliases: list[str]
    context_tokens: int
    task: str = "generate"
    parent: str = ""
    takes_images: bool = False


def join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [replace(parts[0], arguments="".join(part.arguments for part in parts)) for parts in calls.values()]


def join_choices(chunks: Iterable[Chunk]) -> list[Choice]:
    choices: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        choices.setdefault(chunk.choice, []).append(chunk)
    return [
        Choice(
            index=index,
            text="".join(chunk.text for chunk in parts),
            token_ids=[token for chunk in parts for token in chunk.token_ids],
            logprobs=[entry for chunk in parts for entry in chunk.logprobs],
            finish_reason=parts[-1].finish_reason or "",
            reasoning="".join(chunk.reasoning for chunk in parts),
            tool_calls=join_calls(piece for chunk in parts for piece in chunk.tool_calls),
            stop_string=parts[-1].stop_string,
        )
        for index, parts in sorted(choices.items())
    ]


PRIORITY_CODES = {
    Priority.HIGH: pb.PRIORITY_HIGH,
    Priority.NORMAL: pb.PRIORITY_NORMAL,
    Priority.BACKGROUND: pb.PRIORITY_BACKGROUND,
}
_REASON_CODES = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}
_REASON_NAMES = {code: name for name, code in _REASON_CODES.items()}
_Flat = TypeVar("_Flat", Logprob, ToolCall, Usage, Timings)


def pack_chunk(chunk: Chunk) -> pb.Chunk:
    return pb.Chunk(
        request_id=chunk.request_id,
        choice=chunk.choice,
        text=chunk.text,
        token_ids=chunk.token_ids,
        logprobs=map(_pack_logprobs, chunk.logprobs),
        finish_reason=_REASON_CODES[chunk.finish_reason],
        usage=pb.Usage(**asdict(chunk.usage)) if chunk.usage else None,
        timings=pb.Timings(**asdict(chunk.timings)) if chunk.timings else None,
        reasoning=chunk.reasoning,
        tool_calls=[pb.ToolCall(**asdict(call)) for call in chunk.tool_calls],
        stop_string=chunk.stop_string,
        prompt_logprobs=map(_pack_logprobs, chunk.prompt_logprobs),
    )


def _pack_logprobs(entry: TokenLogprobs) -> pb.TokenLogprobs:
    chosen, *top = (
        pb.Logprob(token_id=each.token_id, text=each.text, logprob=each.logprob, utf8=each.utf8)
        for each in (entry.chosen, *entry.top)
    )
    return pb.TokenLogprobs(chosen=chosen, top=top)


def unpack_chunk(message: pb.Chunk) -> Chunk:
    return Chunk(
        request_id=message.request_id,
        choice=message.choice,
        text=message.text,
        token_ids=list(message.token_ids),
        logprobs=[_unpack_logprobs(entry) for entry in message.logprobs],
        finish_reason=_REASON_NAMES.get(message.finish_reason, "stop"),  # a newer server may know more reasons
        usage=_unpack(Usage, message.usage) if message.HasField("usage") else None,
        timings=_unpack(Timings, message.timings) if message.HasField("timings") else None,
        reasoning=message.reasoning,
        tool_calls=[_unpack(ToolCall, call) for call in message.tool_calls],
        stop_string=message.stop_string,
        prompt_logprobs=[_unpack_logprobs(entry) for entry in message.prompt_logprobs],
    )


def unpack_models(message: pb.ListModelsResponse) -> list[Model]:
    return [
        Model(
            each.name, list(each.aliases), each.context_tokens, each.task or "generate", each.parent, each.takes_images
        )
        for each in message.models
    ]


def _unpack_logprobs(entry: pb.TokenLogprobs) -> TokenLogprobs:
    return TokenLogprobs(_unpack(Logprob, entry.chosen), [_unpack(Logprob, other) for other in entry.top])


def _unpack(kind: type[_Flat], message: Any) -> _Flat:
    return kind(**{field.name: getattr(message, field.name) for field in fields(kind)})
