"""vLLM's schedulers, made to keep the worker's pace, and to say what they scheduled before it runs."""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from kvbaton_core.rates import Pace


class ObservedScheduler(Scheduler):
    on_scheduled: Callable[[SchedulerOutput], None]
    drafts: dict[str, tuple[int, int]]
    """By request, the tokens that this step drafted and accepted."""
    pace: Pace
    max_num_scheduled_tokens: int

    def schedule(self, *arguments: Any, **keywords: Any) -> SchedulerOutput:
        config, usual = self.scheduler_config, self.max_num_scheduled_tokens
        usual_for_one = config.long_prefill_token_threshold
        if self.pace.applies and config.enable_chunked_prefill:
            self._limit_prompts()
        output = super().schedule(*arguments, **keywords)
        self.max_num_scheduled_tokens, config.long_prefill_token_threshold = usual, usual_for_one
        self.on_scheduled(output)
        return output

    def make_spec_decoding_stats(self, _stats: None, **counts: Any) -> None:
        """vLLM's own statistics are off, and this is the one place where it gives them for each request."""
        request_id = counts["request_id"]
        drafted = counts["num_draft_tokens"] - (counts["num_invalid_spec_tokens"] or {}).get(request_id, 0)
        self.drafts[request_id] = drafted, counts["num_accepted_tokens"]

    def _limit_prompts(self) -> None:
        """vLLM has one budget for prompts and streams, spent oldest first, so each prompt needs a limit of its own."""
        holders = (*self.running, *self.kv_holding_waiting)  # a resumed request waits there for its first step
        progress = [(each.num_computed_tokens, each.num_prompt_tokens, each.max_tokens) for each in holders]
        # On a GPU, a prompt that is read for another worker is still here during its last step. It is no stream.
        contexts = [computed for computed, prompt, answer in progress if computed >= prompt and answer > 1]
        depths = [computed for computed, prompt, _ in progress if computed < prompt]
        if not (contexts and (depths or self.waiting)):
            return
        depth = depths[0] if depths else self.waiting.peek_request().num_tokens
        config, most, stream_tokens = self.scheduler_config, self.max_num_scheduled_tokens, 1 + self.num_spec_tokens
        chunk = max(stream_tokens, self.pace.budget(most, len(contexts), sum(contexts), depth, len(self.waiting)))
        self.max_num_scheduled_tokens = min(most, chunk + len(contexts) * stream_tokens)
        config.long_prefill_token_threshold = min(config.long_prefill_token_threshold or chunk, chunk)


class ObservedAsyncScheduler(ObservedScheduler, AsyncScheduler):
    """On a GPU, vLLM schedules the next step while the current one runs."""
