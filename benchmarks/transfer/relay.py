"""A slow link: a TCP relay that passes bytes on at a set rate, and saves none of it up while it is idle."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

from kvbaton_core.tasks import Tasks

_SLACK_SECONDS = 0.003  # what a sleep may overshoot by, and the next one makes up for


@asynccontextmanager
async def slow_link(target: str, bytes_per_second: float) -> AsyncIterator[str]:
    """Yields an address that leads to `target`."""
    tasks, free_at = Tasks(), 0.0

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, slow: bool) -> None:
        nonlocal free_at
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 16):
                if slow:
                    free_at = max(free_at, time.monotonic() - _SLACK_SECONDS) + len(data) / bytes_per_second
                    await asyncio.sleep(free_at - time.monotonic())
                writer.write(data)
                await writer.drain()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host, port = target.rsplit(":", 1)
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(copy(reader, far_writer, slow=False), copy(far_reader, writer, slow=True))

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.start(relay(reader, writer))

    with closing(await asyncio.start_server(accept, "127.0.0.1", 0)) as server:
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            await tasks.stop()
