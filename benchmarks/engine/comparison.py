"""kvbaton over each peer, turn by turn; which peer is the one to beat; and which are too slow to go on timing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median, stdev
from typing import Any

from benchmarks.engine.systems import LLAMA_CPP, OURS, OURS_INT8, SYSTEMS

TARGETS = {
    OURS: {"prefill": 1.15, "decode-1": 1.85, "decode-8": 1.6, "decode-16": 1.6},
    OURS_INT8: {"prefill": 1.5, "decode-1": 1.4, "decode-16": 2.0},
}
"""How many times faster than the best of its `rivals` each should be."""

Cells = dict[str, dict[str, Any]]
"""By system, then by workload. A cell has its `rates`, and in `against` those of kvbaton in the same turns."""

_SCREENING_TURNS = 2
_PLAINLY_SLOWER = 0.75
_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14)
"""By degrees of freedom. The last errs a little wide for any more."""


@dataclass(frozen=True, slots=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None = None
    """At 95%."""
    paired: bool = True


def ratio(cells: Cells, peer: str, workload: str) -> Ratio | None:
    """Returns the geometric mean of kvbaton's rate over the peer's in each turn, or if they took none, of medians."""
    theirs, ours = cells[peer][workload], cells.get(SYSTEMS[peer].ours, {}).get(workload)
    against = theirs.get("against") or (ours["rates"] if ours and ours["run"] == theirs["run"] else None)
    if not against:
        return ours and Ratio(median(ours["rates"]) / median(theirs["rates"]), paired=False)
    return paired_ratio(against, theirs["rates"])


def paired_ratio(ours: Iterable[float], theirs: Iterable[float]) -> Ratio:
    logs = [math.log(one / other) for one, other in zip(ours, theirs, strict=False)]
    value = math.exp(fmean(logs))
    if len(logs) < 2:
        return Ratio(value)
    reach = math.exp(_STUDENT_95[: len(logs) - 1][-1] * stdev(logs) / math.sqrt(len(logs)))
    return Ratio(value, (value / reach, value * reach))


def rivals(ours: str, workload: str) -> list[str]:
    """Returns the peers with weights of the same width. With 8 bits, one stream is set against llama.cpp alone."""
    peers = [name for name, entry in SYSTEMS.items() if entry.is_peer and entry.ours == ours]
    only_llama_cpp = (ours, workload) == (OURS_INT8, "decode-1")
    return [name for name in peers if not only_llama_cpp or SYSTEMS[name].engine == LLAMA_CPP]


def best_peer(cells: Cells, peers: Iterable[str], workload: str) -> tuple[str, Ratio] | None:
    """Returns the one over which kvbaton's lead is least, and that lead."""
    ratios = {name: ratio(cells, name, workload) for name in peers if workload in cells.get(name, {})}
    return min(((name, each) for name, each in ratios.items() if each), key=lambda each: each[1].value, default=None)


def is_plainly_slower(cells: Cells, peer: str, workload: str) -> bool:
    """Returns whether a peer was far behind the best in every one of its turns so far."""
    cell, best = cells[peer][workload], best_peer(cells, rivals(SYSTEMS[peer].ours, workload), workload)
    leads = [ours / theirs for ours, theirs in zip(cell.get("against", []), cell["rates"], strict=False)]
    return best is not None and len(leads) >= _SCREENING_TURNS and min(leads) * _PLAINLY_SLOWER > best[1].value


def is_best_setting(cells: Cells, peer: str, workload: str) -> bool:
    """Returns whether no other setting of the same engine and width did better."""
    kind = (SYSTEMS[peer].engine, SYSTEMS[peer].int8)
    best = best_peer(cells, (name for name, each in SYSTEMS.items() if (each.engine, each.int8) == kind), workload)
    return best is None or best[0] == peer
