"""Priority for prompts. vLLM's own policy reorders its queue, but lets a running prompt use up every step."""

from typing import Any


class Overtaking:
    """Gives the prompts that have priority a step of their own, but never two in a row, so the others still move."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.overtook = False

    def before_step(self) -> None:
        scheduler = self._scheduler
        waiting = [request for request in scheduler.waiting if request.priority < 0]
        prompts = [request for request in scheduler.running if request.is_prefill_chunk]
        self.overtook = not self.overtook and any(request.priority < 0 for request in waiting + prompts)
        if not self.overtook:
            return
        scheduler.waiting.remove_requests(waiting)
        for request in reversed(waiting):
            scheduler.waiting.prepend_request(request)
        for request in prompts:
            if request.priority >= 0:  # the scheduler is about to count one step, and passes over it until the next
                request.next_decode_eligible_step = max(request.next_decode_eligible_step, scheduler.current_step + 2)
