"""The load that a router has booked on each worker, from a request's placement until it ends."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from kvbaton_core.balance import Demand, colocated_prefill_seconds, decode_token_seconds, prefill_seconds
from kvbaton_core.jobs import Priority
from kvbaton_core.registry.interface import WorkerRecord
from kvbaton_core.settings import PlacementMode
from router.scheduling.interface import Candidate, Placement, RequestShape

USUAL_ANSWER_TOKENS = 256  # max_tokens is often the whole context, which says nothing about the load to come
_USUAL_OVER_REQUESTS = 32


@dataclass(slots=True)
class BackgroundLoad:
    """A worker's background requests. They yield to all others, so nothing but their own placement reads this."""

    prompts: int = 0
    prefill_load: int = 0
    kv_load: int = 0


@dataclass(eq=False, slots=True, kw_only=True)
class WorkerLoad:
    record: WorkerRecord
    prefill_load: int = 0
    """Tokens that it has yet to prefill."""
    decode_load: int = 0
    """Tokens in the contexts of its streams, each with its own count of a shared prefix."""
    prompts: int = 0
    """Requests that it has yet to give a token."""
    streams: int = 0
    kv_load: int = 0
    """Tokens of KV that its streams are expected to hold."""
    prefixes: Counter[Hashable] = field(default_factory=Counter)
    """How many of its streams began with each cached prefix, which `kv_load` counts once."""
    adapters: dict[str, set[str]] = field(default_factory=dict)
    """The ids of the jobs that it runs for this router with each LoRA adapter, by the adapter's hash."""
    others_prefill_load: int = 0
    """Booked by other routers, as of a moment ago."""
    others_decode_load: int = 0
    others_streams: int = 0
    background: BackgroundLoad = field(default_factory=BackgroundLoad)

    def begin_adapter_job(self, adapter: str, job_id: str) -> None:
        self.adapters.setdefault(adapter, set()).add(job_id)

    def end_adapter_job(self, adapter: str, job_id: str) -> None:
        """Forgets the job, and its adapter if it was the last. Ending it twice is harmless."""
        self.adapters.get(adapter, set()).discard(job_id)
        if not self.adapters.get(adapter):
            self.adapters.pop(adapter, None)


W_co = TypeVar("W_co", bound=WorkerLoad, covariant=True)


@dataclass(slots=True)
class ClusterLoad(Generic[W_co]):
    """The load on one model's workers, with the mode and the targets by which its requests are placed."""

    workers: Mapping[str, W_co]
    mode: PlacementMode
    ttft: float
    tpot: float
    demand: Demand | None = None
    """What requests have asked of each pool since the supervisor last took this."""
    router_count: int = 1
    """This router, and the others that have load booked."""
    priority_requests: int = 0
    """Requests of high priority that have yet to get a token."""
    usual_prefill_tokens: float = 0
    """The moving average of the prompt tokens that a request leaves to compute."""
    on_release: Callable[[], None] = lambda: None


def answer_tokens(request: RequestShape) -> int:
    """Returns the tokens that are booked for all of a request's choices before their lengths are known."""
    return request.choice_count * min(request.sampling.max_tokens, USUAL_ANSWER_TOKENS)


def prompt_kv(worker: WorkerLoad, request: RequestShape, candidate: Candidate) -> int:
    """Returns the KV that a prompt adds to a worker. A cached prefix counts, unless another stream has pinned it."""
    return candidate.uncached_tokens if candidate.prefix in worker.prefixes else len(request.prompt)


class Booking(Generic[W_co]):
    """A placement whose load is counted on its workers until it is released. Releasing twice is harmless."""

    def __init__(
        self, cluster: ClusterLoad[W_co], request: RequestShape, placement: Placement, generated: Sequence[int] = ()
    ) -> None:
        """`generated` is for a request that has had a token: the length of each choice that has not ended."""
        self.placement = placement
        self.prefill = cluster.workers[placement.prefill.id]
        self.decode = cluster.workers[placement.decode.id]
        self._cluster = cluster
        self._released = False
        self._is_high = request.priority is Priority.HIGH
        # After a prefix fetch, the prefill worker has what the source had.
        cache_at_prefill = placement.prefix_source or placement.prefill
        cache_at_decode = placement.decode if placement.is_split else cache_at_prefill
        lengths = generated or (0,) * request.choice_count
        assumed_length, recomputed = min(request.sampling.max_tokens, USUAL_ANSWER_TOKENS), sum(generated)
        answer = sum(max(assumed_length, length) for length in lengths)

        self._prefill_tokens = cache_at_prefill.tokens_to_compute + recomputed
        self._cached_tokens = len(request.prompt) - cache_at_decode.uncached_tokens
        self._prefix = cache_at_decode.prefix
        self._context_tokens = len(request.prompt) + answer
        self._streams = len(lengths) if request.sampling.max_tokens > 1 else 0
        self._tokens_expected = answer - recomputed
        self._token_seconds = 0.0
        self._is_whole = cluster.mode == "colocated" or bool(self.decode.record.kv_format.immovable)

        cluster.priority_requests += self._is_high
        cluster.usual_prefill_tokens += (self._prefill_tokens - cluster.usual_prefill_tokens) / _USUAL_OVER_REQUESTS
        self.prefill.prompts += 1
        self.prefill.prefill_load += self._prefill_tokens
        self.decode.streams += self._streams
        self.decode.decode_load += self._context_tokens
        self.decode.kv_load += prompt_kv(self.decode, request, cache_at_decode) + answer
        if self._cached_tokens:
            self.decode.prefixes[self._prefix] += 1
        if cluster.demand:  # counted now, so that a shift in traffic shows at once, and corrected at the release
            self._token_seconds = decode_token_seconds(self.decode.record, cluster.tpot, self._context_tokens)
            decode = self._token_seconds * (self._tokens_expected - len(lengths))  # prefill gives each choice one
            record, prompt = self.prefill.record, len(request.prompt) + recomputed
            if self._is_whole:
                prefill = colocated_prefill_seconds(record, cluster.tpot, prompt, self._prefill_tokens)
                cluster.demand.add(0, 0, 1, whole=prefill + decode)
            else:
                cluster.demand.add(prefill_seconds(record, prompt, self._prefill_tokens), decode, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def note_token(self, position: int, count: int = 1) -> None:
        """Counts `count` tokens of one choice, the last at `position`. The first token ends the prefill."""
        self._release_prefill()
        self._tokens_expected -= count
        if (unbooked := min(count, position + 1 - USUAL_ANSWER_TOKENS)) > 0:
            self._context_tokens += unbooked
            self.decode.decode_load += unbooked
            self.decode.kv_load += unbooked

    def release(self) -> None:
        if self._released:
            return
        self._released = True
        self._release_prefill()
        self.decode.streams -= self._streams
        self.decode.decode_load -= self._context_tokens
        self.decode.kv_load -= self._context_tokens - self._cached_tokens
        if self._cached_tokens:
            self.decode.prefixes[self._prefix] -= 1
            if not self.decode.prefixes[self._prefix]:
                del self.decode.prefixes[self._prefix]
                self.decode.kv_load -= self._cached_tokens
        if (demand := self._cluster.demand) and self._is_whole:
            demand.whole -= self._token_seconds * self._tokens_expected
        elif demand:
            demand.decode -= self._token_seconds * self._tokens_expected
        self._cluster.on_release()

    def _release_prefill(self) -> None:
        if self._prefill_tokens:  # never 0 while booked, since a prompt's last token is always computed
            self._cluster.priority_requests -= self._is_high
            self.prefill.prompts -= 1
            self.prefill.prefill_load -= self._prefill_tokens
            self._prefill_tokens = 0
            self._cluster.on_release()
