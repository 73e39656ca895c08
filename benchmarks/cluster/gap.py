"""The inter-token latency (ITL) of running streams when a long prompt arrives."""

import asyncio
import time
from itertools import pairwise
from statistics import median

from benchmarks.cluster.neighbours import Neighbours
from benchmarks.cluster.results import Gap
from kvbaton.bench.server import Reply, RequestFailedError, Server
from kvbaton.bench.step_timer import new_prompt
from kvbaton_core.percentile import percentile

STREAMS = 2
PROMPT_TOKENS = 1024
QUIET_SECONDS = 2.5
"""How long the streams are timed before the prompt comes."""
_STREAM_PROMPT = 32
_STREAM_TOKENS = 2000  # more than they get to
_ANSWER_TOKENS = 4  # so that a hand-off is in what is timed
_SETTLING_TOKENS = 5
_POLL_SECONDS = 0.1


async def time_gap(server: Server, step_tokens: int, quiet_seconds: float) -> Gap:
    replies = [Reply() for _ in range(STREAMS)]
    streams = [
        asyncio.create_task(server.generate(new_prompt(_STREAM_PROMPT), _STREAM_TOKENS, into)) for into in replies
    ]

    async def settled_after(moment: float) -> None:
        while not all(len(each.chunk_times) > _SETTLING_TOKENS and each.chunk_times[-1] > moment for each in replies):
            if ended := [stream for stream in streams if stream.done()]:
                await ended[0]
                raise RequestFailedError("a stream ended before the prompt had been prefilled")
            await asyncio.sleep(_POLL_SECONDS)

    try:
        await settled_after(0)
        neighbours, began = Neighbours(), time.monotonic()
        await asyncio.sleep(quiet_seconds)
        sent = time.monotonic()
        answer = await server.generate(new_prompt(PROMPT_TOKENS), _ANSWER_TOKENS)
        await settled_after(answered := time.monotonic())
    finally:
        for stream in streams:
            stream.cancel()
        await asyncio.gather(*streams, return_exceptions=True)
    spans = [span for reply in replies for span in pairwise(reply.chunk_times)]
    before = [end - start for start, end in spans if began <= start and end <= sent]
    during = [end - start for start, end in spans if sent < end and start < answered]
    return Gap(
        usual=median(before),
        worst_before=max(before),
        worst=max(during),
        p99=percentile(during, 99),
        first_token=answer.chunk_times[0] - sent,
        step_tokens=step_tokens,
        others_cores=neighbours.cores,
    )
