"""Makes vLLM's background requests yield their time, their pages and their places in the batch to all others.

vLLM's own priority policy would only order its queue and its victims: a request that waits preempts nobody, and one
that runs is never paused. So its policy stays first come, first served, and the queues are arranged around each step.
"""

import time
from collections.abc import Callable
from itertools import chain, islice, takewhile
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from kvbaton_core.engine.background import BackgroundPages, share_step


def is_background(request: Request) -> bool:
    return bool(request.priority > 0)


def pause(scheduler: Any, request: Request) -> None:
    """Leaves a running request out of the next step. The scheduler counts that step before it looks."""
    request.next_decode_eligible_step = max(request.next_decode_eligible_step, scheduler.current_step + 2)
    if request.mm_features:  # a prompt that it waits for may need the room of the image that it has begun
        scheduler.encoder_cache_manager.free(request)


class BackgroundRequests:
    """It relies on `PrioritySteps` to keep them at the end of `running`, from where vLLM preempts."""

    def __init__(self, core: EngineCore, expects_kv: Callable[[], bool]) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._expects_kv = expects_kv
        self._hidden: list[Request] = []
        self._to_preempt = 0  # vLLM does not say what a request lacks, so this doubles each step until it is let in
        self._pages = BackgroundPages()
        self._pool = core.scheduler.kv_cache_manager.block_pool
        self._take_blocks = self._pool.free_block_queue.popleft_n
        self._pool.free_block_queue.popleft_n = self._take_background_blocks_first

    @property
    def are_present(self) -> bool:
        return any(map(is_background, chain(self._scheduler.running, self._scheduler.waiting)))

    @property
    def tries_again(self) -> bool:
        """Whether the next step will make room for a request, even if this one ran nothing."""
        return bool(self._to_preempt) and self._others_wait() and self._youngest() is not None

    def step_aside(self) -> None:
        """Takes those that wait out of vLLM's queue for one step, and preempts those that are in another's way."""
        for _ in range(self._to_preempt if self._others_wait() else 0):
            if victim := self._youngest():
                self._preempt(victim)
        self._hidden = list(filter(is_background, self._scheduler.waiting))
        self._scheduler.waiting.remove_requests(self._hidden)

    def share(self) -> None:
        """Gives them the part of the step that it has time for, and pauses the rest."""
        scheduler, config = self._scheduler, self._scheduler.scheduler_config
        own = list(filter(is_background, scheduler.running))
        others = [each for each in scheduler.running if not is_background(each)]
        prompts_first = self._others_wait() or any(each.is_prefill_chunk for each in others)
        streams, tokens = ([], 0) if prompts_first or (not others and self._expects_kv()) else self._work(own, others)
        for request in set(own).difference(streams):
            if not (tokens and request.is_prefill_chunk):
                pause(scheduler, request)
        if not tokens:
            return
        stream_tokens = 1 + scheduler.num_spec_tokens
        tokens = max(tokens, stream_tokens)
        for_streams = (len(others) + len(streams)) * stream_tokens
        scheduler.max_num_scheduled_tokens = min(scheduler.max_num_scheduled_tokens, for_streams + tokens)
        if not scheduler.reset_preempted_req_ids:  # the model runner must hear of a preemption before a return
            scheduler.waiting.extend(self._hidden)
            self._hidden = []
        if config.enable_chunked_prefill:
            config.long_prefill_token_threshold = min(config.long_prefill_token_threshold or tokens, tokens)

    def step_back_in(self, scheduled: SchedulerOutput) -> None:
        scheduler = self._scheduler
        scheduler.waiting.extend(self._hidden)
        self._hidden = []
        has_budget = scheduled.total_num_scheduled_tokens < scheduler.max_num_scheduled_tokens
        lacks_room = has_budget and self._others_wait() and not scheduler.awaits_pixels
        is_in_the_way = lacks_room and self._youngest() is not None
        self._to_preempt = min(2 * self._to_preempt or 1, len(scheduler.running)) if is_in_the_way else 0
        for request in filter(is_background, scheduler.running):
            if count := scheduled.num_scheduled_tokens.get(request.request_id):
                self._pages.note_computed(self._pages_of(request, request.num_computed_tokens - count))

    def make_room(self) -> bool:
        """Preempts one between steps, and frees its pages at once. Returns False if none is running."""
        if (victim := self._youngest()) is None:
            return False
        if not self._scheduler._request_blocks_can_be_freed(victim):  # a pass in flight is writing to them
            self._core.collective_rpc("kvbaton_wait_for_device")
            for request in filter(is_background, self._scheduler.running):
                request.last_sched_seq = self._scheduler.processed_step_seq
        self._preempt(victim)
        return True

    def note_release(self, request: Request) -> None:
        if self._pages.pages:
            self._pages.note_release(self._pages_of(request, 0), is_background(request))

    def _work(self, own: list[Request], others: list[Request]) -> tuple[list[Request], int]:
        scheduler = self._scheduler
        contexts = {each: each.num_computed_tokens for each in own if not each.is_prefill_chunk}
        begun = (each.num_computed_tokens for each in own if each.is_prefill_chunk)
        depth = next(chain(begun, (each.num_tokens for each in self._hidden)), 0)
        most, lengths = scheduler.max_num_scheduled_tokens, [each.num_computed_tokens for each in others]
        streams, tokens = share_step(scheduler.pace, lengths, contexts, depth, most)
        if scheduler.need_mamba_block_aligned_split or not scheduler.scheduler_config.enable_chunked_prefill:
            tokens = most if tokens and not others else 0  # vLLM would never schedule a small chunk
        return streams, tokens

    def _others_wait(self) -> bool:
        return bool(self._scheduler.kv_holding_waiting) or not all(map(is_background, self._scheduler.waiting))

    def _youngest(self) -> Request | None:
        return next(filter(is_background, reversed(self._scheduler.running)), None)

    def _preempt(self, request: Request) -> None:
        scheduler = self._scheduler
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=scheduler.requires_kv_delivery)

    def _pages_of(self, request: Request, start: int) -> list[int]:
        blocks = self._scheduler.connector.blocks_of(request.request_id, start, request.num_computed_tokens)
        return [block.block_id for block in chain(*blocks)]

    def _take_background_blocks_first(self, count: int) -> Any:
        """Stands in for the free list's `popleft_n`. Blank pages, which are at its front, still go before any other."""
        if self._pages.pages:
            free, blocks = self._pool.free_block_queue, self._pool.blocks
            blank = list(takewhile(lambda block: block.block_hash is None, islice(free.iter_blocks_after(None), count)))
            taken = self._pages.take(count - len(blank), lambda page: _is_evictable(blocks[page]))
            for page in taken:
                free.remove(blocks[page])
            free.prepend_n([blocks[page] for page in taken])
        return self._take_blocks(count)


def _is_evictable(block: Any) -> bool:
    return block.ref_cnt == 0 and block.block_hash is not None
