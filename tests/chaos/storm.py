"""Rounds of requests, each with a fault in its middle. Every answer must equal that of one undisturbed worker."""

import asyncio
import contextlib
import itertools
import math
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

from kvbaton import KvbatonError
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.registry.interface import RegistryError
from kvbaton_core.registry.redis import RedisRegistry
from tests.chaos import faults
from tests.chaos.admin import Admin
from tests.chaos.cases import Clients, make_cases
from tests.chaos.store import Store
from tests.support.engines import BLOCK, TOKEN_BYTES, prompt_of
from tests.support.models import save_tiny_model
from tests.support.served import Served, survivors
from tests.support.waiting import eventually, holdings

REPEATS = 4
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
FAILURES = ("wrong answers", "errors", "hung streams", "failed commands", "leaked pages", "other things held")
FAILURES += ("bytes over a tier's size",)

WORKERS, ROUTERS = 4, 2
# With so many query heads a long prompt takes tens of milliseconds, so that a transfer can pay. The KV is no larger.
AUTO_MODEL = {"num_attention_heads": 32}
AUTO_SETTINGS = {"workers": WORKERS, "routers": ROUTERS}
AUTO_SETTINGS |= {"ttft": 3, "tpot": 0.02, "gap_growth": 2}
SPLIT_SETTINGS = {"prefill": 2, "decode": 2}
AUTO_PAGES, SPLIT_PAGES = 256, 96
COMMANDS = ("skew", "drain", "grow", "shrink")  # under auto, one in each round
EXERCISED = {  # a run fails if any of these counts is 0
    "split": ("streams moved", "streams resumed", "placed split"),
    "auto": (
        *("streams moved", "streams resumed", "placed split", "placed whole by forecast"),
        *("role moves for the traffic", "scales", "drains"),
    ),
}
EXERCISED_WITH_TIERS = ("tokens restored from host memory", "tokens restored from the store")
STORE_ROUNDS = (None, None, "damaged", "stalled", "filled")  # each fault lasts for a whole round
STORE_FAULTS = {  # with what workers must then log
    "damaged": ("damaged segments found", "checksum is wrong|it is cut short"),
    "stalled": ("stalled reads given up", "cannot be read: it did not answer"),
    "filled": ("saves refused by a full disk", "cannot be written: No space left"),
}
TRAFFIC_MOVE = "The traffic keeps"  # in the supervisor's log
ROUTER_KILLS = "faults: router killed"
SURGE_SECONDS = 20
FORECAST_REASONS = {"short_prompt", "cached", "slow_link", "prefill_busy", "decode_busy"}  # for running whole


async def run_storm(options):
    """Returns whether the cluster came through."""
    faults.prepare_network()
    is_auto, began = options.placement == "auto", time.monotonic()
    cases = make_cases(-(-options.requests // REPEATS), options.seed, long_prefixes=is_auto)
    with tempfile.TemporaryDirectory() as folder, Store() as store:
        model = save_tiny_model(Path(folder), **AUTO_MODEL if is_auto else {})
        shared = {"engine": options.engine, "dtype": "auto", "block_size": BLOCK, "step_tokens": 128, "threads": 1}
        expected = await calm_answers(model, cases, **shared)

        settings = {"placement": options.placement, "transport": options.transport}
        settings |= AUTO_SETTINGS if is_auto else SPLIT_SETTINGS
        in_bfloat16 = options.engine == "builtin" and Machine.probe().has_bfloat16
        settings["kv_cache"] = (AUTO_PAGES if is_auto else SPLIT_PAGES) * BLOCK * TOKEN_BYTES // (1 + in_bfloat16)
        settings |= {"hang_seconds": HANG_SECONDS, "lease_seconds": 3}
        settings |= {"kv_interface": f"{faults.KV_HOST}/32"} if options.transport != "ray" else {}
        settings |= store.settings if options.tiers else {}
        env = faults.UCX_OVER_TCP if options.transport == "nixl" else {}
        async with (
            serving(model, env=env, **shared | settings) as (served, clients),
            contextlib.aclosing(Admin(served.address)) as admin,
        ):
            storm = Storm(served, clients, admin, expected, options, store if options.tiers else None)
            try:
                await storm.blow(options.requests)
            finally:
                if not (passed := storm.report()):
                    print(served.output)
    print(f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s, with seed {options.seed}")
    return passed


@contextlib.asynccontextmanager
async def serving(model, key=None, **settings):
    with Served(model, **settings) as served:
        async with contextlib.aclosing(Clients(served.address, served.http_address, key)) as clients:
            yield served, clients


async def calm_answers(model, cases, **settings):
    """Returns each case's answer from one worker that has nothing else to do."""
    async with serving(model, prefill=0, kv_cache="64MiB", **settings) as (_, calm):
        expected = {case: (await calm.answer(case))[0] for case in cases}
    print(f"{len(cases)} different requests were answered one at a time by one worker", flush=True)
    return expected


class Storm:
    round_requests, at_once, hang_seconds = 50, 12, HANG_SECONDS
    failures = FAILURES
    router_kills = (False, True, False)  # by round

    def __init__(self, served, clients, admin, expected, options, store):
        self._store = store
        self._store_rng = random.Random(options.seed)  # its draws depend on timing, and must not move the others
        self._served = served
        self._clients = clients
        self._expected = expected
        self._admin = admin
        self._rng = random.Random(options.seed)
        self._placement = options.placement
        self._over_nixl = options.transport == "nixl"
        self._routers = {}  # by request
        self._counts = Counter()
        self._slowest_notice = 0.0
        self._ended = False
        self._port_is_open = asyncio.Event()
        self._port_is_open.set()

    async def blow(self, requests):
        cases = list(itertools.islice(itertools.cycle(self._expected), requests))
        self._rng.shuffle(cases)
        groups = itertools.cycle([NIXL_FAULTS, FAULTS] if self._over_nixl else [FAULTS])  # so a short run has NIXL's
        rounds = itertools.chain.from_iterable(self._rng.sample(group, len(group)) for group in groups)
        at_start = faults.ucx_bytes()  # the test of the link has used it
        commands = itertools.cycle(self._commands())
        store_faults = itertools.cycle(STORE_ROUNDS if self._store else [None])
        router_kills = itertools.cycle(self.router_kills)
        for start, strikes, command in zip(range(0, requests, self.round_requests), rounds, commands, strict=False):
            async with self._with_store(next(store_faults)):
                await self._round(cases[start : start + self.round_requests], strikes, command, next(router_kills))
        if self._over_nixl:
            self._counts["bytes through UCX"] = faults.ucx_bytes() - at_start
        await eventually(lambda: self._ready(least=WORKERS), HUNG_AFTER_SECONDS)
        for name, figure in (await holdings(self._clients.grpc)).items():
            self._counts["leaked pages" if "kv_pages_held" in name else "other things held"] += figure
        if self._store:
            self._counts["bytes over a tier's size"] = await self._store.excess(self._served.settings["cluster"])
        self._ended = True

    def _commands(self):
        return COMMANDS if self._placement == "auto" else [None]

    def _exercised(self):
        """Returns the counts without which the run proves too little."""
        by_cache = EXERCISED_WITH_TIERS if self._store else ("tokens fetched",) * (self._placement == "auto")
        return *EXERCISED[self._placement], *by_cache

    @contextlib.asynccontextmanager
    async def _with_store(self, fault):
        if not fault:
            yield
            return
        async with asyncio.timeout(HUNG_AFTER_SECONDS):
            while not self._store.is_stocked:  # after a full disk, saving pauses for a while
                await self._ask(self._store_rng.choice(list(self._expected)), None)
        self._counts[f"faults: store {fault}"] += 1
        with getattr(self._store, fault)(self._store_rng):
            yield
            for _ in range(self.round_requests):  # the round's own may all have missed the store
                if re.search(STORE_FAULTS[fault][1], self._served.output):
                    break
                await self._ask(self._store_rng.choice(list(self._expected)), None)

    def report(self):
        counts, by_router = self._counts, Counter(self._routers.values())
        counts.update({f"requests on record for router {router}": count for router, count in by_router.items()})
        counts["role moves"] = self._served.output.count("Moved the")
        counts["role moves for the traffic"] = self._served.output.count(TRAFFIC_MOVE)
        logged = dict(STORE_FAULTS[fault] for fault in STORE_FAULTS if counts[f"faults: store {fault}"])
        counts.update({name: len(re.findall(line, self._served.output)) for name, line in logged.items()})
        for name in [*sorted(counts.keys() - self.failures), *self.failures]:
            print(f"{counts[name]:8,}  {name}")
        print(f"The router had logged each killed worker within {self._slowest_notice:.2f} s")
        prompt = (
            self._slowest_notice < self.hang_seconds / 4
        )  # sooner than silence could tell; the log adds its own delay
        untested = [name for name in (*self._exercised(), *logged) if not counts[name]]
        places = {router.partition("-")[0] for router in by_router}  # a replacement takes its router's
        if len(places) < self._served.settings.get("routers", 1):
            untested.append("requests on every router")
        # A transport that had fallen back to gRPC would pass all else. A page for each request is far less than is due.
        if self._over_nixl and counts["bytes through UCX"] < counts["requests"] * BLOCK * TOKEN_BYTES:
            untested.append("KV through UCX")
        if untested:
            print(f"The run proves too little, since it lacked: {', '.join(untested)}")
        return self._ended and prompt and not untested and not any(counts[name] for name in self.failures)

    async def _round(self, cases, strikes, command, kills_router):
        began, rng = time.monotonic(), self._rng
        taken = sum(whom != "Redis" for _, whom in strikes) + (command == "drain")
        untouched = await eventually(lambda: self._exposed(taken), HUNG_AFTER_SECONDS)
        targets = [self._take_target(whom, untouched, rng.random()) for _, whom in strikes]
        hang = self.hang_seconds
        seconds = rng.choice([1, hang / 2, hang / 2, hang + 2])  # unnoticed, moved, replaced
        waiting = [(case, rng.randint(1, 20) if rng.random() < 0.08 else None) for case in cases]

        async def client():
            while waiting:
                await self._ask(*waiting.pop())

        router = await eventually(self._router_in_use, HUNG_AFTER_SECONDS) if kills_router else None
        traffic = asyncio.gather(*(client() for _ in range(self.at_once)))
        if router:
            traffic = asyncio.gather(traffic, await self._kill_router(router))
        await eventually(lambda: len(waiting) <= len(cases) * 0.6, math.inf)  # each request has its own deadline
        with contextlib.ExitStack() as in_force:
            for (fault, whom), target in zip(strikes, targets, strict=True):
                logged = len(self._served.output)
                in_force.enter_context(fault(target))
                self._counts[f"faults: {target.name.split()[0]} {fault.__name__.replace('_', ' ')}"] += 1
                if fault is faults.killed and whom != "Redis":
                    await self._time_notice(target.name, logged)
            operating = asyncio.create_task(self._operate(command, untouched[0].id))
            await asyncio.wait([traffic, operating], timeout=seconds)
            if seconds > hang and (faults.paused, "decode") in strikes:
                await eventually(lambda: not targets[0].process.is_running(), HUNG_AFTER_SECONDS)
        await asyncio.gather(traffic, operating)
        with contextlib.suppress(KvbatonError):  # the records are in Redis, which may be down
            self._routers |= await self._admin.routers_by_request()
        what = [f"{t.name} {fault.__name__}" for (fault, _), t in zip(strikes, targets, strict=True)]
        what = ", ".join(filter(None, [router and f"router {router['id']} killed", *what, command]))
        print(f"{self._counts['requests']:6} requests  {time.monotonic() - began:5.1f} s  {what}", flush=True)

    async def _router_in_use(self):
        """Returns the router that the gRPC client is connected to, once all are up. They share their ports."""
        request_id = (await self._clients.grpc.generate([1], max_tokens=1).result()).request_id
        await asyncio.sleep(1)  # for its record
        with contextlib.suppress(KvbatonError):
            router_id = (await self._admin.routers_by_request()).get(request_id)
            routers = {each["id"]: each for each in (await self._clients.grpc.status())["routers"]}
            return len(routers) == self._served.settings.get("routers", 1) and routers.get(router_id)

    async def _kill_router(self, router):
        """Kills it just after a long gRPC answer has begun, and returns that answer's task once the port is open."""
        over_grpc = (case for case in self._expected if case.api == "grpc")
        longest, choices = max(over_grpc, key=lambda case: len(self._expected[case][0])), {}
        answer = asyncio.create_task(self._ask(longest, None, choices))
        await eventually(lambda: choices or answer.done(), math.inf)
        # Open requests must survive. A new one is refused while nothing listens, as it should be, so those wait.
        self._port_is_open.clear()
        await asyncio.sleep(0.005)
        self._counts[ROUTER_KILLS] += 1
        (process := psutil.Process(router["pid"])).kill()
        await eventually(lambda: not survivors([process]))
        await eventually(self._has_router, HUNG_AFTER_SECONDS)
        self._port_is_open.set()
        return answer

    async def _has_router(self):
        """Whether both clients that use gRPC get through, to a router that has its workers."""
        with contextlib.suppress(KvbatonError):
            await self._clients.grpc.generate([1], max_tokens=1).result()
            return await self._admin.routers_by_request()
        await asyncio.sleep(0.3)
        return False

    async def _operate(self, command, healthy_worker_id):
        scales = {
            # A ratio that does not suit the traffic, which the cluster is then free to put right.
            "skew": [{"prefill": 1, "decode": WORKERS - 1}, {"workers": WORKERS}],
            "grow": [{"workers": WORKERS + 1}],
            "shrink": [{"workers": WORKERS}],
        }
        moves = self._served.output.count(TRAFFIC_MOVE)
        try:
            async with asyncio.timeout(HUNG_AFTER_SECONDS):
                for sizes in scales.get(command, ()):
                    await self._admin.scale(**sizes)
                    self._counts["scales"] += 1
                if command == "skew":
                    await asyncio.gather(*(self._surge(moves) for _ in range(3)))
                if command == "drain":
                    await self._admin.drain(healthy_worker_id)
                    self._counts["drains"] += 1
        except (KvbatonError, TimeoutError) as error:
            self._counts["failed commands"] += 1
            print(f"{error!r} for {command}")

    async def _surge(self, moves):
        """Sends new documents until roles move. On a fast machine, one round is too little prefill to move any."""
        deadline = time.monotonic() + SURGE_SECONDS
        while self._served.output.count(TRAFFIC_MOVE) == moves and time.monotonic() < deadline:
            self._counts["extra prompts, sent to move roles"] += 1
            prompt = prompt_of(1000, self._counts["extra prompts, sent to move roles"])
            await self._clients.grpc.generate(prompt, max_tokens=1).result()

    async def _ask(self, case, leave_after, choices=None):
        await self._port_is_open.wait()
        counts, expected = self._counts, self._expected[case]
        choices, kills = {} if choices is None else choices, counts[ROUTER_KILLS]
        counts["requests"] += 1
        try:
            async with asyncio.timeout(HUNG_AFTER_SECONDS):
                _, timings = await self._clients.answer(case, leave_after, choices)
        except Exception as error:
            is_right_so_far = all(expected[n].startswith(choices[n]) for n in choices)
            if isinstance(error, httpx.TransportError) and counts[ROUTER_KILLS] > kills and is_right_so_far:
                counts["HTTP requests that broke with their router"] += 1
                return
            counts["hung streams" if isinstance(error, TimeoutError) else "errors"] += 1
            print(f"{error!r} for {case}")
            return
        left = leave_after and choices != expected and all(expected[n].startswith(choices[n]) for n in choices)
        counts["cancelled by the client" if left else "right answers" if choices == expected else "wrong answers"] += 1
        if not left and choices != expected:
            print(f"{choices} instead of {expected} for {case}, with {timings}")
        if timings:
            counts["streams moved"] += bool(timings["migrations"])
            counts["streams resumed"] += bool(timings["resumed_n"])
            counts["streams that recomputed KV"] += bool(timings["recomputed_n"])
            counts["placed split" if timings["placement"] == "split" else "placed whole"] += 1
            counts["placed whole by forecast"] += timings["placement_reason"] in FORECAST_REASONS
            counts["tokens fetched"] += timings["fetched_n"]
            counts["tokens restored from host memory"] += timings["restored_host_n"]
            counts["tokens restored from the store"] += timings["restored_store_n"]

    async def _exposed(self, taken):
        """Returns the workers that faults may strike, once the cluster can do without `taken` of them."""
        return await self._ready(least=max(3, taken + 1))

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

    def _take_target(self, whom, workers, draw):
        """Removes a worker that it picks from `workers`. If the pool has none left, it picks from the other."""
        if whom == "Redis":
            (redis,) = (each for each in self._served.descendants() if _is_redis(each))
            return faults.Target("Redis", redis)
        pool = [worker for worker in workers if worker.role == whom] or workers
        workers.remove(worker := pool[int(draw * len(pool))])
        addresses = worker.address, worker.kv_address
        return faults.Target(f"{worker.role} {worker.id}", psutil.Process(worker.pid), addresses)

    async def _time_notice(self, name, logged):
        began = time.monotonic()
        await eventually(lambda: f"lost worker {name.split()[1]}" in self._served.output[logged:])
        self._slowest_notice = max(self._slowest_notice, time.monotonic() - began)


def _is_redis(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() == "redis-server" and process.status() != psutil.STATUS_ZOMBIE
