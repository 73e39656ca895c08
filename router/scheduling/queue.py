"""The queue in front of the workers. A request is booked or refused here, before any of its prompt is computed.

Within a tenant, requests go in order of arrival whatever their size. Among tenants, the next is the one that will then
have been served the fewest tokens for its weight, and a tenant earns no credit by staying away. A request that lacks
decode capacity holds one worker, and other tenants may pass it on their way to the rest. A request that no worker
can run for now, as for lack of its adapter, keeps its place and holds up nobody.
"""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Priority
from router.errors import overloaded
from router.scheduling.interface import Candidate, Clock, RequestShape, Shortage, Timer
from router.scheduling.load import Booking, ClusterLoad, WorkerLoad, answer_tokens
from router.scheduling.placement import NoCapacity, try_place

_RATE_SAMPLES = 64
_LEAST_RATE_SAMPLES = 8
_RATE_KEEPS_SECONDS = 60
_TENANTS_TRIED = 4
_RECORDED_REFUSAL_SECONDS = 1
_MOST_REFUSALS_DUE = 16

W = TypeVar("W", bound=WorkerLoad)
_QueueKey = tuple[str, Priority]  # a tenant's high requests queue apart, so as not to wait behind its long prompts
_Place = Callable[[ClusterLoad[W], RequestShape, list[Candidate], set[str], bool], Booking[W] | NoCapacity]


@dataclass(eq=False, slots=True)
class QueueEntry(Generic[W]):
    request: RequestShape
    tenant: str
    timeout: float
    candidates: Callable[[], list[Candidate]]
    on_result: Callable[[Booking[W] | Exception], None]
    """Called once, with a booking that the callee must release or with an error, unless the entry is cancelled."""
    on_blocked: Callable[[], None] | None = None
    """Called once, if the request is at the front of the queue and no worker has capacity for it."""
    weight: float = 1
    """The share of its tenant and priority, from now on."""
    prefer: Callable[[list[Candidate]], list[Candidate]] | None = None
    """Picks the candidates to try first. The rest get the request only if these have no capacity."""
    is_stranded: Callable[[], bool] | None = None
    """For a request that only some workers can run: whether there is none of those now."""
    waited_seconds: float = 0
    waited_for: Shortage = ""
    tokens: int = field(init=False)
    key: _QueueKey = field(init=False)
    queued_at: float = 0
    timer: Timer | None = None
    held_a_worker: bool = False
    """Whether, when it was last tried, it was the first in line for decode capacity."""

    def __post_init__(self) -> None:
        self.tokens = len(self.request.prompt) + answer_tokens(self.request)
        self.key = self.tenant, self.request.priority


class _DrainRate:
    """How fast the queue has moved lately. Time in which nobody waited does not count."""

    def __init__(self) -> None:
        self._samples: deque[tuple[int, float]] = deque(maxlen=_RATE_SAMPLES)
        self._last_at = -math.inf

    def note(self, tokens: int, queued_at: float, now: float) -> None:
        if queued_at - self._last_at > _RATE_KEEPS_SECONDS:
            self._samples.clear()
        self._samples.append((tokens, now - max(self._last_at, queued_at)))
        self._last_at = now

    def seconds_for(self, tokens: float, now: float) -> float:
        if len(self._samples) < _LEAST_RATE_SAMPLES or now - self._last_at > _RATE_KEEPS_SECONDS:
            return 0
        served, seconds = map(sum, zip(*self._samples, strict=True))
        return float(tokens * seconds / served)


class RequestQueue(Generic[W]):
    def __init__(self, cluster: ClusterLoad[W], clock: Clock, place: _Place[W] = try_place) -> None:
        self.waiting = 0
        self.cluster = cluster
        self._clock = clock
        self._place = place
        self._queues: dict[_QueueKey, deque[QueueEntry[W]]] = {}  # only those that are not empty
        self._queued_tokens: Counter[_QueueKey] = Counter()
        self._weights: dict[_QueueKey, float] = {}
        self._served: dict[_QueueKey, float] = defaultdict(float)  # tokens over weight
        self._held_tokens: dict[_QueueKey, int] = {}  # the largest request that held a worker and left, until charged
        self._timed_out: set[_QueueKey] = set()  # since they were last admitted
        self._virtual_time = 0.0  # as in start-time fair queueing: no tenant counts as served less
        self._rate = _DrainRate()
        self._shortage: Shortage = ""  # what last held up the front of the queue, and so those behind it
        self._woken = False
        self._refused_at = -math.inf
        self._refusals_due = 0  # admissions that no recorded refusal has yet matched
        cluster.on_release = self.wake

    def submit(self, entry: QueueEntry[W]) -> None:
        """Books the request now, queues it, or refuses it because the queue is longer than its timeout."""
        if entry.key not in self._queues:  # or each arrival would push back its own tenant's oldest request
            # A tenant whose turn takes longer to come than its timeout keeps what it has waited, for one request.
            credit = entry.tokens / entry.weight if entry.key in self._timed_out else 0
            self._served[entry.key] = max(self._served[entry.key], self._virtual_time - credit)
        if entry.weight != self._weights.get(entry.key):
            self._set_weight(entry.key, entry.weight)
        if not self._queues and (result := self._try(entry, set())):
            self._grant(entry, result)
        elif error := self._too_long(entry.key, entry.timeout):
            entry.waited_for = self._shortage
            self._refuse(entry, error)
        else:
            self._enqueue(entry)

    def early_refusal(self, tenant: str, priority: Priority, timeout: float) -> KvbatonError | None:
        """Returns the refusal that `submit` would give, so that no time goes on tokenizing the request.

        Only those of `submit` leave the records that the doctor reads. So one is left to it for each admission, which
        lets refusals be up to half of the records, and at least one a second.
        """
        is_recent = self._clock.time() - self._refused_at < _RECORDED_REFUSAL_SECONDS
        error = self._too_long((tenant, priority), timeout) if is_recent and not self._refusals_due else None
        if error:
            self._count_refusal(priority)
        return error

    def cancel(self, entry: QueueEntry[W]) -> None:
        """Takes out an entry that is still waiting."""
        self._remove(entry)
        # A request that never fits must not hold a worker for free. But the tenant's next one inherits its turn, and
        # the two are charged as one: in a queue that keeps timing out, it would otherwise pay for turns it never had.
        if entry.held_a_worker:
            self._held_tokens[entry.key] = max(self._held_tokens.get(entry.key, 0), entry.tokens)
        if entry.key not in self._queues:
            self._charge(entry.key, 0)
        self.wake()

    def wake(self) -> None:
        """Has the queue look for capacity again, once the caller is done."""
        if self._queues and not self._woken:
            self._woken = True
            self._clock.call_later(0, self._admit_all)

    def _set_weight(self, key: _QueueKey, weight: float) -> None:
        """Also rescales the tenant's lead over the others, which under a tiny weight could keep it last for hours."""
        lead_tokens = (self._served[key] - self._virtual_time) * self._weights.get(key, weight)
        self._served[key], self._weights[key] = self._virtual_time + lead_tokens / weight, weight

    def _charge(self, key: _QueueKey, tokens: int) -> None:
        self._served[key] += max(tokens, self._held_tokens.pop(key, 0)) / self._weights[key]

    def _served_after(self, entry: QueueEntry[W]) -> float:
        return self._served[entry.key] + entry.tokens / self._weights[entry.key]

    def _enqueue(self, entry: QueueEntry[W]) -> None:
        queue = self._queues.setdefault(entry.key, deque())
        queue.append(entry)
        self._queued_tokens[entry.key] += entry.tokens
        self.waiting += 1
        entry.queued_at = self._clock.time()
        if entry.timeout < math.inf:
            entry.timer = self._clock.call_later(entry.timeout, partial(self._time_out, entry))
        if self.waiting > 1 and _head(queue) is entry:  # it may pass the others
            self._admit_all()

    def _remove(self, entry: QueueEntry[W]) -> None:
        self._queues[entry.key].remove(entry)
        self._queued_tokens[entry.key] -= entry.tokens
        if not self._queues[entry.key]:
            del self._queues[entry.key]
        self.waiting -= 1
        entry.waited_seconds, entry.waited_for = self._clock.time() - entry.queued_at, self._shortage
        if entry.timer:
            entry.timer.cancel()

    def _admit_all(self) -> None:
        self._woken = False
        while self._admit_next():
            pass

    def _admit_next(self) -> bool:
        """Admits the first request that has capacity, of those at the front. Returns whether one has left."""
        heads, held, long_queues = list(filter(None, map(_head, self._queues.values()))), set[str](), True
        for entry in heapq.nsmallest(_TENANTS_TRIED, heads, self._served_after):
            if result := self._try(entry, held, long_queues):
                self._remove(entry)
                self._rate.note(entry.tokens, entry.queued_at, self._clock.time())
                self._grant(entry, result)
                return True
            long_queues &= self._shortage != "prefill"  # or cached prompts could keep the workers full for good
        return False

    def _try(self, entry: QueueEntry[W], held: set[str], long_queues: bool = True) -> Booking[W] | Exception | None:
        """Returns the entry's booking. Otherwise adds the worker that it waits for to `held`."""
        try:
            candidates = entry.candidates()
            if entry.prefer and len(preferred := entry.prefer(candidates)) < len(candidates):
                result = self._place(self.cluster, entry.request, preferred, held, long_queues)
                if isinstance(result, Booking):
                    return result
            result = self._place(self.cluster, entry.request, candidates, held, long_queues)
            if not isinstance(result, Booking) and (on_blocked := entry.on_blocked):
                entry.on_blocked = None
                on_blocked()
        except Exception as error:  # it fails this request, and not whoever woke the queue
            return error
        if isinstance(result, Booking):
            return result
        self._shortage = result.shortage
        if result.decode_worker:
            entry.held_a_worker = not held
            held.add(result.decode_worker)
        return None

    def _grant(self, entry: QueueEntry[W], result: Booking[W] | Exception) -> None:
        self._virtual_time = max(self._virtual_time, self._served[entry.key])
        self._charge(entry.key, entry.tokens)
        self._timed_out.discard(entry.key)
        self._refusals_due = min(self._refusals_due + 1, _MOST_REFUSALS_DUE)
        entry.on_result(result)

    def _time_out(self, entry: QueueEntry[W]) -> None:
        self.cancel(entry)
        self._timed_out.add(entry.key)
        problem = f"no worker had room in the {entry.timeout:.3g} s that this request may wait"
        self._refuse(entry, _busy(problem, self._expected_wait(entry.key) - entry.timeout))

    def _refuse(self, entry: QueueEntry[W], error: KvbatonError) -> None:
        self._refused_at, self._refusals_due = self._clock.time(), max(0, self._refusals_due - 1)
        self._count_refusal(entry.request.priority)
        entry.on_result(error)

    def _count_refusal(self, priority: Priority) -> None:
        if self.cluster.demand and priority is not Priority.BACKGROUND:  # no worker is added for what can wait
            self.cluster.demand.refused += 1

    def _too_long(self, key: _QueueKey, timeout: float) -> KvbatonError | None:
        if (seconds := self._expected_wait(key)) <= timeout:
            return None
        problem = f"the queue is about {seconds:.1f} s long, and this request may wait {timeout:.3g} s"
        return _busy(problem, seconds - timeout)

    def _expected_wait(self, key: _QueueKey) -> float:
        """Returns the wait behind the tenant's queue. With none it is 0, so a wrong rate keeps nobody out for good."""
        if key not in self._queues or not _head(self._queues[key]):
            return 0
        queued, weights = self._queued_tokens, self._weights
        tokens_ahead = sum(min(queued[other], queued[key] * weights[other] / weights[key]) for other in self._queues)
        return self._rate.seconds_for(tokens_ahead, self._clock.time())


def _head(queue: deque[QueueEntry[W]]) -> QueueEntry[W] | None:
    """Returns the first entry that some worker can run."""
    for entry in queue:
        if not (entry.is_stranded and entry.is_stranded()):
            return entry
    return None


def _busy(problem: str, retry_after_seconds: float) -> KvbatonError:
    return overloaded(f"the cluster is busy: {problem}", retry_after_seconds)
