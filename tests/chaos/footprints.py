"""Watches what each process holds over a long run, to tell a leak from warming up."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import psutil

_LEAST_SAMPLES = 8


class Footprint(NamedTuple):
    private_bytes: float
    files: float
    threads: float


ALLOWED = Footprint(private_bytes=4e6, files=16, threads=16)
"""Growth that is not a leak. Over the 25,000 requests that a soak compares, it is 160 bytes for each."""


@dataclass(frozen=True)
class Trend:
    name: str
    requests: int
    """How many requests the cluster served while the process was watched."""
    last: Footprint
    growth: Footprint
    """From the third quarter of its life to the fourth. The first half is for caches to fill."""

    @property
    def leaks(self):
        return any(grown > allowed for grown, allowed in zip(self.growth, ALLOWED, strict=True))

    def __str__(self):
        last, growth = self.last, self.growth
        memory = f"{last.private_bytes / 1e6:7.1f} MB ({growth.private_bytes / 1e6:+5.1f})"
        others = f"{last.files:4.0f} files ({growth.files:+3.0f}) {last.threads:4.0f} threads ({growth.threads:+3.0f})"
        return f"{memory} {others} over {self.requests:7,} requests  {self.name}" + "  GROWS" * self.leaks


class Footprints:
    def __init__(self):
        self._samples = defaultdict(list)  # by process: the requests so far, and its footprint
        self._names = {}

    def sample(self, processes, requests):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess), process.oneshot():
                memory, name = process.memory_info(), f"{process.name()} {process.pid}"
                footprint = Footprint(memory.rss - memory.shared, process.num_fds(), process.num_threads())
                self._samples[process].append((requests, footprint))
                self._names[process] = name

    def trends(self, least_requests):
        """Returns the trend of each process that lived through so many requests."""
        trends = []
        for process, samples in self._samples.items():
            served, footprints = samples[-1][0] - samples[0][0], [footprint for _, footprint in samples]
            if served >= least_requests and (count := len(samples)) >= _LEAST_SAMPLES:
                third, fourth = _usual(footprints[count // 2 : 3 * count // 4]), _usual(footprints[3 * count // 4 :])
                growth = Footprint(*(late - early for early, late in zip(third, fourth, strict=True)))
                trends.append(Trend(self._names[process], served, fourth, growth))
        return trends


def _usual(footprints):
    return Footprint(*map(median, zip(*footprints, strict=True)))
