"""A TCP relay that a test can throttle, cut or drop. Like a paused process or a dead switch, a cut one says nothing."""

import asyncio
import contextlib
import weakref

from kvbaton_core.tasks import Tasks


class Cable:
    def __init__(self, target):
        self.target = target
        self.bytes_per_second = None  # of each connection
        self.connections = 0
        self._whole = asyncio.Event()
        self._whole.set()
        self._tasks = Tasks()
        self._ends = weakref.WeakSet()

    async def __aenter__(self):
        self._server = await asyncio.start_server(lambda *ends: self._tasks.start(self._relay(*ends)), "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self._tasks.stop()

    def cut(self):
        self._whole.clear()

    def heal(self):
        self._whole.set()

    def drop(self):
        """Ends the open connections, as the death of a process does."""
        for end in list(self._ends):
            end.transport.abort()

    async def _relay(self, reader, writer):
        self._ends.add(writer)
        self.connections += 1
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*self.target.rsplit(":", 1))
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                await self._whole.wait()
                if self.bytes_per_second:
                    await asyncio.sleep(len(data) / self.bytes_per_second)
                writer.write(data)
                await writer.drain()
