"""The retry rules: where a request goes after a worker drops it, and when to give up on it."""

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.jobs import Priority, Refused
from kvbaton_core.registry.interface import WorkerRecord
from router.scheduling.background import place_background_again
from router.scheduling.interface import Candidate, Clock, RequestShape
from router.scheduling.least_loaded import least_loaded
from router.scheduling.load import Booking, ClusterLoad, W_co

_MOST_REFUSALS = 5
_SPLIT_FAILURES = 2  # then it runs colocated, where it can queue for pages, which a split request cannot
_TOTAL_TRIES_FACTOR = 4  # of `max_tries`, for a request that gets a little further on each worker that it kills


class WorkerError(Exception):
    """This worker will not finish the job, but another might."""

    def __init__(self, worker: WorkerRecord, reason: str) -> None:
        super().__init__(f"worker {worker.id} dropped the request: {reason}")
        self.worker = worker
        self.reason = reason


class WorkerLostError(WorkerError):
    """The worker died, hung or was cut off."""


class WorkerRefusedError(WorkerError):
    def __init__(self, worker: WorkerRecord, refusal: Refused) -> None:
        super().__init__(worker, refusal.reason)
        self.unsupported = refusal.unsupported


class RetryState:
    """One request's failures. A lost worker costs a try, since the request may have killed it."""

    def __init__(self, max_tries: int, recovery_seconds: float, clock: Clock) -> None:
        self.last_error: WorkerError | None = None
        self._max_tries = max_tries
        self._recovery_seconds = recovery_seconds
        self._clock = clock
        self._failed_workers: set[str] = set()
        self._failures = self._refusals = self._losses = self._losses_in_a_row = 0
        self._give_up_at: float | None = None

    @property
    def on_last_try(self) -> bool:
        last_in_a_row = 0 < self._losses_in_a_row == self._max_tries - 1  # a first try is never a last try
        return last_in_a_row or self._losses == _TOTAL_TRIES_FACTOR * self._max_tries - 1

    def note_progress(self) -> None:
        """Forgives the losses in a row: a few more tokens suggest that they were not this request's doing."""
        self._losses_in_a_row = 0

    def note_failure(self, error: WorkerError, had_job: bool) -> None:
        """Counts a failed attempt. Raises `KvbatonError` if that was one too many."""
        self._failed_workers.add(error.worker.id)
        self.last_error = error.with_traceback(None)  # whose frames would keep the request in memory, in a cycle
        self._failures += 1
        if had_job:
            self._give_up_at = None
        if isinstance(error, WorkerRefusedError):
            self._note_refusal(error)
        elif had_job and not error.worker.draining:
            self._note_loss(error)

    def check_workers(self, candidates: list[Candidate]) -> bool:
        """Returns whether any worker fits the request. Raises `KvbatonError` if none has for `recovery_seconds`."""
        if self._give_up_at is None:
            self._give_up_at = self._clock.time() + self._recovery_seconds
        if any(each.fits_answer for each in candidates):
            return True
        if self._clock.time() >= self._give_up_at:
            message = f"no worker could take the request for {self._recovery_seconds:g} s (recovery_seconds)"
            raise KvbatonError(StatusCode.UNAVAILABLE, f"{message}; {self.last_error}" if self.last_error else message)
        return False

    def place_again(
        self, cluster: ClusterLoad[W_co], request: RequestShape, candidates: list[Candidate], generated: list[int]
    ) -> Booking[W_co]:
        """Books the least loaded workers that have not failed it yet. Having been admitted, it does not queue again."""
        untried = [each for each in candidates if each.id not in self._failed_workers]
        among = untried if any(each.fits_answer for each in untried) else candidates
        if request.priority is Priority.BACKGROUND:
            return place_background_again(cluster, request, among, generated)
        may_split = self._failures < _SPLIT_FAILURES and not self.on_last_try and not generated
        placement = least_loaded(request.sampling.max_tokens, among, cluster.mode if may_split else "colocated")
        return Booking(cluster, request, placement._replace(reason="recovery"), generated)

    def _note_refusal(self, error: WorkerRefusedError) -> None:
        self._refusals += 1
        if self._refusals == _MOST_REFUSALS:
            if error.unsupported:
                raise invalid(error.reason)
            raise KvbatonError(StatusCode.UNAVAILABLE, f"gave up after {_MOST_REFUSALS} refusals; {error}")

    def _note_loss(self, error: WorkerError) -> None:
        self._losses += 1
        self._losses_in_a_row += 1
        if self._losses_in_a_row == self._max_tries or self._losses == _TOTAL_TRIES_FACTOR * self._max_tries:
            # Not UNAVAILABLE, which clients retry by themselves.
            message = f"gave up after losing {self._losses} of the workers that ran this request (max_tries)"
            raise KvbatonError(StatusCode.ABORTED, f"{message}; {error}")
