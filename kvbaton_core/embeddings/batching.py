"""Decides which inputs run next, and together. It has no clock and no model of its own."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Both are shares of a full batch. Padding costs less than another pass up to the first, and a pass below the second
# is slow for its size.
_MOST_PADDING, _LEAST_BATCH = 1 / 16, 1 / 4


@dataclass(eq=False, slots=True)
class EmbeddingJob:
    lengths: Sequence[int]
    rank: int = 0
    """A job runs only while none of a lower rank waits."""
    has_prompt: bool = False
    start_by: float = math.inf
    request_tokens: int = 0
    """What its request has yet to finish, in this job and in others."""
    waiting: list[int] = field(init=False)
    """The inputs that are in no batch yet, shortest first."""
    waiting_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.waiting = sorted(range(len(self.lengths)), key=self.lengths.__getitem__)
        self.waiting_tokens = sum(self.lengths)


class Row(NamedTuple):
    job: EmbeddingJob
    number: int
    """Of the input, in its job."""


class Batcher:
    """Batches inputs of about one length, from any jobs.

    The request with least left and the oldest job take turns to lead a batch. So a query passes bulk work and cannot
    starve it, and bulk requests end one by one: with equal shares, all would end late, after their clients had left.
    """

    def __init__(self, step_tokens: int, lanes: int = 1) -> None:
        self._step_tokens = step_tokens
        self._lanes = lanes
        self._jobs: list[EmbeddingJob] = []  # oldest first
        self._smallest_leads = False

    def add(self, job: EmbeddingJob) -> None:
        self._jobs.append(job)

    def remove(self, job: EmbeddingJob) -> None:
        if job in self._jobs:
            self._jobs.remove(job)

    def take_overdue(self, now: float) -> list[EmbeddingJob]:
        """Removes the jobs that should have started by now. The one at the front waits for no other, and stays."""
        front = min(self._jobs, key=lambda job: job.rank, default=None)
        overdue = [job for job in self._jobs if job.start_by < now and job is not front]
        self._jobs = [job for job in self._jobs if job.start_by >= now or job is front]
        return overdue

    def take_batch(self) -> list[Row]:
        """Removes and returns the next batch, which is empty if no input waits."""
        if not self._jobs:
            return []
        rank = min(job.rank for job in self._jobs)
        jobs = [job for job in self._jobs if job.rank == rank]
        self._smallest_leads = not self._smallest_leads
        if self._smallest_leads:
            jobs.sort(key=lambda job: (job.request_tokens, job.waiting_tokens))
        # Batches shrink as the work runs out, so that the lanes finish together.
        share = sum(job.waiting_tokens for job in jobs) / self._lanes if self._lanes > 1 else math.inf
        tokens = min(self._step_tokens, max(share, _LEAST_BATCH * self._step_tokens))
        batch = self._fill([job for job in jobs if job.has_prompt == jobs[0].has_prompt], int(tokens))
        self._jobs = [job for job in self._jobs if job.waiting]
        return batch

    def _fill(self, jobs: list[EmbeddingJob], tokens: int) -> list[Row]:
        """Takes the first job's longest input, and then those that are nearly as long."""
        width = jobs[0].lengths[jobs[0].waiting[-1]]
        most_rows, spare_padding = max(1, tokens // width), _MOST_PADDING * self._step_tokens
        batch: list[Row] = []
        for job in jobs:
            place = bisect_right(job.waiting, width, key=job.lengths.__getitem__) - 1
            while place >= 0 and len(batch) < most_rows:
                length = job.lengths[job.waiting[place]]
                if width - length > spare_padding:
                    break
                batch.append(Row(job, job.waiting.pop(place)))
                job.waiting_tokens, job.start_by = job.waiting_tokens - length, math.inf
                spare_padding -= width - length
                place -= 1
        return batch
