"""A short-lived actor that reports one host's hardware, downloads the model to it, or frees its KV tier."""

import asyncio
import contextlib
import shutil

import psutil

from kvbaton.cluster import hub
from kvbaton.cluster.journal import Journal
from kvbaton.cluster.local_ray import restore_home
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from kvbaton_core.tiers.folder import host_path

_IDLE_BYTES_PER_SECOND = 32 << 10


class HostProbeActor(Journal):
    async def probe(self) -> Machine:
        return Machine.probe()

    async def remove_host_tier(self, cluster: str) -> None:
        await asyncio.to_thread(shutil.rmtree, host_path(cluster), ignore_errors=True)

    async def fetch(
        self, source: hub.ModelSource, name: str, weights_hash: str | None, seconds: float, check: bool = False
    ) -> Checkpoint:
        """Returns this host's copy of the model. It may take any time, but fails once it stalls for `seconds`."""
        restore_home()
        moved, lines = _bytes_moved(), set[str]()

        def note(line: str) -> None:
            lines.add(line)
            self.note(line)

        opening = asyncio.ensure_future(asyncio.to_thread(hub.open_checkpoint, source, name, note, weights_hash, check))
        known_lines = 0
        while not (await asyncio.wait([opening], timeout=seconds))[0]:
            # In a shared cache another host may do the downloading, which shows only in the lines of progress.
            has_news, known_lines = len(lines) > known_lines, len(lines)
            before, moved = moved, _bytes_moved()
            if moved and moved - before < _IDLE_BYTES_PER_SECOND * seconds and not has_news:
                raise SetupError(f"downloading or reading {name} has stalled for {seconds:g} s (load_stall_seconds)")
        return opening.result()


def _bytes_moved() -> int:
    """Returns how many bytes this process has read and written, or 0 on a system that does not count them."""
    with contextlib.suppress(AttributeError, ValueError, psutil.Error):
        counters = psutil.Process().io_counters()
        return int(counters.read_chars + counters.write_chars)
    return 0
