"""What has gone wrong for one request, and when to give up on it."""

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError, invalid
from router.workers.connection import WorkerError, WorkerRefusedError

_MOST_REFUSALS = 5
_SPLIT_SETBACKS = 2  # a whole request can wait in a queue for pages, which a split one cannot
_TRIES_IN_ALL = 4  # times `max_tries`, for a request that gets a little further on each worker that it brings down


class RetryState:
    """A lost worker may be this request's doing, so it costs a try. A few more tokens suggest that it was not."""

    def __init__(self, max_tries: int) -> None:
        self.workers: set[str] = set()
        """Those that have dropped it."""
        self.last: WorkerError | None = None
        self._max_tries = max_tries
        self._count = self._refusals = self._losses = self._losses_in_a_row = 0

    @property
    def may_split(self) -> bool:
        return self._count < _SPLIT_SETBACKS and not self.on_last_try

    @property
    def on_last_try(self) -> bool:
        last_in_a_row = 0 < self._losses_in_a_row == self._max_tries - 1
        return last_in_a_row or self._losses == _TRIES_IN_ALL * self._max_tries - 1

    def note_progress(self) -> None:
        self._losses_in_a_row = 0

    def note(self, error: WorkerError, had_job: bool) -> None:
        """Raises `KvbatonError` if that was one too many."""
        self.workers.add(error.worker.id)
        self.last = error
        self._count += 1
        if isinstance(error, WorkerRefusedError):
            self._note_refusal(error)
        elif had_job and not error.worker.draining:
            self._note_loss(error)

    def _note_refusal(self, error: WorkerRefusedError) -> None:
        self._refusals += 1
        if self._refusals == _MOST_REFUSALS:
            if error.unsupported:
                raise invalid(error.reason)
            raise KvbatonError(StatusCode.UNAVAILABLE, f"gave up after {_MOST_REFUSALS} refusals; {error}")

    def _note_loss(self, error: WorkerError) -> None:
        self._losses += 1
        self._losses_in_a_row += 1
        if self._losses_in_a_row == self._max_tries or self._losses == _TRIES_IN_ALL * self._max_tries:
            # Not UNAVAILABLE, which clients retry by themselves.
            message = f"gave up after losing {self._losses} of the workers that ran this request (max_tries)"
            raise KvbatonError(StatusCode.ABORTED, f"{message}; {error}")
