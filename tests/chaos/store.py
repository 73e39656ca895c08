"""The tiers of a chaos run: a little host memory, and a store on a small file system that is made to fail."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from kvbaton_core.tiers.folder import host_path
from tests.support.tiers import flip_a_bit, segment_files, size_of, stalled

HOST_BYTES, STORE_BYTES, DISK_BYTES = 2_500_000, 8_000_000, 32_000_000  # the requests have more KV than the store holds
_STOCKED_FILES = 20


class Store:
    def __enter__(self):
        self._disk = Path(tempfile.mkdtemp())
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "store", self._disk], check=True)
        self.settings = {"kv_host_cache": HOST_BYTES, "kv_store": self._disk / "kv", "kv_store_size": STORE_BYTES}
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self._disk], check=True)
        self._disk.rmdir()

    @property
    def is_stocked(self):
        return len(segment_files(self._disk)) >= _STOCKED_FILES

    async def excess(self, cluster):
        """Returns the bytes by which the tiers are over their sizes, once workers have had time to evict."""
        deadline, limits = time.monotonic() + 20, {host_path(cluster): HOST_BYTES, self._disk: STORE_BYTES}
        while over := sum(max(0, size_of(folder) - limit) for folder, limit in limits.items()):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        return over

    @contextlib.contextmanager
    def damaged(self, rng):
        harms = [lambda path: flip_a_bit(path, rng.random()), lambda path: os.truncate(path, 1000), Path.unlink]
        for path in segment_files(self._disk):
            with contextlib.suppress(FileNotFoundError):
                rng.choice(harms)(path)
        yield

    def stalled(self, rng):
        return stalled(segment_files(self._disk))

    @contextlib.contextmanager
    def filled(self, rng):
        """Another user of the disk takes all its free space, and whatever the workers free."""
        ended = threading.Event()
        with tempfile.TemporaryFile(dir=self._disk, buffering=0) as hog:

            def fill():
                with contextlib.suppress(OSError):
                    while True:
                        hog.write(bytes(1 << 16))

            def keep_full():
                while not ended.wait(0.01):
                    fill()

            fill()
            (thread := threading.Thread(target=keep_full)).start()
            try:
                yield
            finally:
                ended.set()
                thread.join()
