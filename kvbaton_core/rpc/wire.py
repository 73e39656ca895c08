"""Jobs and their events to and from the internal protobuf messages."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from typing import Any

from kvbaton_core.jobs import (
    Drafted,
    FinishReason,
    Image,
    Job,
    JobEvent,
    Priority,
    PromptLogprobs,
    Received,
    Recomputed,
    Refused,
    Sampling,
    Started,
    Token,
)
from kvbaton_core.stubs import worker_pb2 as pb

_MESSAGE_LOGPROBS = 1 << 16  # about half a megabyte


def pack_job(job: Job) -> pb.Job:
    return pb.Job(
        id=job.id,
        prompt=job.prompt,
        sampling=pb.JobSampling(**asdict(job.sampling)),
        cache_root=job.cache_root,
        choices=[pb.JobChoice(index=index, generated=tokens) for index, tokens in job.choices.items()],
        high_priority=job.priority is Priority.HIGH,
        background=job.priority is Priority.BACKGROUND,
        keep_seconds=job.keep_seconds,
        adapter=job.adapter,
        images=pack_images(job.images),
    )


def unpack_job(message: pb.Job) -> Job:
    sampling: dict[str, Any] = {field.name: getattr(message.sampling, field.name) for field in fields(Sampling)} | {
        "logit_bias": dict(message.sampling.logit_bias),
        "stop_token_ids": frozenset(message.sampling.stop_token_ids),
        "label_ids": tuple(message.sampling.label_ids),
    }
    sampling |= {name: None for name in ("logprobs", "prompt_logprobs") if not message.sampling.HasField(name)}
    choices = {choice.index: list(choice.generated) for choice in message.choices}
    prompt, root = list(message.prompt), message.cache_root
    unless_high = Priority.BACKGROUND if message.background else Priority.NORMAL
    priority = Priority.HIGH if message.high_priority else unless_high
    keep_seconds, adapter, images = message.keep_seconds, message.adapter, unpack_images(message.images)
    return Job(message.id, prompt, Sampling(**sampling), root, choices, priority, keep_seconds, adapter, images)


def pack_images(images: Iterable[Image]) -> list[pb.JobImage]:
    return [pb.JobImage(hash=it.hash, data=it.data, start=it.start, end=it.end, layout=it.layout) for it in images]


def unpack_images(messages: Iterable[pb.JobImage]) -> tuple[Image, ...]:
    return tuple(Image(each.hash, each.data, each.start, each.end, each.layout) for each in messages)


def pack_events(events: Iterable[JobEvent]) -> pb.JobEvents:
    return pb.JobEvents(events=[_pack_event(event) for event in events])


def pack_batches(events: list[JobEvent]) -> Iterator[pb.JobEvents]:
    """Packs the events in one message, or in several if prompts' log probabilities could take it past gRPC's limit."""
    first = logprobs = 0
    for index, event in enumerate(events):
        if isinstance(event, PromptLogprobs):
            if logprobs >= _MESSAGE_LOGPROBS:
                yield pack_events(events[first:index])
                first, logprobs = index, 0
            logprobs += len(event.logprobs)
    yield pack_events(events[first:])


def unpack_events(message: pb.JobEvents) -> list[JobEvent]:
    """Returns the events, less any of an unknown kind, which a newer worker may send during a rollout."""
    return [_unpack_event(event) for event in message.events if event.WhichOneof("kind")]


def _pack_event(event: JobEvent) -> pb.JobEvent:
    match event:
        case Token():
            token = pb.JobEvent.Token(
                choice=event.choice,
                position=event.position,
                token_id=event.token_id,
                finish_reason=event.finish_reason or "",
                logprob=event.logprob,
                top_logprobs=event.top_logprobs,
                at_seconds=event.at,
            )
            return pb.JobEvent(job_id=event.job_id, token=token)
        case Started(job_id, cached, at, host, store):
            started = pb.JobEvent.Started(cached_tokens=cached, at_seconds=at, from_host=host, from_store=store)
            return pb.JobEvent(job_id=job_id, started=started)
        case PromptLogprobs(job_id, start, width, token_ids, logprobs):
            rows = pb.JobEvent.PromptLogprobs(start=start, width=width, token_ids=token_ids, logprobs=logprobs)
            return pb.JobEvent(job_id=job_id, prompt_logprobs=rows)
        case Recomputed(job_id, tokens):
            return pb.JobEvent(job_id=job_id, recomputed=pb.JobEvent.Recomputed(tokens=tokens))
        case Drafted(job_id, tokens, accepted):
            return pb.JobEvent(job_id=job_id, drafted=pb.JobEvent.Drafted(tokens=tokens, accepted=accepted))
        case Received(job_id, size_bytes, wait_ms):
            return pb.JobEvent(job_id=job_id, received=pb.JobEvent.Received(size_bytes=size_bytes, wait_ms=wait_ms))
        case Refused(job_id, reason, unsupported):
            return pb.JobEvent(job_id=job_id, refused=pb.JobEvent.Refused(reason=reason, unsupported=unsupported))


def _unpack_event(message: pb.JobEvent) -> JobEvent:
    match message.WhichOneof("kind"):
        case "token":
            token = message.token
            return Token(
                message.job_id,
                token.choice,
                token.position,
                token.token_id,
                FinishReason(token.finish_reason) if token.finish_reason else None,
                token.logprob if token.HasField("logprob") else None,
                dict(token.top_logprobs),
                token.at_seconds,
            )
        case "started":
            it = message.started
            return Started(message.job_id, it.cached_tokens, it.at_seconds, it.from_host, it.from_store)
        case "prompt_logprobs":
            rows = message.prompt_logprobs
            token_ids, logprobs = array("I", rows.token_ids), array("f", rows.logprobs)
            return PromptLogprobs(message.job_id, rows.start, rows.width, token_ids, logprobs)
        case "recomputed":
            return Recomputed(message.job_id, message.recomputed.tokens)
        case "drafted":
            return Drafted(message.job_id, message.drafted.tokens, message.drafted.accepted)
        case "received":
            return Received(message.job_id, message.received.size_bytes, message.received.wait_ms)
        case _:
            return Refused(message.job_id, message.refused.reason, message.refused.unsupported)
