"""From logits to a token. The result depends on the logits, the history and (seed, choice, position) alone."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvbaton_core.engine.scheduler import Sample
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.jobs import GREEDY_BELOW, Sampling

Scores = NDArray[np.float32]


def sample(logits: Scores, sequence: Sequence) -> Sample:
    sampling = sequence.job.sampling
    scores = _adjust(logits.copy(), sequence)
    if sampling.temperature < GREEDY_BELOW:
        token = int(scores.argmax())
    else:
        # An exponential race. Unlike a walk along cumulative sums, rounding changes its winner only in a near tie.
        weights = _truncate(np.exp((scores - scores.max()) / np.float32(sampling.temperature)), sampling)
        token = int((weights / _noise(sampling.seed, sequence.choice, sequence.generated_count, len(weights))).argmax())
    if sequence.constraint:
        sequence.constraint.advance([token])
    if sampling.logprobs is None:
        return Sample(token)
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    labels = {label: float(logprobs[label]) for label in sampling.label_ids}
    return Sample(token, float(logprobs[token]), labels or _largest(logprobs, sampling.logprobs))


def verify(rows: list[Scores], sequence: Sequence, drafts: tuple[int, ...]) -> Sample:
    """Verifies drafts: samples each row as a step of its own would, until a token differs from its draft.

    A draft only decides whether the next row of logits is of use, so it cannot change the answer.
    """
    ahead, accepted = replace(sequence, tokens=sequence.tokens.copy()), list[Sample]()
    for row, draft in zip(rows, [*drafts, None], strict=True):
        drawn = sample(row, ahead)
        ahead.tokens.append(drawn.token_id)
        if drawn.token_id != draft or ahead.finish_reason():
            break
        accepted.append(drawn)
    return replace(drawn, accepted=tuple(accepted))


def _adjust(scores: Scores, sequence: Sequence) -> Scores:
    sampling = sequence.job.sampling
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.unique(sequence.tokens)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.generated_count:
        generated, counts = np.unique(sequence.tokens[len(sequence.job.prompt) :], return_counts=True)
        scores[generated] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sequence.generated_count < sampling.min_tokens:
        scores[list(sampling.stop_token_ids)] = -np.inf
    if sequence.constraint:
        scores = np.where(sequence.constraint.allowed(), scores, np.float32(-np.inf))
    return scores


def _truncate(weights: Scores, sampling: Sampling) -> Scores:
    """Applies top-k, then top-p, then min-p. The largest weight is 1, and is always kept."""
    floor = np.float32(sampling.min_p)
    if sampling.top_k or sampling.top_p < 1:
        best = np.sort(weights)[::-1][: sampling.top_k or None]
        if sampling.top_p < 1:
            mass = np.cumsum(best, dtype=np.float64)
            best = best[: np.searchsorted(mass, sampling.top_p * mass[-1]) + 1]
        floor = max(floor, best[-1])
    return weights * (weights >= floor) if floor else weights


def _noise(seed: int, choice: int, position: int, size: int) -> Scores:
    generator = np.random.Generator(np.random.PCG64([position, choice, seed % 2**64]))
    return np.maximum(generator.standard_exponential(size, np.float32), np.float32(1e-10))


def _largest(logprobs: Scores, count: int) -> dict[int, float]:
    if count == 0:
        return {}
    tokens = np.argpartition(logprobs, -min(count, len(logprobs)))[-count:]
    return {int(token): float(logprobs[token]) for token in tokens[np.argsort(-logprobs[tokens], kind="stable")]}
