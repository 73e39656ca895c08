"""Samples a step's sequences on the device. Only tokens and the log probabilities that were asked for come back."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvbaton_core.engine.builtin.cuda.batch import upload
from kvbaton_core.engine.builtin.cuda.memory import SAMPLED_ROWS
from kvbaton_core.engine.builtin.cuda.sampling import Draw, Noise, draw_tokens
from kvbaton_core.engine.builtin.picks import Pick
from kvbaton_core.engine.prompt_scoring import score_prompt
from kvbaton_core.engine.scheduler import Sample
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.jobs import PromptLogprobs


class DeviceSampler:
    def __init__(self, noise: Noise) -> None:
        self._noise = noise

    def sample(self, logits: Tensor, picks: list[Pick]) -> list[Sample]:
        """Draws in rounds. A sequence goes on to its next row for as long as it draws its drafts."""
        drawn: dict[Sequence, list[Sample]] = {pick.sequence: [] for pick in picks}
        waiting = picks
        while waiting:
            group, waiting = waiting[:SAMPLED_ROWS], waiting[SAMPLED_ROWS:]
            draws = [self._next_draw(pick, len(drawn[pick.sequence])) for pick in group]
            for pick, draw, result in zip(group, draws, draw_tokens(logits, draws, self._noise), strict=True):
                samples, token = drawn[pick.sequence], result[0]
                if pick.sequence.constraint:
                    pick.sequence.constraint.advance([token])
                is_draft = pick.drafts[len(samples) : len(samples) + 1] == (token,)
                if is_draft and not draw.sampling.finish_reason(token, draw.position + 1):
                    waiting.append(pick)
                samples.append(Sample(*result))
        if logits.is_cuda:  # a pass that wants no token must have ended too, since its KV now counts as settled
            torch.cuda.current_stream(logits.device).synchronize()
        return [replace(last, accepted=tuple(accepted)) if accepted else last for *accepted, last in drawn.values()]

    def score(self, job_id: str, start: int, logits: Tensor, tokens: list[int], alternatives: int) -> PromptLogprobs:
        return score_prompt(job_id, start, logits, upload(tokens, logits.device, np.int64), alternatives)

    def _next_draw(self, pick: Pick, accepted: int) -> Draw:
        sequence, job, sampling = pick.sequence, pick.sequence.job, pick.sequence.job.sampling
        has_penalty = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        return Draw(
            pick.row + accepted,
            sampling,
            sequence.choice,
            sequence.generated_count + accepted,
            np.asarray(job.distinct_tokens() if sampling.repetition_penalty != 1 else (), np.int64),
            [*sequence.tokens[len(job.prompt) :], *pick.drafts[:accepted]] if has_penalty else [],
            sequence.constraint.allowed() if sequence.constraint else None,
        )
