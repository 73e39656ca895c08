"""From logits to a token. The result depends on the logits, the history and (seed, choice, position) alone."""

from array import array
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
    # A row that has overflowed has no weights to draw by, and must not stop the other streams.
    if sampling.temperature < GREEDY_BELOW or not np.isfinite(largest := scores.max()):
        token = int(scores.argmax())
    else:
        token = _draw(np.exp((scores - largest) / np.float32(sampling.temperature)), sequence)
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


def noise_key(sampling: Sampling, choice: int, position: int) -> list[int]:
    """Returns what seeds PCG64 for one token, on the host and on a GPU alike."""
    return [position, choice, sampling.seed % 2**64]


def _adjust(scores: Scores, sequence: Sequence) -> Scores:
    sampling = sequence.job.sampling
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(sequence.job.distinct_tokens() + array("i", sequence.tokens[len(sequence.job.prompt) :]))
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.generated_count:
        generated, counts = np.unique(sequence.tokens[len(sequence.job.prompt) :], return_counts=True)
        scores[generated] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sequence.generated_count < sampling.min_tokens:
        scores[list(sampling.stop_token_ids)] = -np.inf
    if sequence.constraint:
        scores = np.where(sequence.constraint.allowed(), scores, np.float32(-np.inf))
    return scores


def _draw(weights: Scores, sequence: Sequence) -> int:
    """Runs an exponential race. Unlike a walk along cumulative sums, rounding changes its winner only in a near tie."""
    sampling = sequence.job.sampling
    generator = np.random.Generator(np.random.PCG64(noise_key(sampling, sequence.choice, sequence.generated_count)))
    if not (floor := _least_kept(weights, sampling)):
        return _winner(weights, generator.standard_exponential(len(weights), np.float32))
    kept = np.flatnonzero(weights >= floor)
    if len(kept) == 1:
        return int(kept[0])
    # A token's noise is the one at its own index, whichever others are kept.
    return int(kept[_winner(weights[kept], generator.standard_exponential(kept[-1] + 1, np.float32)[kept])])


def _winner(weights: Scores, noise: Scores) -> int:
    return int((weights / np.maximum(noise, np.float32(1e-10))).argmax())


def _least_kept(weights: Scores, sampling: Sampling) -> np.float32:
    """Returns the least weight that top-k, then top-p, then min-p keep. The largest weight is 1, and is always kept."""
    floor, best = np.float32(sampling.min_p), weights
    if 0 < sampling.top_k < len(weights):
        best = np.partition(weights, -sampling.top_k)[-sampling.top_k :]
        floor = max(floor, best[0])
    if sampling.top_p < 1:
        total = best.sum(dtype=np.float64)
        # All that are lighter than this add up to less than top-p leaves out, so they need no sorting.
        best = np.sort(best[best >= np.float32((1 - sampling.top_p) * total / len(best) / 2)])[::-1]
        last = np.searchsorted(np.cumsum(best.astype(np.float64)), sampling.top_p * total)
        floor = max(floor, best[min(last, len(best) - 1)])
    return floor


def _largest(logprobs: Scores, count: int) -> dict[int, float]:
    if count == 0:
        return {}
    tokens = np.argpartition(logprobs, -min(count, len(logprobs)))[-count:]
    return {int(token): float(logprobs[token]) for token in tokens[np.argsort(-logprobs[tokens], kind="stable")]}
