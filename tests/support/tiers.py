"""Filling a tier, looking into its folder, and making its disk misbehave."""

import contextlib
import fcntl
import signal
import sys

import pytest

from kvbaton_core.tiers.segments import FILE_NAME
from tests.support.engines import GREEDY, prompt_of
from tests.support.waiting import eventually

PROMPT = prompt_of(700, "tiers")  # two segments
WHOLE_BLOCKS = 688
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/shm or file leases")


async def ask(cluster, prompt=PROMPT, max_tokens=4):
    return await cluster.client.generate(prompt, max_tokens=max_tokens, **GREEDY).result()


async def replace_workers(cluster, *roles, **options):
    await saved(cluster)
    for worker in cluster.workers:
        await worker.stop()
    cluster.workers.clear()
    return [await cluster.add_worker(role, **options) for role in roles]


def segment_files(folder):
    return sorted(path for path in folder.rglob("*.kv") if FILE_NAME.fullmatch(path.name))


def size_of(folder):
    size_bytes = 0
    for path in segment_files(folder):
        with contextlib.suppress(FileNotFoundError):
            size_bytes += path.stat().st_size
    return size_bytes


def flip_a_bit(path, share=0.5):
    with path.open("r+b") as file:
        file.seek(at := int(share * (path.stat().st_size - 1)))
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 1]))


@contextlib.contextmanager
def stalled(paths):
    """Makes whoever opens these files wait in the kernel, as for a file server that has gone. It needs Linux."""
    usual = signal.signal(signal.SIGIO, signal.SIG_IGN)  # which asks the holder of a lease to give it up
    try:
        with contextlib.ExitStack() as leases:
            for path in paths:
                with contextlib.suppress(FileNotFoundError, BlockingIOError):  # evicted, or being read
                    fcntl.fcntl(leases.enter_context(path.open("rb")), fcntl.F_SETLEASE, fcntl.F_WRLCK)
            yield
    finally:
        signal.signal(signal.SIGIO, usual)


async def saved(cluster):
    """Waits until an in-process cluster has saved all that it will, and its workers and router know of it."""
    directory = cluster.dispatcher.model.directory

    def is_settled():
        caches = [worker.cache for worker in cluster.workers if not worker.loop.stopped.is_set()]
        if any(cache._transcripts or not all(saver.idle.is_set() for saver in cache._savers) for cache in caches):
            return False
        return all(
            not (tier._unsent or tier._unconfirmed or tier._unwritten)
            and tier.id in directory.tiers
            and tier.index.sizes == directory.tiers[tier.id].sizes
            for cache in caches
            for tier in cache.tiers
        )

    await eventually(is_settled)
