"""Fetches an image's pixels only when vLLM is about to compute its tokens, and holds the request back meanwhile."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from kvbaton_core.engine.vllm.images import VllmImageProcessor
from kvbaton_core.jobs import Job, Refused

_IDLE_WAIT_SECONDS = 0.005  # the longest that an idle engine's next command waits


class PixelLoader:
    """It is for the engine's thread only. An image whose KV is cached, or was handed over, is never decoded."""

    def __init__(self, core: EngineCore, processor: VllmImageProcessor) -> None:
        self._core = core
        self._processor = processor
        self._loads: dict[str, dict[int, Future[Any]]] = {}  # by job and image
        self._awaited: list[Future[Any]] = []  # those that hold a request back in this step
        self._refusals: dict[str, Refused] = {}

    def load(self, job: Job, request: Request, computed: int) -> bool:
        """Returns whether the request has the pixels of each image past `computed` tokens. If not, they are coming."""
        loads, is_ready = self._loads.setdefault(job.id, {}), True
        for index, (image, feature) in enumerate(zip(job.images, request.mm_features, strict=True)):
            if image.end <= computed:
                continue
            load = loads[index] = loads.get(index) or self._processor.pixels(image)
            if not load.done():
                self._awaited.append(load)
                is_ready = False
            elif error := load.exception():
                self._refusals[job.id] = Refused(job.id, f"image {index + 1} cannot be read: {error}")
                return False
            else:
                feature.data = load.result()
        return is_ready

    def note_scheduled(self, scheduled: SchedulerOutput) -> None:
        """Sends V1 the pixels of requests that return from a preemption. It has only those that they first needed."""
        for request_id in scheduled.scheduled_cached_reqs.resumed_req_ids:
            if features := self._core.scheduler.requests[request_id].mm_features:
                # Ranks take calls in order, so this comes before the pass.
                arguments = request_id, features
                self._core.model_executor.collective_rpc("kvbaton_set_images", args=arguments, non_block=True)

    def end_step(self, refuse: Callable[[Refused], None], is_idle: bool) -> bool:
        """Refuses the jobs whose pixels failed, and if idle waits a moment for more. Returns whether to step again."""
        awaited, refusals, self._awaited, self._refusals = self._awaited, self._refusals, [], {}
        for refusal in refusals.values():
            refuse(refusal)
        if is_idle and awaited:
            wait(awaited, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        return bool(awaited or refusals)

    def forget(self, job_id: str) -> None:
        for load in self._loads.pop(job_id, {}).values():
            load.cancel()
