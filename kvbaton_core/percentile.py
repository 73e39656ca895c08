"""The one rule for percentiles, so that the doctor, the planner and the load generator agree."""

import math
from collections.abc import Iterable


def percentile(values: Iterable[float], percent: float) -> float:
    """Returns the nearest-rank percentile, or 0 if there are no values."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(len(ordered) * percent / 100 - 1e-9) - 1)] if ordered else 0
