"""The wait for a model that has no workers while it is idle. The supervisor starts them when it hears of a request."""

import asyncio
import time
from collections.abc import Callable

from grpc import StatusCode

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import KvbatonError
from kvbaton_core.settings import Settings
from router.workers.directory import WorkerDirectory

_POLL_SECONDS = 0.05
_UNKNOWN_CONTEXT = 1 << 20


class OnDemand:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, directory: WorkerDirectory) -> None:
        self.was_wanted = False
        """Whether a request has come since the supervisor last asked."""
        self.context_len = _configured_context(settings, checkpoint)
        """What requests are checked against while there is no worker to say."""
        self._wait_seconds = settings.load_wait_seconds
        self._directory = directory

    @property
    def is_loaded(self) -> bool:
        """Whether it has a worker that is to stay. Those that drain may be going idle."""
        return any(worker.usable and not worker.record.draining for worker in self._directory.workers.values())

    async def wait(self, failure: Callable[[], KvbatonError | None]) -> float:
        """Asks for the workers, and returns the seconds until the first was ready. Raises if none comes."""
        began, waited = time.monotonic(), 0.0
        self.was_wanted = True
        while not self.is_loaded:
            if error := failure():
                raise error
            if waited >= self._wait_seconds:
                message = f"the model was idle, and has not loaded in {self._wait_seconds:g} s (load_wait_seconds)"
                raise KvbatonError(StatusCode.UNAVAILABLE, message, reason="STILL_LOADING")
            await asyncio.sleep(_POLL_SECONDS)
            self.was_wanted, waited = True, time.monotonic() - began
        return waited


def _configured_context(settings: Settings, checkpoint: Checkpoint) -> int:
    limits = [settings.vllm_arguments(role).get("max_model_len") for role in ("prefill", "decode")]
    limits.append(checkpoint.text_config.get("max_position_embeddings"))
    return max((limit for limit in limits if isinstance(limit, int) and limit > 0), default=_UNKNOWN_CONTEXT)
