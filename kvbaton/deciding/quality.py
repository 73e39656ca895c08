"""Measures how well probabilities match labels."""

from dataclasses import dataclass

import numpy as np

from kvbaton.deciding.fit import Labels
from kvbaton_core.decisions.calibration import Floats

BINS = 10


@dataclass(frozen=True, slots=True)
class Bin:
    rows: int
    claimed: float
    observed: float


@dataclass(frozen=True, slots=True)
class Quality:
    accuracy: float
    brier: float
    """The squared error summed over the options, so from 0 to 2."""
    calibration_error: float
    """The gap between claimed and observed, averaged over the bins by their rows."""
    bins: list[Bin]


def measure(probabilities: Floats, labels: Labels, yes_or_no: bool) -> Quality:
    """Scores the probabilities. Rows are binned by that of yes, or else by that of their likeliest option."""
    right = probabilities.argmax(axis=1) == labels
    claimed, happened = (probabilities[:, 0], labels == 0) if yes_or_no else (probabilities.max(axis=1), right)
    places = np.minimum((claimed * BINS).astype(int), BINS - 1)
    members = [places == place for place in np.unique(places)]
    bins = [Bin(int(rows.sum()), float(claimed[rows].mean()), float(happened[rows].mean())) for rows in members]
    return Quality(
        accuracy=float(right.mean()),
        brier=float(np.square(probabilities - np.eye(probabilities.shape[1])[labels]).sum(axis=1).mean()),
        calibration_error=sum(each.rows * abs(each.claimed - each.observed) for each in bins) / len(labels),
        bins=bins,
    )
