"""Places a request on workers that have capacity for it, by `auto`'s forecasts or on the least loaded."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton_core.jobs import Priority
from router.scheduling.auto import cheapest, prefix_source, shortlist, unpaired_as_decode
from router.scheduling.interface import Candidate, Placement, RequestShape, Shortage
from router.scheduling.least_loaded import least_loaded
from router.scheduling.load import Booking, ClusterLoad, W_co, WorkerLoad, answer_tokens, prompt_kv

# A worker's own queue is first come, first served, so it is kept just long enough that the worker never runs dry.
_PROMPTS_AHEAD = 4
_STEPS_AHEAD = 4
_WARM_QUEUES = 4  # times as long for a prompt that it has cached, or a busy spell would copy every prefix everywhere
_PRIORITY_REQUESTS = _PROMPTS_AHEAD - 1  # may join full queues: too few to keep one full by themselves
# Past a TPOT of both of these, one more stream adds next to no throughput, and makes every other one later.
_MOST_TPOT_IN_TARGETS = 2
_MOST_TPOT_IN_BASE_STEPS = 5
_LEAST_STREAMS = 8


class NoCapacity(NamedTuple):
    shortage: Shortage = "prefill"
    decode_worker: str | None = None
    """The worker whose decode capacity the request waits for, if that is what it lacks."""


def try_place(
    cluster: ClusterLoad[W_co],
    request: RequestShape,
    candidates: list[Candidate],
    held: Collection[str] = (),
    long_queues: bool = True,
) -> Booking[W_co] | NoCapacity:
    """Books the best placement that has capacity, or says what is lacking. `held` workers take no new stream.

    With `long_queues`, a worker that has the prompt cached may take it on top of its usual queue.
    """
    found = _Search(cluster, request, held, long_queues).best(candidates)
    return Booking(cluster, request, found) if isinstance(found, Placement) else found


@dataclass(slots=True)
class _Search:
    """One request's search for a placement."""

    cluster: ClusterLoad[WorkerLoad]
    request: RequestShape
    held: Collection[str]
    long_queues: bool

    def best(self, candidates: list[Candidate]) -> Placement | NoCapacity:
        if not any(each.fits_answer for each in candidates):
            return NoCapacity()
        if self.cluster.mode == "auto":
            listed = shortlist(candidates)
            if self.request.sampling.max_tokens > 1 and all(map(self._is_metered, listed)):
                return self._by_forecast(listed, candidates) or self._least_loaded(candidates)
            candidates = unpaired_as_decode(candidates, candidates)
        found = self._least_loaded(candidates)
        if isinstance(found, NoCapacity) and (free := self._with_capacity(candidates)):
            found = self._least_loaded(free)
        return self._with_fetch(found, candidates) if isinstance(found, Placement) else found

    def _with_fetch(self, placement: Placement, candidates: list[Candidate]) -> Placement:
        """Adds a fetch where it pays, in a cluster with tiers: one host's memory is out of the others' reach."""
        if not (self.cluster.workers[placement.prefill.id].record.tiers and all(map(self._is_metered, candidates))):
            return placement
        source = prefix_source(self.cluster, self.request, placement.prefill, candidates)
        return placement._replace(prefix_source=source)

    def _by_forecast(self, listed: list[Candidate], everyone: list[Candidate]) -> Placement | None:
        def cheapest_of(among: list[Candidate]) -> Placement | None:
            among = unpaired_as_decode(among, everyone)
            coldest = max(each.tokens_to_compute for each in among)

            def can_prefill(each: Candidate) -> bool:
                return self._can_prefill(each, _WARM_QUEUES if self.long_queues and each.is_far_warmer(coldest) else 1)

            return cheapest(self.cluster, self.request, among, can_prefill, self._can_decode)

        if (placement := cheapest_of(listed)) or listed is everyone:
            return placement
        return cheapest_of(list(filter(self._is_metered, everyone)))

    def _least_loaded(self, candidates: list[Candidate]) -> Placement | NoCapacity:
        placement = least_loaded(self.request.sampling.max_tokens, candidates, self.cluster.mode)
        if not self._can_decode(decode := placement.decode):
            has_time = self._has_step_time(self.cluster.workers[decode.id])
            return NoCapacity("decode_memory" if has_time else "decode_time", decode.id)
        return placement if self._can_prefill(placement.prefill) else NoCapacity()

    def _with_capacity(self, candidates: list[Candidate]) -> list[Candidate]:
        """Returns the candidates with capacity for their part, or none if a split would then lack a pool."""
        if self.cluster.mode != "colocated":
            if self.request.sampling.max_tokens == 1:  # it needs nothing of the decode pool
                candidates = [each for each in candidates if each.role == "prefill"] or candidates
            if _has_both_pools(candidates):
                has_capacity = {"prefill": self._can_prefill, "decode": self._can_decode}
                free = [each for each in candidates if has_capacity[each.role](each)]
                return free if _has_both_pools(free) else []
        return [each for each in candidates if self._can_prefill(each) and self._can_decode(each)]

    def _is_metered(self, candidate: Candidate) -> bool:
        return self.cluster.workers[candidate.id].record.step_cost.per_token > 0

    def _can_prefill(self, candidate: Candidate, queues: int = 1) -> bool:
        worker = self.cluster.workers[candidate.id]
        most_prompts, most_tokens = queues * _PROMPTS_AHEAD, queues * _STEPS_AHEAD * worker.record.step_tokens
        if worker.prompts < most_prompts or worker.prefill_load < most_tokens:
            return True
        return self.request.priority is Priority.HIGH and self.cluster.priority_requests < _PRIORITY_REQUESTS

    def _can_decode(self, candidate: Candidate) -> bool:
        if not candidate.fits_answer or candidate.id in self.held:
            return False
        worker = self.cluster.workers[candidate.id]
        return not worker.kv_load or (self._has_pages(worker, candidate) and self._has_step_time(worker))

    def _has_pages(self, worker: WorkerLoad, candidate: Candidate) -> bool:
        """Returns whether the KV fits this router's share: what the others leave, but at least an even one."""
        capacity = worker.record.page_count * worker.record.kv_format.block_size
        share = max(capacity - worker.others_decode_load, capacity / self.cluster.router_count)
        return worker.kv_load + prompt_kv(worker, self.request, candidate) + answer_tokens(self.request) <= share

    def _has_step_time(self, worker: WorkerLoad) -> bool:
        """Returns whether the worker's decode step is short enough for one more stream. Routers share it like pages."""
        if worker.streams < _LEAST_STREAMS:
            return True
        rates, routers = worker.record.step_cost, self.cluster.router_count
        streams, context = worker.streams + worker.others_streams, worker.decode_load + worker.others_decode_load
        at_even_shares = rates.decode_step(worker.streams * routers, worker.decode_load * routers)
        limit = max(_MOST_TPOT_IN_TARGETS * self.cluster.tpot, _MOST_TPOT_IN_BASE_STEPS * rates.base)
        return min(rates.decode_step(streams, context), at_even_shares) <= limit


def _has_both_pools(candidates: list[Candidate]) -> bool:
    return len({each.role for each in candidates if each.role == "prefill" or each.fits_answer}) == 2
