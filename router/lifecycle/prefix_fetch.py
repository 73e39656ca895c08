"""Copies a cached prefix from one worker's cache to another's.

It is a split job of its own, on the prefix and one more token, whose answer is thrown away. So it needs no protocol of
its own, and has the checks, leases and limits of any other transfer.
"""

import asyncio
import logging
from dataclasses import replace

from kvbaton_core.jobs import Job, Received, Sampling, Token
from router.lifecycle.attempt import Attempt
from router.processing.request import Request
from router.scheduling.interface import Placement
from router.scheduling.load import Booking, ClusterLoad
from router.scheduling.retries import WorkerError
from router.workers.state import WorkerState

logger = logging.getLogger(__name__)
_MOST_SECONDS = 10


async def fetch_prefix(cluster: ClusterLoad[WorkerState], request: Request, placement: Placement) -> int:
    """Fetches the prefix that the placement calls for, if any, and returns how many tokens came."""
    source, target = placement.prefix_source, placement.prefill
    if not source or not {source.id, target.id} <= cluster.workers.keys():
        return 0
    kv_format = target.kv_format
    if kv_format.state_bytes:  # only the state after the extra token would come, and the prompt cannot use that
        return 0
    left_out = source.uncached_tokens - 1
    # vLLM caches what it has received only when it takes a step on it, which the second token is for.
    fetch = replace(request, prompt=request.prompt[: -left_out or None], sampling=Sampling(2), choice_count=1)
    source, target = (replace(each, uncached_tokens=each.uncached_tokens - left_out) for each in (source, target))
    job = Job(f"{request.job_prefix}.prefix", fetch.prompt, fetch.sampling, request.cache_root, priority=True)
    try:
        with Booking(cluster, fetch, Placement(source, target)) as booking, Attempt(job, booking) as attempt:
            async with asyncio.timeout(_MOST_SECONDS):
                size_bytes = await _run(attempt)
    except (WorkerError, TimeoutError) as error:
        logger.info("request %s: its prefix was not fetched (%s)", request.id, type(error).__name__)
        return 0
    if not size_bytes:
        return 0
    if kv_format.direct:  # all of it comes or none, and with a sliding window its size does not give its length
        return target.uncached_tokens - 1
    whole_pages = (size_bytes - kv_format.size_bytes(1)) // kv_format.page_bytes
    return whole_pages * kv_format.block_size


async def _run(attempt: Attempt) -> int:
    """Runs the job to its second token, and returns the size of the KV that came."""
    size_bytes = 0
    attempt.start()
    async for events in attempt.events:
        for event in events:
            attempt.react(event)
            match event:
                case Received():
                    size_bytes = event.size_bytes
                case Token(position=0):
                    attempt.resume({event.choice: event.token_id})
                case Token():
                    return size_bytes
    return size_bytes
