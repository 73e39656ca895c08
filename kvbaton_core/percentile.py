"""The one rule for percentiles, so that the doctor, the planner and the load generator agree."""

import math
from collections.abc import Iterable


def percentile(values: Iterable[float], percent: float) -> float:
    """The least value that this many percent are at or under, or 0 of nothing."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(len(ordered) * percent / 100 - 1e-9) - 1)] if ordered else 0
