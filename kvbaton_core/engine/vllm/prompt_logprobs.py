"""Prompt log probabilities in vLLM's ranks, reported pass by pass.

It takes the place of vLLM's own code. Both model runners keep a prompt's results until its end, and V1 makes logits
for a whole chunk at once, which takes gigabytes that vLLM has not set aside.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from kvbaton_core.engine.prompt_scoring import score_prompt
from kvbaton_core.jobs import MAX_SCORED_ROWS, PromptLogprobs


class Scored(list[PromptLogprobs]):
    """One request's results from one pass, under the request's id. They travel in place of vLLM's tensors."""

    def to_cpu_nonblocking(self) -> Self:
        return self


def score_in_v1(runner: Any) -> None:
    def score(hidden: Tensor, scheduled: dict[str, int]) -> dict[str, Scored]:
        results = {}
        for request_id, alternatives in runner.num_prompt_logprobs.items():  # in the same order on every rank
            state = runner.requests[request_id]
            start = state.num_computed_tokens + 1
            if following := state.prompt_token_ids[start : start + scheduled.get(request_id, 0)]:
                rows = hidden[runner.query_start_loc.np[runner.input_batch.req_id_to_index[request_id]] :]
                tokens = torch.tensor(following, device=hidden.device)
                results[request_id] = _score(request_id, start, runner.model.compute_logits, rows, tokens, alternatives)
        return results

    runner._get_prompt_logprobs_dict = score


def score_in_v2(runner: Any) -> None:
    asked = runner.prompt_logprobs_worker

    def score(head: Any, hidden: Tensor, batch: Any, all_tokens: Tensor, _: Any, lengths: Any) -> dict[str, Scored]:
        results = {}
        for index in asked.uses_prompt_logprobs[batch.idx_mapping_np].nonzero()[0]:
            request_id, slot = batch.req_ids[index], batch.idx_mapping_np[index]
            start = int(batch.num_computed_prefill_tokens_np[index]) + 1
            if (end := min(start + batch.num_scheduled_tokens[index], lengths[slot])) > start:
                rows, tokens = hidden[batch.query_start_loc_np[index] :], all_tokens[slot, start:end]
                results[request_id] = _score(
                    request_id, start, head, rows, tokens, int(asked.num_prompt_logprobs[slot])
                )
        return results

    asked.compute_prompt_logprobs = score


def _score(
    request_id: str,
    start: int,
    head: Callable[[Tensor], Tensor | None],
    rows: Tensor,
    tokens: Tensor,
    alternatives: int,
) -> Scored:
    results = Scored()
    for first in range(0, len(tokens), MAX_SCORED_ROWS):
        some = tokens[first : first + MAX_SCORED_ROWS]
        if (logits := head(rows[first : first + len(some)])) is not None:  # some platforms gather to one rank only
            results.append(score_prompt(request_id, start + first, logits, some, alternatives))
    return results
