"""Places background requests, and books them apart, so that no other request's placement or wait depends on them.

They always run colocated. A hand-off holds pages on two workers that neither could take back, and has deadlines that a
pause would miss.
"""

from collections.abc import Collection, Sequence

from kvbaton_core.engine.background import spare_seconds
from router.scheduling.interface import Candidate, Placement, Reason, RequestShape
from router.scheduling.load import USUAL_ANSWER_TOKENS, Booking, ClusterLoad, W_co, WorkerLoad, answer_tokens
from router.scheduling.placement import NoCapacity

_PROMPTS_AHEAD = 4  # on an idle worker; the rest wait in the router, where they can still go to any worker
_PAGE_SHARE = 0.5  # the rest is for bursts, and for the prefixes that other requests have cached


class BackgroundBooking(Booking[W_co]):
    def __init__(
        self, cluster: ClusterLoad[W_co], request: RequestShape, placement: Placement, generated: Sequence[int] = ()
    ) -> None:
        self.placement = placement
        self.prefill = self.decode = cluster.workers[placement.decode.id]
        self._cluster = cluster
        self._load = self.decode.background
        self._prefill_tokens = placement.decode.tokens_to_compute + sum(generated)
        self._kv_tokens = len(request.prompt) + max(answer_tokens(request), sum(generated))
        self._load.prompts += 1
        self._load.prefill_load += self._prefill_tokens
        self._load.kv_load += self._kv_tokens

    def note_token(self, position: int, count: int = 1) -> None:
        self._release_prefill()
        if position >= USUAL_ANSWER_TOKENS:
            self._kv_tokens += count
            self._load.kv_load += count

    def release(self) -> None:
        self._release_prefill()
        self._load.kv_load -= self._kv_tokens
        self._kv_tokens = 0
        self._cluster.on_release()

    def _release_prefill(self) -> None:
        if self._prefill_tokens:
            self._load.prompts -= 1
            self._load.prefill_load -= self._prefill_tokens
            self._prefill_tokens = 0
            self._cluster.on_release()


def try_place_background(
    cluster: ClusterLoad[W_co],
    request: RequestShape,
    candidates: list[Candidate],
    held: Collection[str] = (),
    long_queues: bool = True,
) -> Booking[W_co] | NoCapacity:
    """Books the least busy worker that has time and pages to spare, or says what is lacking, as `try_place` does."""
    with_time = [each for each in candidates if each.fits_answer and _has_time(cluster, each)]
    if not with_time:
        return NoCapacity()
    tokens = len(request.prompt) + answer_tokens(request)
    free = [each for each in with_time if each.id not in held]
    if with_pages := [each for each in free if _has_pages(cluster.workers[each.id], each, tokens)]:
        return BackgroundBooking(cluster, request, _least_busy(cluster, with_pages, "background"))
    return NoCapacity("decode_memory", _least_busy(cluster, free or with_time, "background").decode.id)


def place_background_again(
    cluster: ClusterLoad[W_co], request: RequestShape, candidates: list[Candidate], generated: Sequence[int]
) -> Booking[W_co]:
    """Books the least busy worker, whatever its capacity. Some candidate must fit the answer."""
    fitting = [each for each in candidates if each.fits_answer]
    return BackgroundBooking(cluster, request, _least_busy(cluster, fitting, "recovery"), generated)


def _least_busy(cluster: ClusterLoad[WorkerLoad], candidates: list[Candidate], reason: Reason) -> Placement:
    def busyness(candidate: Candidate) -> tuple[bool, float]:
        background = cluster.workers[candidate.id].background
        return not _is_idle(candidate), candidate.compute_cost_with(background.prefill_load, background.kv_load)

    best = min(candidates, key=busyness)
    return Placement(best, best, reason)


def _is_idle(candidate: Candidate) -> bool:
    return not (candidate.prefill_load or candidate.decode_load)


def _has_time(cluster: ClusterLoad[WorkerLoad], candidate: Candidate) -> bool:
    """Returns whether the worker would start on the prompt soon."""
    worker = cluster.workers[candidate.id]
    background, record = worker.background, worker.record
    if _is_idle(candidate):
        return background.prompts < _PROMPTS_AHEAD or background.prefill_load < record.step_tokens
    if candidate.prefill_load or background.prompts:
        return False
    streams = worker.streams + worker.others_streams
    return spare_seconds(record.step_cost, cluster.tpot, streams, candidate.decode_load) > 0


def _has_pages(worker: WorkerLoad, candidate: Candidate, tokens: int) -> bool:
    """Returns whether so many tokens fit the share of the pages that other requests leave. A lone job may take all."""
    capacity = worker.record.page_count * worker.record.kv_format.block_size
    if candidate.decode_load > _PAGE_SHARE * capacity:  # slower steps would keep those streams' pages for longer
        return False
    left = capacity - candidate.decode_load
    if not worker.background.kv_load:
        return tokens <= left or _is_idle(candidate)
    return worker.background.kv_load + tokens <= _PAGE_SHARE * left
