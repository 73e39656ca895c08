"""Turns the logits of a prompt's positions into log probabilities. Both engines do so a few rows at a time."""

from array import array
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvbaton_core.jobs import PromptLogprobs

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_LOGPROB = -9999.0  # as in OpenAI's API, since JSON has no infinity


def score_prompt(job_id: str, start: int, logits: "Tensor", tokens: "Tensor", alternatives: int) -> PromptLogprobs:
    """Returns the log probabilities of `tokens`, which begin at `start`. Each row of `logits` predicts one of them."""
    import torch  # takes seconds, and the CPU kernels do without it

    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    likeliest = logprobs.topk(min(alternatives, logprobs.shape[1])).indices
    ids = torch.cat([tokens.long()[:, None], likeliest], dim=1)
    values = logprobs.gather(1, ids).clamp_min(_LEAST_LOGPROB)
    flat_ids, flat_values = array("I", ids.flatten().tolist()), array("f", values.flatten().tolist())
    return PromptLogprobs(job_id, start, ids.shape[1], flat_ids, flat_values)


def score_on_host(
    job_id: str, start: int, logits: NDArray[np.float32], tokens: list[int], alternatives: int
) -> PromptLogprobs:
    """Does the same with NumPy, a row at a time, so that each stays in the processor's cache."""
    count, ids, values = min(alternatives, logits.shape[1]), array("I"), array("f")
    for token, row in zip(tokens, logits, strict=True):
        likeliest = np.argpartition(row, -count)[-count:].tolist() if count else []
        wanted, shifted = [token, *sorted(likeliest, key=lambda each: -row[each])], row - row.max()
        ids.extend(wanted)
        values.extend(np.maximum(shifted[wanted] - np.log(np.exp(shifted).sum()), _LEAST_LOGPROB).tolist())
    return PromptLogprobs(job_id, start, 1 + count, ids, values)
