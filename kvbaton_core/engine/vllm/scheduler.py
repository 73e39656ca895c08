"""vLLM's schedulers, made to say what they scheduled before it runs."""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler


class ObservedScheduler(Scheduler):
    on_scheduled: Callable[[SchedulerOutput], None]

    def schedule(self, *arguments: Any, **keywords: Any) -> SchedulerOutput:
        output = super().schedule(*arguments, **keywords)
        self.on_scheduled(output)
        return output


class ObservedAsyncScheduler(ObservedScheduler, AsyncScheduler):
    """On a GPU, vLLM schedules the next step while the current one runs."""
