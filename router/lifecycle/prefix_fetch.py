"""Copies a prefix that one worker has cached, or can restore from its tiers, to another's cache.

It is a split job of its own, on the prefix and one more token, whose answer is thrown away. So it needs no protocol of
its own, and has the checks, leases and limits of any other transfer.
"""

import asyncio
import logging
from dataclasses import replace

from kvbaton_core.jobs import Job, Priority, Received, Sampling, Started, Token
from router.lifecycle.attempt import Attempt
from router.lifecycle.images import images_within
from router.lifecycle.timeline import Timeline
from router.processing.request import Request
from router.scheduling.interface import Candidate, Placement
from router.scheduling.load import Booking, ClusterLoad
from router.scheduling.retries import WorkerError
from router.workers.state import WorkerState

logger = logging.getLogger(__name__)
_MOST_SECONDS = 10


async def fetch_prefix(
    cluster: ClusterLoad[WorkerState], request: Request, placement: Placement, timeline: Timeline
) -> None:
    """Fetches the prefix that the placement calls for, if any, and notes what came."""
    source, target = placement.prefix_source, placement.prefill
    if not source or not {source.id, target.id} <= cluster.workers.keys():
        return
    kv_format = target.kv_format
    if kv_format.state_bytes:  # only the state after the extra token would come, and the prompt cannot use that
        return
    length, images = images_within(request.images, len(request.prompt) - (source.tokens_to_compute - 1))
    left_out = len(request.prompt) - length
    if request.images and target.uncached_tokens - left_out <= 1:  # all that it lacks of the prefix is part of an image
        return
    # vLLM caches what it has received only when it takes a step on it, which the second token is for.
    fetch = replace(request, prompt=request.prompt[:length], sampling=Sampling(2), choice_count=1)
    source, target = _shortened(source, left_out), _shortened(target, left_out)
    job = Job(
        f"{request.job_prefix}.prefix",
        fetch.prompt,
        fetch.sampling,
        request.cache_root,
        priority=Priority.HIGH,
        adapter=request.adapter,
        images=images,
    )
    try:
        with Booking(cluster, fetch, Placement(source, target)) as booking, Attempt(job, booking) as attempt:
            async with asyncio.timeout(_MOST_SECONDS):
                size_bytes, started = await _run(attempt)
    except (WorkerError, TimeoutError) as error:
        logger.info("request %s: its prefix was not fetched (%s)", request.id, type(error).__name__)
        return
    if not (size_bytes and started):
        return
    if kv_format.direct:  # all of it comes or none, and with a sliding window its size does not give its length
        timeline.note_fetch(target.uncached_tokens - 1, started)
    else:
        whole_pages = (size_bytes - kv_format.size_bytes(1)) // kv_format.page_bytes
        timeline.note_fetch(whole_pages * kv_format.block_size, started)


def _shortened(candidate: Candidate, left_out: int) -> Candidate:
    """Returns the candidate for a prompt without its end. The last token is computed, even if it is cached."""
    uncached = max(1, candidate.uncached_tokens - left_out)
    return replace(candidate, uncached_tokens=uncached, saved_tokens=min(candidate.saved_tokens, uncached - 1))


async def _run(attempt: Attempt) -> tuple[int, Started | None]:
    """Runs the job to its second token. Returns the size of the KV that came, and how the source started on it."""
    size_bytes, started = 0, None
    attempt.start()
    async for events in attempt.events:
        for event in events:
            attempt.react(event)
            match event:
                case Started():
                    started = event
                case Received():
                    size_bytes = event.size_bytes
                case Token(position=0):
                    attempt.resume({event.choice: event.token_id})
                case Token():
                    return size_bytes, started
    return size_bytes, started
