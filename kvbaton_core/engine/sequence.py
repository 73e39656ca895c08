"""One choice of one job, as the scheduler sees it."""

from dataclasses import dataclass, field

from kvbaton_core.engine.grammar import Constraint
from kvbaton_core.engine.lookup import PromptLookup
from kvbaton_core.jobs import FinishReason, Job, Priority


@dataclass(eq=False, slots=True)
class Sequence:
    job: Job
    choice: int
    tokens: list[int]
    """The prompt, then what has been generated."""
    prefill_only: bool = False
    pages: list[int] = field(default_factory=list)
    computed: int = 0
    """How many leading tokens have KV in `pages`, whether it was computed here, found in the cache or received."""
    furthest: int = 0
    """The most that `computed` has been, on any worker. Work below this mark is a recompute."""
    followers: list["Sequence"] = field(default_factory=list)
    """The job's other choices. They hold nothing until this one has the prompt's KV to share."""
    started: bool = False
    is_background: bool = False
    """Whether it may be paused. A prefill for another worker may not, since its peer waits with pages reserved."""
    unscored: int = 0
    """How many tokens at the prompt's end still need their log probabilities reported. Only a lead has any."""
    constraint: Constraint | None = None
    """The grammar's state, which has seen every generated token."""
    lookup: PromptLookup | None = None
    """Made when the sequence is first drafted for."""
    _hashes: list[bytes] = field(default_factory=list)

    @classmethod
    def of(cls, job: Job, choice: int, generated: list[int], prefill_only: bool = False) -> "Sequence":
        sequence = cls(job, choice, list(job.prompt), prefill_only)
        sequence.is_background = job.priority is Priority.BACKGROUND and not prefill_only
        sequence.resume_from(generated)
        return sequence

    @property
    def generated_count(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def logits_from(self) -> int:
        """The position whose logits predict the first of the unscored tokens."""
        return len(self.job.prompt) - self.unscored - 1

    def resume_from(self, generated: list[int]) -> None:
        """Takes over tokens that another worker sampled, having computed everything before the last of them."""
        if generated:
            self.tokens.extend(generated)
            self.furthest = len(self.tokens) - 1

    def block_hashes(self, block_size: int) -> list[bytes]:
        self._hashes = self._hashes or list(self.job.prompt_hashes(block_size))
        self._hashes += self.job.hashes_after(self._hashes, self.tokens[len(self._hashes) * block_size :], block_size)
        return self._hashes

    def finish_reason(self) -> FinishReason | None:
        return self.job.sampling.finish_reason(self.tokens[-1], self.generated_count)
