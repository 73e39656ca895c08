"""What the engine asks of a sampler, and the host's answer to it. `DeviceSampler` is the GPU's."""

from dataclasses import dataclass
from typing import Protocol

from kvbaton_core.engine.builtin.model import Logits
from kvbaton_core.engine.builtin.sampler import Scores, sample, verify
from kvbaton_core.engine.prompt_scoring import score_on_host
from kvbaton_core.engine.scheduler import Sample
from kvbaton_core.engine.sequence import Sequence
from kvbaton_core.jobs import PromptLogprobs


@dataclass(frozen=True, slots=True)
class Pick:
    """A sequence that draws its next token from a row of logits. Each draft has one more row, after that one."""

    sequence: Sequence
    row: int
    drafts: tuple[int, ...] = ()


class Sampler(Protocol):
    def sample(self, logits: Logits, picks: list[Pick]) -> list[Sample]:
        """Returns a sample for each pick. The pass has ended by then, even if there is no pick."""

    def score(self, job_id: str, start: int, logits: Logits, tokens: list[int], alternatives: int) -> PromptLogprobs:
        """Returns the log probabilities of prompt tokens that begin at `start`. Each row predicts one of them."""


class HostSampler:
    def sample(self, logits: Scores, picks: list[Pick]) -> list[Sample]:
        return [
            verify(list(logits[pick.row : pick.row + len(pick.drafts) + 1]), pick.sequence, pick.drafts)
            if pick.drafts
            else sample(logits[pick.row], pick.sequence)
            for pick in picks
        ]

    def score(self, job_id: str, start: int, logits: Scores, tokens: list[int], alternatives: int) -> PromptLogprobs:
        return score_on_host(job_id, start, logits, tokens, alternatives)
