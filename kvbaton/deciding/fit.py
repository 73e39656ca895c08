"""Fits the temperature and biases under which labelled rows are likeliest."""

import numpy as np
from numpy.typing import NDArray

from kvbaton_core.decisions.calibration import Floats, logarithms, softmax

Labels = NDArray[np.intp]

MOST_TEMPERATURE = 100.0
"""It is reached when the model's probabilities say nothing about the labels, or point the wrong way."""
_PULL = 0.1  # towards temperature 1 and even odds, or an option with no rows would get an endless bias
_MOST_STEPS = 100
_CLOSE_ENOUGH = 1e-9


def fit(probabilities: Floats, labels: Labels) -> tuple[float, tuple[float, ...]]:
    scores = logarithms(probabilities)
    usual = scores.mean(axis=0)  # taken out first, so that the pull does not keep the model's own leanings
    weights = _minimize(scores - usual, labels, scale=None)
    if weights[0] < 1 / MOST_TEMPERATURE:
        weights = _minimize(scores - usual, labels, scale=1 / MOST_TEMPERATURE)
    bias = weights[1:] - weights[0] * usual
    return float(1 / weights[0]), tuple((bias - bias.mean()).tolist())


def _minimize(scores: Floats, labels: Labels, scale: float | None) -> Floats:
    """Returns the scale of the scores, fitted unless given, and then each option's bias. The loss is convex."""
    truth = np.eye(scores.shape[1])[labels]
    centre = np.concatenate([[1.0], np.zeros(scores.shape[1])])
    free = slice(0 if scale is None else 1, None)

    def predict(weights: Floats) -> Floats:
        return softmax(weights[0] * scores + weights[1:])

    def loss(weights: Floats) -> float:
        return float(_PULL / 2 * np.square(weights - centre).sum() - (truth * logarithms(predict(weights))).sum())

    weights: Floats = centre * (scale or 0.0)
    for _ in range(_MOST_STEPS):  # of Newton's method
        predicted = predict(weights)
        miss = predicted - truth
        gradient = np.concatenate([[(miss * scores).sum()], miss.sum(axis=0)]) + _PULL * (weights - centre)
        curvature = _curvature(scores, predicted) + _PULL * np.eye(len(weights))
        step = np.zeros_like(weights)
        step[free] = np.linalg.solve(curvature[free, free], gradient[free])
        if gradient @ step < _CLOSE_ENOUGH:
            break
        while loss(weights - step) > loss(weights):
            step /= 2
        weights = weights - step
    return weights


def _curvature(scores: Floats, predicted: Floats) -> Floats:
    spread = scores - (predicted * scores).sum(axis=1, keepdims=True)
    mixed = (predicted * spread).sum(axis=0, keepdims=True)
    of_scale = (predicted * np.square(spread)).sum(keepdims=True)
    of_biases = np.diag(predicted.sum(axis=0)) - predicted.T @ predicted
    return np.block([[of_scale, mixed], [mixed.T, of_biases]])
