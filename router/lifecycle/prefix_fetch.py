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
from router.scheduling.booking import Booking
from router.scheduling.least_loaded import Candidate, Placement
from router.workers.connection import WorkerError
from router.workers.directory import WorkerDirectory

logger = logging.getLogger(__name__)
_MOST_SECONDS = 10


async def fetch_prefix(directory: WorkerDirectory, request: Request, holder: Candidate, reader: Candidate) -> int:
    """Returns the tokens that came. If none do, the reader computes them as it would have."""
    if not {holder.id, reader.id} <= directory.workers.keys():
        return 0
    if reader.kv_format.state_bytes:  # only the state after the extra token would come, and the prompt cannot use that
        return 0
    left_out = holder.uncached_tokens - 1
    # vLLM caches what it has received only when it takes a step on it, which the second token is for.
    errand = replace(request, prompt=request.prompt[: -left_out or None], sampling=Sampling(2), choice_count=1)
    source, target = (replace(each, uncached_tokens=each.uncached_tokens - left_out) for each in (holder, reader))
    job = Job(f"{request.id}.prefix", errand.prompt, errand.sampling, request.cache_root, priority=True)
    try:
        with Attempt(job, Placement(holder.id, reader.id), Booking(directory, errand, source, target)) as attempt:
            async with asyncio.timeout(_MOST_SECONDS):
                size_bytes = await _follow(attempt)
    except (WorkerError, TimeoutError) as error:
        logger.info("request %s: its prefix was not fetched (%s)", request.id, type(error).__name__)
        return 0
    if reader.kv_format.direct:  # all of it comes or none, and with a sliding window its size does not give its length
        return target.uncached_tokens - 1 if size_bytes else 0
    size, page_bytes = reader.kv_format.block_size, reader.kv_format.page_bytes
    return (size_bytes - reader.kv_format.size_bytes(1)) // page_bytes * size if size_bytes else 0


async def _follow(attempt: Attempt) -> int:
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
