"""Rounds of requests, each with a fault in its middle. Every answer must equal that of one undisturbed worker."""

import asyncio
import contextlib
import itertools
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from kvbaton_core.registry.interface import RegistryError
from kvbaton_core.registry.redis import RedisRegistry
from tests.chaos import faults
from tests.chaos.cases import Clients, make_cases
from tests.support.engines import BLOCK, TOKEN_BYTES
from tests.support.models import save_tiny_model
from tests.support.served import Served
from tests.support.waiting import eventually, holdings

ROUND, AT_ONCE, REPEATS = 50, 12, 4
HANG_SECONDS = 12
HUNG_AFTER_SECONDS = 180  # above the router's own `recovery_seconds`
FAULTS = [  # each round's, with whom they strike
    [(faults.killed, "decode")],
    [(faults.paused, "prefill"), (faults.killed, "Redis")],
    [(faults.partitioned, "decode")],
    [(faults.killed, "prefill"), (faults.paused, "Redis")],
    [(faults.kv_link_cut, "prefill")],
    [(faults.paused, "decode"), (faults.partitioned, "prefill")],
]
NIXL_FAULTS = [
    [(faults.nixl_reads_cut, "decode")],
    [(faults.nixl_reads_cut, "prefill"), (faults.killed, "decode")],  # it dies with reads under way
    [(faults.nixl_reads_cut, "decode"), (faults.killed, "prefill")],  # the memory being read goes away
]
FAILURES = ("wrong answers", "errors", "hung streams", "leaked pages", "other things held")


async def run_storm(options):
    """Returns whether the cluster came through."""
    faults.prepare_network()
    cases, began = make_cases(-(-options.requests // REPEATS), options.seed), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(Path(folder))
        shared = {"engine": options.engine, "block_size": BLOCK, "step_tokens": 128, "threads": 1}
        async with _serving(model, prefill=0, kv_cache="64MiB", **shared) as (_, calm):
            expected = {case: (await calm.answer(case))[0] for case in cases}
        print(f"{len(cases)} different requests were answered one at a time by one worker", flush=True)

        settings = {"prefill": 2, "decode": 2, "kv_cache": 96 * BLOCK * TOKEN_BYTES, "transport": options.transport}
        settings |= {"placement": "split", "hang_seconds": HANG_SECONDS, "lease_seconds": 3}
        settings |= {"kv_interface": f"{faults.KV_HOST}/32"} if options.transport != "ray" else {}
        over_nixl = options.transport == "nixl"
        env = faults.UCX_OVER_TCP if over_nixl else {}
        async with _serving(model, env=env, **shared | settings) as (served, clients):
            storm = _Storm(served, clients, expected, options.seed, over_nixl)
            try:
                await storm.blow(options.requests)
            finally:
                if not (passed := storm.report()):
                    print(served.output)
    print(f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s, with seed {options.seed}")
    return passed


@contextlib.asynccontextmanager
async def _serving(model, **settings):
    with Served(model, **settings) as served:
        async with contextlib.aclosing(Clients(served.address, served.http_address)) as clients:
            yield served, clients


class _Storm:
    def __init__(self, served, clients, expected, seed, over_nixl):
        self._served = served
        self._clients = clients
        self._expected = expected
        self._rng = random.Random(seed)
        self._over_nixl = over_nixl
        self._counts = Counter()
        self._slowest_notice = 0.0
        self._ended = False

    async def blow(self, requests):
        cases = (list(self._expected) * REPEATS)[:requests]
        self._rng.shuffle(cases)
        groups = itertools.cycle([NIXL_FAULTS, FAULTS] if self._over_nixl else [FAULTS])  # so a short run has NIXL's
        rounds = itertools.chain.from_iterable(self._rng.sample(group, len(group)) for group in groups)
        at_start = faults.ucx_bytes()  # the test of the link has used it
        for start, strikes in zip(range(0, requests, ROUND), rounds, strict=False):
            await self._round(cases[start : start + ROUND], strikes)
        if self._over_nixl:
            self._counts["bytes through UCX"] = faults.ucx_bytes() - at_start
        await eventually(lambda: self._ready(least=4), HUNG_AFTER_SECONDS)
        for name, figure in (await holdings(self._clients.grpc)).items():
            self._counts["leaked pages" if "kv_pages_held" in name else "other things held"] += figure
        self._ended = True

    def report(self):
        counts = self._counts
        for name in [*sorted(counts.keys() - FAILURES), *FAILURES]:
            print(f"{counts[name]:8,}  {name}")
        print(f"The router had logged each killed worker within {self._slowest_notice:.2f} s")
        prompt = self._slowest_notice < HANG_SECONDS / 4  # sooner than silence could tell; the log adds its own delay
        # A transport that had fallen back to gRPC would pass all else. A page for each request is far less than is due.
        used_nixl = counts["bytes through UCX"] >= counts["requests"] * BLOCK * TOKEN_BYTES
        tested = counts["streams moved"] > 0 and (used_nixl or not self._over_nixl)
        return self._ended and prompt and tested and not any(counts[name] for name in FAILURES)

    async def _round(self, cases, strikes):
        began, rng = time.monotonic(), self._rng
        workers = await eventually(lambda: self._ready(least=3), HUNG_AFTER_SECONDS)
        targets = [self._target(whom, workers, rng.random()) for _, whom in strikes]
        seconds = rng.choice([1, HANG_SECONDS / 2, HANG_SECONDS / 2, HANG_SECONDS + 2])  # unnoticed, moved, replaced
        waiting = [(case, rng.randint(1, 20) if rng.random() < 0.08 else None) for case in cases]

        async def client():
            while waiting:
                await self._ask(*waiting.pop())

        traffic = asyncio.gather(*(client() for _ in range(AT_ONCE)))
        await eventually(lambda: len(waiting) <= len(cases) * 0.6, HUNG_AFTER_SECONDS)
        with contextlib.ExitStack() as in_force:
            for (fault, whom), target in zip(strikes, targets, strict=True):
                logged = len(self._served.output)
                in_force.enter_context(fault(target))
                self._counts[f"faults: {whom} {fault.__name__.replace('_', ' ')}"] += 1
                if fault is faults.killed and whom != "Redis":
                    await self._time_notice(target.name, logged)
            await asyncio.wait([traffic], timeout=seconds)
            if seconds > HANG_SECONDS and (faults.paused, "decode") in strikes:
                await eventually(lambda: not targets[0].process.is_running(), HUNG_AFTER_SECONDS)
        await traffic
        what = ", ".join(f"{t.name} {fault.__name__}" for (fault, _), t in zip(strikes, targets, strict=True))
        print(f"{self._counts['requests']:6} requests  {time.monotonic() - began:5.1f} s  {what}", flush=True)

    async def _ask(self, case, leave_after):
        counts, expected = self._counts, self._expected[case]
        counts["requests"] += 1
        try:
            async with asyncio.timeout(HUNG_AFTER_SECONDS):
                choices, timings = await self._clients.answer(case, leave_after)
        except Exception as error:
            counts["hung streams" if isinstance(error, TimeoutError) else "errors"] += 1
            print(f"{error!r} for {case}")
            return
        left = leave_after and choices != expected and all(expected[n].startswith(choices[n]) for n in choices)
        counts["cancelled by the client" if left else "right answers" if choices == expected else "wrong answers"] += 1
        if not left and choices != expected:
            print(f"{choices} instead of {expected} for {case}, with {timings}")
        if timings:
            counts["streams moved"] += bool(timings["migrations"])
            counts["streams that recomputed KV"] += bool(timings["recomputed_n"])

    async def _ready(self, least):
        """The workers, when there are that many and Redis knows them."""
        registry = RedisRegistry(self._served.wait_for(r"unix://\S+")[0], self._served.settings["cluster"])
        ready = {each["id"] for each in (await self._clients.grpc.status())["workers"] if each["state"] == "ready"}
        try:
            workers = [each for each in await registry.workers() if each.id in ready]
        except RegistryError:
            workers = []
        await registry.close()
        if len(workers) >= least:
            return sorted(workers, key=lambda worker: worker.id)
        await asyncio.sleep(0.3)  # a replacement needs the cores
        return None

    def _target(self, whom, workers, draw):
        if whom == "Redis":
            (redis,) = (each for each in self._served.descendants() if _is_redis(each))
            return faults.Target("Redis", redis)
        pool = [worker for worker in workers if worker.role == whom]
        worker = pool[int(draw * len(pool))]
        return faults.Target(f"{whom} {worker.id}", psutil.Process(worker.pid), (worker.address, worker.kv_address))

    async def _time_notice(self, name, logged):
        began = time.monotonic()
        await eventually(lambda: f"lost worker {name.split()[1]}" in self._served.output[logged:])
        self._slowest_notice = max(self._slowest_notice, time.monotonic() - began)


def _is_redis(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() == "redis-server" and process.status() != psutil.STATUS_ZOMBIE
