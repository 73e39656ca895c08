"""Relative errors, summed up on one line."""

from collections.abc import Sequence
from statistics import mean, median

from kvbaton_core.percentile import percentile


def error_line(label: str, errors: Sequence[float], target: float) -> str:
    sizes = [abs(error) for error in errors]
    return (
        f"{label:<44} {len(sizes):>4} points: median {median(sizes):5.1%}, mean {mean(sizes):5.1%}, "
        f"p90 {percentile(sizes, 90):5.1%}, worst {max(sizes):5.1%}, bias {mean(errors):+5.1%}; "
        f"{sum(size <= target for size in sizes) / len(sizes):.0%} are within {target:.0%}"
    )
