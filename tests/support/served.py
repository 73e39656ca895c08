"""`kvbaton serve` as a user runs it: its own process, its own Ray, and a process for each worker."""

import asyncio
import os
import re
import secrets
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from kvbaton import AsyncClient
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.hashing import cache_root
from kvbaton_core.jobs import Job, Sampling
from kvbaton_core.registry.redis import RedisRegistry
from kvbaton_core.rpc.network import open_channel
from kvbaton_core.rpc.wire import pack_job
from kvbaton_core.stubs.worker_pb2_grpc import PrefillStub
from tests.support.peering import PEERING
from tests.support.programs import KVBATON, run_kvbaton
from tests.support.waiting import assert_idle


class Served:
    def __init__(self, model, command=(KVBATON,), cwd=None, env=None, **settings):
        self.model = model
        self.settings = {"model": model, "cluster": secrets.token_hex(4), "grpc_port": 0, "http_port": 0}
        self.settings |= {"engine": "builtin", "dtype": "float32"} | settings  # as with no GPU
        variables = {f"KVBATON_{name.upper()}": str(value) for name, value in self.settings.items()}
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115 - closed by __exit__
        self.process = subprocess.Popen(
            [*command, "serve"],
            env=os.environ | variables | (env or {}),
            cwd=cwd,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    def wait_for(self, pattern):
        deadline = time.monotonic() + 540
        while not (found := re.search(pattern, self.output)):
            assert self.process.poll() is None or re.search(pattern, self.output), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)
        return found

    @property
    def address(self):
        return self.wait_for(r"gRPC +(\S+)\n")[1]

    @property
    def http_address(self):
        return self.wait_for(r"://(\S+)/health")[1]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    async def warm_only(self, role, prompt):
        """Goes round the router, to put a prompt in one worker's cache."""
        registry = RedisRegistry(self.settings["redis_url"], self.settings["cluster"])
        (worker,) = [record for record in await registry.workers() if record.role == role]
        await registry.close()
        job = Job(secrets.token_hex(4), prompt, Sampling(1), cache_root(Checkpoint.open(self.model).weights_hash))
        async with open_channel(worker.address) as channel:
            async for message in PrefillStub(channel).Run(pack_job(job), metadata=PEERING.metadata):
                if message.events[-1].HasField("token"):
                    return

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure and self.process.poll() is None and "kvbaton is ready" in self.output:
                with ThreadPoolExecutor() as elsewhere:  # this thread may be running an event loop
                    elsewhere.submit(asyncio.run, self._assert_idle()).result()
        finally:
            self._stop()

    async def _assert_idle(self):
        async with AsyncClient(self.address, tls=self.settings.get("tls_cert")) as client:
            await assert_idle(client)

    def _stop(self):
        with self._log:
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGINT)
            try:
                self.process.wait(30)
            finally:
                self.process.kill()


def refusal(*arguments, env=None):
    done = run_kvbaton("serve", "--grpc-port", 0, "--http-port", 0, *arguments, env=env, seconds=540)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def survivors(processes, seconds=0):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left
