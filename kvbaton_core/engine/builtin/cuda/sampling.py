"""From rows of logits to tokens, on the device. It gives what the host's sampler gives, but for a near tie.

A row's result does not depend on the other rows. Nothing waits for the device until the results are read, at the end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from kvbaton_core.engine.builtin.cuda.batch import upload
from kvbaton_core.engine.builtin.sampler import noise_key
from kvbaton_core.jobs import GREEDY_BELOW, Sampling

Noise = Callable[[list[list[int]]], Tensor]
"""Returns a row of exponential noise for each key."""
Drawn = tuple[int, float | None, dict[int, float]]
"""A token, its log probability, and the alternatives."""


@dataclass(frozen=True, slots=True)
class Draw:
    """All that the choice of one token depends on."""

    row: int
    sampling: Sampling
    choice: int
    position: int
    prompt: NDArray[np.int64]
    """The prompt's distinct tokens. Only the repetition penalty needs them."""
    generated: list[int]
    """Only the penalties need them."""
    allowed: NDArray[np.bool_] | None = None


def draw_tokens(logits: Tensor, draws: list[Draw], noise: Noise) -> list[Drawn]:
    scores = _rows(logits, [draw.row for draw in draws]).float()
    reported = [index for index, draw in enumerate(draws) if draw.sampling.logprobs is not None]
    logprobs = _rows(scores, reported).log_softmax(-1) if reported else None
    _adjust(scores, draws)
    tokens = scores.argmax(-1)
    if random := [index for index, draw in enumerate(draws) if draw.sampling.temperature >= GREEDY_BELOW]:
        winners = _race(_rows(scores, random), [draws[index] for index in random], noise)
        tokens.index_copy_(0, upload(random, logits.device), winners)
    reports = {}
    if logprobs is not None:
        samplings = [draws[index].sampling for index in reported]
        reports = dict(zip(reported, _report(logprobs, _rows(tokens, reported), samplings), strict=True))
    return [(token, *reports.get(index, (None, {}))) for index, token in enumerate(tokens.tolist())]


def _adjust(scores: Tensor, draws: list[Draw]) -> None:
    """Applies biases, penalties, `min_tokens` and grammars in place, each to the whole batch at once."""
    biases, repeats, counted, stops = (_Entries(scores) for _ in range(4))
    for row, draw in enumerate(draws):
        sampling = draw.sampling
        if sampling.logit_bias:
            biases.add(row, list(sampling.logit_bias), list(sampling.logit_bias.values()))
        if sampling.repetition_penalty != 1:
            repeats.add(row, draw.prompt, sampling.repetition_penalty)
            repeats.add(row, draw.generated, sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            tokens, counts = np.unique(draw.generated, return_counts=True)
            counted.add(row, tokens, sampling.presence_penalty + sampling.frequency_penalty * counts)
        if draw.position < sampling.min_tokens:
            stops.add(row, list(sampling.stop_token_ids), -np.inf)
    biases.apply(torch.add)
    repeats.apply(lambda score, penalty: torch.where(score > 0, score / penalty, score * penalty))
    counted.apply(torch.sub)
    stops.apply(lambda score, least: least)
    if masks := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}:
        rows, allowed = upload(list(masks), scores.device), upload(np.stack(list(masks.values())), scores.device)
        scores.index_copy_(0, rows, torch.where(allowed, scores.index_select(0, rows), -torch.inf))


class _Entries:
    """Scattered scores, each with an operand. A score that is listed twice is changed once."""

    def __init__(self, scores: Tensor) -> None:
        self._scores = scores
        self._places: list[NDArray[np.int64]] = []
        self._operands: list[NDArray[np.float32]] = []

    def add(self, row: int, tokens: ArrayLike, operands: ArrayLike) -> None:
        self._places.append(places := row * self._scores.shape[1] + np.asarray(tokens, np.int64))
        self._operands.append(np.broadcast_to(np.asarray(operands, np.float32), places.shape))

    def apply(self, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        if self._places:
            flat = self._scores.view(-1)
            places, operands = (upload(np.concatenate(each), flat.device) for each in (self._places, self._operands))
            flat.index_copy_(0, places, change(flat.index_select(0, places), operands))


def _race(scores: Tensor, draws: list[Draw], noise: Noise) -> Tensor:
    """Returns each row's winner of an exponential race, after top-k, top-p and min-p."""
    samplings = [draw.sampling for draw in draws]
    column = partial(_column, scores.device)
    temperature = column([each.temperature for each in samplings], np.float32)
    weights = ((scores - scores.amax(-1, keepdim=True)) / temperature).exp_()
    floor = column([each.min_p for each in samplings], np.float32)
    if cut := [row for row, each in enumerate(samplings) if each.top_k or each.top_p < 1]:
        least = _least_kept(_rows(weights, cut), [samplings[row] for row in cut])
        floor.index_copy_(0, upload(cut, scores.device), torch.maximum(_rows(floor, cut), least))
    keys = [noise_key(draw.sampling, draw.choice, draw.position) for draw in draws]
    return weights.masked_fill_(weights < floor, 0).div_(noise(keys).clamp_min_(1e-10)).argmax(-1)


def _least_kept(weights: Tensor, samplings: list[Sampling]) -> Tensor:
    """Returns the smallest weight of each row that top-k and then top-p keep."""
    size, column = weights.shape[1], partial(_column, weights.device)
    counts = [min(each.top_k or size, size) for each in samplings]
    best = (weights.sort(descending=True) if max(counts) == size else weights.topk(max(counts))).values
    last = column(counts, np.int64) - 1
    # In integers, since the order in which a GPU adds up floats depends on the number of rows.
    mass = (best * 2.0 ** (62 - size.bit_length())).long().cumsum_(-1)
    top_p = column([each.top_p for each in samplings], np.float64)
    enough = torch.searchsorted(mass, (top_p * mass.gather(1, last)).ceil().long())
    return best.gather(1, torch.where(top_p < 1, torch.minimum(enough, last), last))


def _report(logprobs: Tensor, tokens: Tensor, samplings: list[Sampling]) -> list[tuple[float, dict[int, float]]]:
    """Returns each token's log probability, with its labels' or else the likeliest tokens'."""
    counts = [0 if each.label_ids else min(each.logprobs or 0, logprobs.shape[1]) for each in samplings]
    width = max(len(each.label_ids) for each in samplings)
    labels = upload([(*each.label_ids, *[0] * (width - len(each.label_ids))) for each in samplings], tokens.device, int)
    ids = torch.cat([tokens[:, None], labels, logprobs.topk(max(counts)).indices], dim=1)
    values, reports = logprobs.gather(1, ids), []
    for sampling, count, row_ids, row_values in zip(samplings, counts, ids.tolist(), values.tolist(), strict=True):
        part = slice(1, 1 + len(sampling.label_ids)) if sampling.label_ids else slice(1 + width, 1 + width + count)
        reports.append((row_values[0], dict(zip(row_ids[part], row_values[part], strict=True))))
    return reports


def _rows(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor.index_select(0, upload(rows, tensor.device))


def _column(device: torch.device, values: ArrayLike, dtype: DTypeLike) -> Tensor:
    return upload(values, device, dtype)[:, None]
