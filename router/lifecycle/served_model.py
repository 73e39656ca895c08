"""One model's part of a router."""

import asyncio
import logging
from collections import defaultdict
from dataclasses import replace
from typing import Literal

from grpc import StatusCode

from kvbaton_core.balance import Demand
from kvbaton_core.chat_templates import ChatTemplates, find_chat_templates
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError
from kvbaton_core.jobs import Priority
from kvbaton_core.settings import Settings, Task
from kvbaton_core.tenants import Tenants
from router.insight.record import Record
from router.processing.request import RawRequest, RequestValidator
from router.processing.tokenizer import PromptTokenizer
from router.scheduling.background import try_place_background
from router.scheduling.load import ClusterLoad
from router.scheduling.queue import RequestQueue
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
        self.task: Task = settings.task or "generate"
        self.settings, self.checkpoint = settings, replace(checkpoint, name=self.name)
        self.tenants = tenants
        self.checkpoint_name = checkpoint.name
        """The hub name or the folder, which a profile goes by."""
        templates = chat_template or find_chat_templates(checkpoint.folder)
        untagged = [name.removesuffix(":latest") for name in names]  # Ollama's clients may leave that tag out
        tokenizer = PromptTokenizer(checkpoint, templates)
        self.validator = RequestValidator(checkpoint, tokenizer, names + untagged, _takes_biases(settings), tenants)
        for problem in tokenizer.template.problems() if self.task == "generate" else ():
            logger.warning("%s; --chat-template can give the model another", problem)
        self.directory = WorkerDirectory(settings.model_id, checkpoint, mirror)
        self.demand = Demand()
        self.load = ClusterLoad(self.directory.workers, settings.placement, settings.ttft, settings.tpot, self.demand)
        self.clock = asyncio.get_running_loop()
        self.queue = RequestQueue(self.load, self.clock)
        self.background_queue = RequestQueue(self.load, self.clock, try_place_background)
        self.load.on_release = self._wake_queues
        self.active_requests = 0
        self.starting = False
        """Set while the first workers load, so that early requests do not all land on whichever is quickest."""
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
        return max((worker.record.context for worker in self.directory.usable()), default=0)

    @property
    def adapters(self) -> dict[str, str]:
        """The hash of each LoRA adapter, by name."""
        return self.directory.adapters.hashes

    @property
    def state(self) -> Literal["serving", "starting", "idle", "loading", "down"]:
        if self.starting:
            return "starting"
        return "serving" if self.directory.usable() else "down"

    def adapter_named(self, name: str) -> str:
        """Returns the adapter's own name, or nothing if a request's `model` names no adapter of this model."""
        return self.directory.adapters.find(name)

    def name_for(self, asked: str) -> str:
        """Returns the name that an answer carries: its adapter's, or else the model's."""
        return self.adapter_named(asked) or self.name

    def not_serving_reason(self) -> KvbatonError | None:
        """Returns why there is no worker to serve a request, if there is none. Being busy is no such reason."""
        if self.starting:
            return KvbatonError(StatusCode.UNAVAILABLE, "the workers are still starting")
        if not self.directory.usable():
            return KvbatonError(StatusCode.UNAVAILABLE, "no worker is ready")
        return None

    def early_refusal(self, raw: RawRequest, tenant: str, queue_timeout: float) -> KvbatonError | None:
        """Returns the refusal that the queue would give, so that no time goes on tokenizing the request."""
        priority = self.priority_of(raw, tenant)
        return self.queue_for(priority).early_refusal(tenant, priority, queue_timeout)

    def note_end(self, record: Record) -> None:
        """Counts an answer that missed a target, from which scaling learns how much a worker can take."""
        is_late = record.timings.ttft_ms > 1000 * self.load.ttft or (record.tpot_ms or 0) > 1000 * self.load.tpot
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

    def _wake_queues(self) -> None:
        self.queue.wake()
        self.background_queue.wake()


def _takes_biases(settings: Settings) -> bool:
    """Whether every worker takes a `logit_bias`, which vLLM does not while it speculates."""
    arguments = settings.vllm_args | settings.prefill_vllm_args | settings.decode_vllm_args
    speculates = settings.draft_tokens or settings.decode_draft_tokens or arguments.get("speculative_config")
    return settings.engine == "builtin" or not speculates
