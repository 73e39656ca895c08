"""One model's part of a router."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Literal

from grpc import StatusCode

from kvbaton_core.balance import Demand
from kvbaton_core.chat_templates import ChatTemplates, find_chat_templates
from kvbaton_core.checkpoint import Checkpoint, checkpoint_task
from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Image, Priority
from kvbaton_core.settings import Settings, Task
from kvbaton_core.tenants import Tenants
from router.insight.record import Record
from router.lifecycle.call import Call
from router.lifecycle.images import expand_images
from router.lifecycle.on_demand import OnDemand
from router.processing.request import RawRequest, Request, RequestValidator
from router.processing.tokenizer import PromptTokenizer
from router.scheduling.background import try_place_background
from router.scheduling.load import ClusterLoad
from router.scheduling.queue import RequestQueue
from router.workers.adapters import spellings
from router.workers.directory import RegistryMirror, WorkerDirectory
from router.workers.state import WorkerState

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_HIGH_WEIGHT = 100  # times the tenant's own: high goes first, and yet normal still moves


class ServedModel:
    """A model's tokenizer, workers, targets and queue. What is common to all models is the `Dispatcher`'s."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        mirror: RegistryMirror,
        tenants: Tenants,
        chat_template: ChatTemplates | None = None,
    ) -> None:
        self.name, *self.aliases = names = settings.served_model_name or [checkpoint.name]
        self.task: Task = settings.task or checkpoint_task(checkpoint.folder)
        self.spellings = {spelling for name in names for spelling in spellings(name)}
        self.settings, self.checkpoint = settings, replace(checkpoint, name=self.name)
        self.tenants = tenants
        self.checkpoint_name = checkpoint.name
        """The hub name or the folder, which a profile goes by."""
        templates = chat_template or find_chat_templates(checkpoint.folder)
        tokenizer = PromptTokenizer(checkpoint, templates)
        self.validator = RequestValidator(
            self.checkpoint, tokenizer, takes_biases=_takes_biases(settings), tenants=tenants
        )
        for problem in tokenizer.template.problems() if self.task == "generate" else ():
            logger.warning("%s; --chat-template can give the model another", problem)
        self.directory = WorkerDirectory(checkpoint, self.task, mirror)
        self.on_demand = OnDemand(settings, checkpoint, self.directory) if settings.loads_on_demand else None
        if settings.engine != "builtin":
            self.validator.expand_images = self._expand_images
        self.demand = Demand()
        self.load = ClusterLoad(self.directory.workers, settings.placement, settings.ttft, settings.tpot, self.demand)
        self.clock = asyncio.get_running_loop()
        self.queue = RequestQueue(self.load, self.clock)
        self.background_queue = RequestQueue(self.load, self.clock, try_place_background)
        self.load.on_release = self._wake_queues
        self.active_requests = 0
        self.starting = False
        """Set while the first workers load, so that early requests do not all land on whichever is quickest."""
        self.load_error = ""
        """Why the supervisor could not start the workers of a model that loads on demand, or is one of several."""
        self.pinned = False
        """Set while an experiment fixes the placement mode and the targets."""
        self.replaying = asyncio.Lock()
        """Resumed answers take turns at rebuilding their state, since a router's death sends hundreds at once."""
        self.last_tries = defaultdict[Priority, asyncio.Lock](asyncio.Lock)
        """Last tries start one at a time, so that a request that kills workers takes no neighbour with it.

        Each priority has its own lock, which a paused background request may hold for long.
        """

    @property
    def context_len(self) -> int:
        """The most tokens that any worker takes in a prompt and its answer."""
        context = max((worker.record.context for worker in self.directory.usable()), default=0)
        if self.on_demand:
            context = self.on_demand.context_len = context or self.on_demand.context_len
        return context

    @property
    def adapters(self) -> dict[str, str]:
        """The hash of each LoRA adapter, by name."""
        return self.directory.adapters.hashes

    @property
    def state(self) -> Literal["serving", "starting", "idle", "loading", "down"]:
        if self.on_demand:
            if self.on_demand.is_loaded:
                return "serving"
            return "down" if self.load_error else "loading" if self.active_requests else "idle"
        if self.starting:
            return "starting"
        return "serving" if self.directory.usable() else "down"

    def adapter_named(self, name: str) -> str:
        """Returns the adapter's own name, or nothing if a request's `model` names no adapter of this model."""
        return "" if name.lower() in self.spellings else self.directory.adapters.find(name)

    def name_for(self, asked: str) -> str:
        """Returns the name that an answer carries: its adapter's, or else the model's."""
        return self.adapter_named(asked) or self.name

    def not_serving_reason(self) -> KvbatonError | None:
        """Returns why there is no worker to serve a request, if there is none. Being busy is no such reason."""
        if self.on_demand:
            return None if self.on_demand.is_loaded else self._load_failure()
        if self.starting:
            return KvbatonError(StatusCode.UNAVAILABLE, "the workers are still starting")
        if self.directory.usable():
            return None
        return self._load_failure() or KvbatonError(StatusCode.UNAVAILABLE, "no worker is ready")

    def _load_failure(self) -> KvbatonError | None:
        if not self.load_error:
            return None
        return KvbatonError(StatusCode.UNAVAILABLE, f"the model did not load: {self.load_error}", reason="LOAD_FAILED")

    def validate(self, raw: RawRequest, tenant: str, call: Call) -> Awaitable[Request]:
        """Returns the tokenized request. A name that is not the model's own needs its adapter, or is refused."""
        if not raw.model or raw.model.lower() in self.spellings:
            return self.validator.validate(raw, self.context_len, tenant)
        call.adapter = call.adapter or self.directory.adapters.current(raw.model, self.directory.usable())
        return self.validator.validate(raw, self.context_len, tenant, call.adapter[1])

    async def validate_and_load(self, raw: RawRequest, tenant: str, call: Call) -> tuple[Request, float]:
        """Returns the same for a model that may be idle, with the seconds until that had a worker.

        An idle model's request is validated twice: bad input is to wake nothing, but only workers know their context.
        """
        arrived_at, was_idle = time.monotonic(), self.state != "serving"
        if was_idle:
            await self.validator.validate(replace(raw, model=""), self.context_len, tenant)
        await self.wait_until_loaded()
        load_seconds = time.monotonic() - arrived_at if was_idle else 0.0
        return replace(await self.validate(raw, tenant, call), arrived_at=arrived_at), load_seconds

    async def wait_until_loaded(self) -> float:
        """Returns the seconds that an idle model took to get a worker, and 0 at once for any other."""
        return await self.on_demand.wait(self._load_failure) if self.on_demand else 0.0

    def take_use(self) -> bool:
        """Returns whether a request is open, or one has asked for the workers since the last call."""
        if self.on_demand and self.on_demand.was_wanted:
            self.on_demand.was_wanted = False
            return True
        return self.active_requests > 0

    def early_refusal(self, raw: RawRequest, tenant: str, queue_timeout: float) -> KvbatonError | None:
        """Returns the refusal that the queue would give, so that no time goes on tokenizing the request."""
        priority = self.priority_of(raw, tenant)
        return self.queue_for(priority).early_refusal(tenant, priority, queue_timeout)

    def note_end(self, record: Record) -> None:
        """Counts an answer that missed a target, from which scaling learns how much a worker can take."""
        ttft_ms = record.timings.ttft_ms - record.timings.load_ms
        is_late = ttft_ms > 1000 * self.load.ttft or (record.tpot_ms or 0) > 1000 * self.load.tpot
        self.demand.missed += is_late and record.has_targets and record.outcome == "ok"

    def priority_of(self, raw: RawRequest, tenant: str) -> Priority:
        return raw.priority_under(self.tenants.policy(tenant))

    def queue_for(self, priority: Priority) -> RequestQueue[WorkerState]:
        return self.background_queue if priority is Priority.BACKGROUND else self.queue

    def weight_of(self, tenant: str, priority: Priority) -> float:
        """Returns a weight in the queue. Any tenant's decisions are high, so they alone earn it no larger share."""
        policy = self.tenants.policy(tenant)
        return policy.weight * (_HIGH_WEIGHT if priority is policy.max_priority is Priority.HIGH else 1)

    async def poll_for_capacity(self) -> None:
        """Wakes the queue for capacity that no release announces, such as a new worker or another router's load."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._wake_queues()

    async def _expand_images(
        self, prompt: list[int], files: Sequence[bytes], tenant: str
    ) -> tuple[list[int], tuple[Image, ...]]:
        await self.wait_until_loaded()  # only a worker knows how many tokens an image is
        return await expand_images(self.directory, prompt, files, tenant)

    def _wake_queues(self) -> None:
        self.queue.wake()
        self.background_queue.wake()


def _takes_biases(settings: Settings) -> bool:
    """Whether every worker takes a `logit_bias`, which vLLM does not while it speculates."""
    arguments = settings.vllm_args | settings.prefill_vllm_args | settings.decode_vllm_args
    speculates = settings.draft_tokens or settings.decode_draft_tokens or arguments.get("speculative_config")
    return settings.engine == "builtin" or not speculates
