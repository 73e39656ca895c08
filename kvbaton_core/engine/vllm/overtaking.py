"""Priority for prompts. vLLM's own policy reorders its queue, but lets a running prompt use up every step."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any


class PrioritySteps:
    """Gives the prompts that have priority a step of their own, but never two in a row, so the others still move."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.is_priority_step = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """Arranges vLLM's queues for the step that runs inside it."""
        scheduler = self._scheduler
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
            if request.priority >= 0:  # the scheduler is about to count one step, and passes over it until the next
                request.next_decode_eligible_step = max(request.next_decode_eligible_step, scheduler.current_step + 2)
        recomputing = [it for it in holding if it.priority >= 0 and it.num_computed_tokens < it.num_prompt_tokens]
        holding.remove_requests(recomputing)
        yield
        _prepend(holding, recomputing)


def _prepend(queue: Any, requests: list[Any]) -> None:
    for request in reversed(requests):
        queue.prepend_request(request)
