"""Goodput from a ladder of rates, and how sure a few repeats make it."""

import math
from collections.abc import Sequence
from statistics import mean, stdev

_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # Student's, by degrees of freedom
_SMALLEST_LEAD = 0.03


def goodput(shares: Sequence[tuple[float, float]], goal: float) -> float:
    """Where attainment, by rising rate, first falls through the goal. It is 0 if the lowest rate misses."""
    reached, share_there = 0.0, 0.0
    for rate, share in shares:
        if share < goal:
            return reached and reached + (rate - reached) * (share_there - goal) / (share_there - share)
        reached, share_there = rate, share
    return reached


def margin(values: Sequence[float]) -> float | None:
    """Half the 95% confidence interval of their mean."""
    if (freedom := len(values) - 1) < 1:
        return None
    factor = _T_95[freedom - 1] if freedom <= len(_T_95) else 1.96 + 2.7 / freedom
    return factor * stdev(values) / math.sqrt(len(values))


def clearly_ahead(leader: Sequence[float], other: Sequence[float]) -> bool:
    """Repeat by repeat, since each repeat gave both the same arrivals. One repeat can show nothing."""
    leads = [ours - theirs for ours, theirs in zip(leader, other, strict=True)]
    return (doubt := margin(leads)) is not None and mean(leads) > max(doubt, _SMALLEST_LEAD * mean(leader))
