"""Which rate a cell tries next, and what its runs say of its goodput."""

import math
from dataclasses import dataclass

from benchmarks.cluster.results import Cell, Run

FIRST_SHARE = 0.94  # of the prediction, so that the second rate is as far above it
_STRIDES = (1.13, 1.5)
_FURTHER_RATES = 2
_Z_95 = 1.96


@dataclass(frozen=True, slots=True)
class Goodput:
    met: float
    """The highest rate that met the targets, below any that missed. 0 if there is none."""
    missed: float
    """The lowest that missed, or infinity."""
    between: float | None = None
    """Where the strain reaches 1, if it has been seen on both sides."""


def goodput(cell: Cell) -> Goodput:
    bad = min((run for run in cell.runs if not run.passed), key=lambda run: run.rate, default=None)
    below = [run for run in cell.runs if run.passed and not (bad and run.rate >= bad.rate)]
    good = max(below, key=lambda run: run.rate, default=None)
    if not (good and bad):
        return Goodput(good.rate if good else 0.0, bad.rate if bad else math.inf)
    share = math.log(good.strain) / math.log(good.strain / bad.strain) if good.strain and bad.strain else 0.0
    return Goodput(good.rate, bad.rate, good.rate * (bad.rate / good.rate) ** share)


def best_run(cell: Cell) -> Run | None:
    """Returns the run at the highest rate that met the targets, below any that missed."""
    met = goodput(cell).met
    return next((run for run in cell.runs if run.rate == met), None)


def next_rate(cell: Cell, wanted: int, first_share: float = FIRST_SHARE) -> float | None:
    """Returns the next rate, or None. Past `wanted` rates, two more are tried until one has met and one has missed."""
    found = goodput(cell)
    if len(cell.runs) >= wanted + (0 if found.between else _FURTHER_RATES):
        return None
    if not cell.runs:
        rate = first_share * cell.predicted
    elif found.between:
        rate = math.sqrt(found.met * found.missed)
    else:
        edge = next(run for run in cell.runs if run.rate in (found.met, found.missed))
        stride = min(max(_stride(edge), _STRIDES[0] ** len(cell.runs)), _STRIDES[1])
        rate = edge.rate * stride if edge.passed else edge.rate / stride
    return float(f"{rate:.3g}")


def _stride(run: Run) -> float:
    return math.exp(abs(math.log(run.strain)) / 2) if run.strain else math.inf


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval. It errs narrow, since misses come in bunches and are not independent."""
    spread = _Z_95 * math.sqrt(share * (1 - share) / count + _Z_95**2 / (4 * count**2))
    centre, scale = share + _Z_95**2 / (2 * count), 1 + _Z_95**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
