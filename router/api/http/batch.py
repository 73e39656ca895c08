"""Several prompts as one answer."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import astuple, replace

from kvbaton_core.results import Chunk, Usage
from router.processing.request import RawRequest

_REFUSAL_SECONDS = 5


async def merge(streams: list[AsyncGenerator[Chunk, None]], raw: RawRequest) -> AsyncGenerator[Chunk, None]:
    """Choices are numbered prompt by prompt. The last chunk has the usage of all, and its own prompt's timings."""
    reads = {asyncio.ensure_future(anext(stream)): number for number, stream in enumerate(streams)}
    usages: list[Usage] = []
    try:
        # Any prompt's refusal gets its status, but the first answers do not pile up while the last prompts queue.
        await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
        done, _ = await asyncio.wait(reads, timeout=_REFUSAL_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
        for read in done:
            read.result()
        while reads:
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for read in sorted(done, key=reads.__getitem__):
                chunk, number = read.result(), reads.pop(read)
                if chunk.usage:
                    usages.append(chunk.usage)
                else:
                    reads[asyncio.ensure_future(anext(streams[number]))] = number
                total = None if reads else Usage(*map(sum, zip(*map(astuple, usages), strict=True)))
                yield replace(chunk, choice=number * int(raw.options.get("n", 1)) + chunk.choice, usage=total)
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
