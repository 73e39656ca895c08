"""Turns the logits of a prompt's positions into log probabilities. Both engines do so a few rows at a time."""

from array import array

import torch
from torch import Tensor

from kvbaton_core.jobs import PromptLogprobs

_LEAST_LOGPROB = -9999.0  # as in OpenAI's API, since JSON has no infinity


def score_prompt(job_id: str, start: int, logits: Tensor, tokens: Tensor, alternatives: int) -> PromptLogprobs:
    """Returns the log probabilities of `tokens`, which begin at `start`. Each row of `logits` predicts one of them."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    likeliest = logprobs.topk(min(alternatives, logprobs.shape[1])).indices
    ids = torch.cat([tokens.long()[:, None], likeliest], dim=1)
    values = logprobs.gather(1, ids).clamp_min(_LEAST_LOGPROB)
    flat_ids, flat_values = array("I", ids.flatten().tolist()), array("f", values.flatten().tolist())
    return PromptLogprobs(job_id, start, ids.shape[1], flat_ids, flat_values)
