"""Additions to vLLM's scheduling: paced chunked prefill, priority, and a report of each step before it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, filterfalse
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from kvbaton_core.engine.vllm.background import BackgroundRequests, is_background, pause
from kvbaton_core.engine.vllm.lora import adapters_to_admit
from kvbaton_core.jobs import PromptLogprobs
from kvbaton_core.rates import Pace


class ObservedScheduler(Scheduler):
    on_scheduled: Callable[[SchedulerOutput], None]
    drafts: dict[str, tuple[int, int]]
    """By request, the tokens that this step drafted and accepted."""
    scored: dict[str, list[PromptLogprobs]]
    """By request, the prompt log probabilities from the pass that this step collected."""
    pace: Pace
    background: BackgroundRequests
    max_num_scheduled_tokens: int
    load_pixels: Callable[[Request, int], bool]
    """Returns whether a request has the pixels of its images past so many tokens."""
    awaits_pixels = False
    """Whether a request was passed over for them in this step."""

    def schedule(self, *arguments: Any, **keywords: Any) -> SchedulerOutput:
        config, usual = self.scheduler_config, self.max_num_scheduled_tokens
        usual_for_one = config.long_prefill_token_threshold
        if has_background := self.background.are_present:
            self.background.step_aside()
        if self.pace.applies and config.enable_chunked_prefill:
            self._limit_prompts()
        if has_background:
            self.background.share()
        if config.disable_chunked_mm_input:
            self._fit_whole_images(usual)
        if self.lora_config:
            waiting = chain(self.kv_holding_waiting, self.waiting)
            self._admitted_adapters = adapters_to_admit(self.lora_config.max_loras, self.running, waiting)
        self.awaits_pixels = False
        output = super().schedule(*arguments, **keywords)
        if has_background:
            self.background.step_back_in(output)
        self.max_num_scheduled_tokens, config.long_prefill_token_threshold = usual, usual_for_one
        self.on_scheduled(output)
        return output

    def update_from_output(self, scheduled: SchedulerOutput, output: Any) -> Any:
        """Takes the prompt log probabilities out first, since vLLM allows none before a prompt's end."""
        if output.prompt_logprobs_dict:
            self.scored, output.prompt_logprobs_dict = output.prompt_logprobs_dict, {}
        return super().update_from_output(scheduled, output)

    def make_spec_decoding_stats(self, _stats: None, **counts: Any) -> None:
        """Records a request's draft counts. vLLM's own statistics are off, and only here are they per request."""
        request_id = counts["request_id"]
        drafted = counts["num_draft_tokens"] - (counts["num_invalid_spec_tokens"] or {}).get(request_id, 0)
        self.drafts[request_id] = drafted, counts["num_accepted_tokens"]

    def _free_request_blocks(self, request: Request) -> None:
        self.background.note_release(request)
        super()._free_request_blocks(request)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Returns whether a waiting request may be scheduled. vLLM passes over those that may not."""
        has_slot = not request.lora_request or request.lora_request in self._admitted_adapters
        return has_slot and bool(super()._handle_blocked_waiting_request(request))

    def _ec_transfer_pending(self, request: Request, computed: int) -> bool:
        """Returns whether a waiting request lacks an input for the encoder. vLLM asks once it knows the cache hit."""
        if not request.mm_features or self.load_pixels(request, computed - self.prefix_replay_tokens):
            return False
        self.awaits_pixels = True
        return True

    def _try_schedule_encoder_inputs(
        self, request: Request, computed: int, tokens: int, *rest: Any, **named: Any
    ) -> Any:
        """Ends no chunk inside an image, if the model cannot. vLLM would, in a chunk that does not begin before it."""
        if self.scheduler_config.disable_chunked_mm_input:
            for start, end in _image_ranges(request):
                if start < computed + tokens < end:
                    tokens = max(0, start - computed)
        return super()._try_schedule_encoder_inputs(request, computed, tokens, *rest, **named)

    def _fit_whole_images(self, most: int) -> None:
        """Widens a paced step to the longest image that is yet to be computed, which would otherwise never fit."""
        requests = chain(self.running, self.kv_holding_waiting, self.waiting)
        lengths = [end - start for it in requests for start, end in _image_ranges(it) if end > it.num_computed_tokens]
        if not lengths:
            return
        config, chunk = self.scheduler_config, max(lengths) + self.num_prefill_lookahead
        with_streams = chunk + len(self.running) * (1 + self.num_spec_tokens)
        self.max_num_scheduled_tokens = min(most, max(self.max_num_scheduled_tokens, with_streams))
        if config.long_prefill_token_threshold:
            config.long_prefill_token_threshold = max(config.long_prefill_token_threshold, chunk)

    def _limit_prompts(self) -> None:
        """Caps prefill for the step and for each prompt: vLLM spends one budget on prefill and decode, oldest first."""
        # A resumed request waits among those that hold KV for its first step.
        holders = filterfalse(is_background, (*self.running, *self.kv_holding_waiting))
        progress = [(each.num_computed_tokens, each.num_prompt_tokens, each.max_tokens) for each in holders]
        # On a GPU, a prefill-only request is still here during its last step. It is no stream.
        contexts = [computed for computed, prompt, answer in progress if computed >= prompt and answer > 1]
        begun = [(computed, prompt - computed) for computed, prompt, _ in progress if computed < prompt]
        if not (contexts and (begun or self.waiting)):
            return
        depth, left = begun[0] if begun else (self.waiting.peek_request().num_tokens,) * 2
        config, most, stream_tokens = self.scheduler_config, self.max_num_scheduled_tokens, 1 + self.num_spec_tokens
        prompts = len(begun) + len(self.waiting)
        chunk = max(stream_tokens, self.pace.budget(most, len(contexts), sum(contexts), depth, prompts, left))
        self.max_num_scheduled_tokens = min(most, chunk + len(contexts) * stream_tokens)
        config.long_prefill_token_threshold = min(config.long_prefill_token_threshold or chunk, chunk)


class ObservedAsyncScheduler(ObservedScheduler, AsyncScheduler):
    """On a GPU, vLLM schedules the next step while the current one runs."""


class PrioritySteps:
    """Gives the prompts of high priority a step of their own, but never two in a row, so the others still move.

    vLLM's own priority policy reorders its queue, but lets a running prompt use up every step.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.is_priority_step = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """Arranges vLLM's queues for the step that runs inside it."""
        scheduler = self._scheduler
        if any(request.priority for request in scheduler.running):
            scheduler.running.sort(key=_place_in_batch)
        holding = scheduler.kv_holding_waiting  # resumed requests, which vLLM takes before all others that wait
        prompts = [request for request in scheduler.running if request.is_prefill_chunk]
        candidates = chain(scheduler.waiting, holding, prompts)
        self.is_priority_step = not self.is_priority_step and any(request.priority < 0 for request in candidates)
        if not self.is_priority_step:
            yield
            return
        for queue in (scheduler.waiting, holding):
            queue.remove_requests(urgent := [request for request in queue if request.priority < 0])
            _prepend(queue, urgent)
        for request in prompts:
            if request.priority >= 0:
                pause(scheduler, request)
        recomputing = [it for it in holding if it.priority >= 0 and it.num_computed_tokens < it.num_prompt_tokens]
        holding.remove_requests(recomputing)
        yield
        _prepend(holding, recomputing)


def _image_ranges(request: Request) -> Iterator[tuple[int, int]]:
    places = (feature.mm_position for feature in request.mm_features)
    return ((place.offset, place.offset + place.length) for place in places)


def _place_in_batch(request: Request) -> int:
    """vLLM spends its budget from the front, and preempts from the back. A high prompt in front would take it all."""
    if is_background(request):
        return 2 if request.is_prefill_chunk else 1
    return 0 if request.is_prefill_chunk else int(request.priority)


def _prepend(queue: Any, requests: list[Any]) -> None:
    for request in reversed(requests):
        queue.prepend_request(request)
