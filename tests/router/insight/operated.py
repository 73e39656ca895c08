"""An in-process cluster whose steps take a set time, and whose supervisor obeys `kvbaton scale` and `drain`."""

import asyncio
import json
import re
import time
from datetime import UTC, datetime
from statistics import mean

from kvbaton import KvbatonError
from tests.support import in_process
from tests.support.commands import kvbaton
from tests.support.engines import GREEDY, prompt_of
from tests.support.waiting import eventually

NO_HURRY = 60


def paced(step=0.0, token=0.0, stream=0.0):
    """Options for a worker that takes so many seconds for each step, each prompt token and each stream in a step."""

    class Paced:
        def __init__(self, model):
            self._model = model

        def forward(self, spans):
            time.sleep(step + sum(token * len(span.tokens) if span.tokens[1:] else stream for span in spans))
            return self._model.forward(spans)

    return {"wrap": Paced}


class Operated(in_process.Unsupervised):
    def __init__(self, options):
        """`options` are those of each pool's workers, by role."""
        self.options = options
        self.pools, self.problems, self.events = {"prefill": 0, "decode": 0}, [], []

    @classmethod
    async def start(cls, start_cluster, monkeypatch, *roles, prefill=None, decode=None, **settings):
        self = cls({"prefill": prefill or {}, "decode": decode or {}})
        monkeypatch.setattr(in_process, "Unsupervised", lambda: self)
        self.cluster = await start_cluster(**{"ttft": NO_HURRY, "tpot": NO_HURRY} | settings)
        self.client, self.workers = self.cluster.client, self.cluster.workers
        for role in roles:
            await self.add(role)
        return self

    def report(self):
        return super().report() | {"pools": self.pools, "problems": self.problems, "events": self.events}

    async def scale(self, prefill, decode, workers, model):
        self.pools |= {role: size for role, size in (("prefill", prefill), ("decode", decode)) if size is not None}
        await self.start_missing()
        self.problems = []
        yield "Scaled"

    async def drain(self, worker_id, replace):
        (worker,) = [each for each in self.workers if each.id == worker_id]
        await self.kill(worker)
        await self.start_missing()
        yield "Drained"

    async def add(self, role, **options):
        self.pools[role] += 1
        return await self.cluster.add_worker(role, **self.options[role] | options)

    async def kill(self, *workers):
        known = self.cluster.dispatcher.model.directory.workers
        for worker in workers:
            self.workers.remove(worker)
            await worker.stop()
        await eventually(lambda: not any(each.id in known and known[each.id].usable for each in workers))

    async def start_missing(self):
        for role, size in self.pools.items():
            for _ in range(size - sum(worker.record.role == role for worker in self.workers)):
                worker = await self.cluster.add_worker(role, **self.options[role])
                self.events.append({"time": datetime.now(UTC).isoformat(), "text": f"{worker.id} is ready"})

    def ask(self, prompt, tokens=4, **options):
        return self.client.generate(prompt, max_tokens=tokens, **GREEDY | options).result()

    async def together(self, seeds, length=100, tokens=4, **options):
        """Returns each request's answer or error."""
        asked = (self.ask(prompt_of(length, seed), tokens, **options) for seed in seeds)
        return await asyncio.gather(*asked, return_exceptions=True)

    async def in_turn(self, seeds, length=100, tokens=4, **options):
        return [each for seed in seeds for each in await self.together([seed], length, tokens, **options)]

    async def give_up(self, seeds, seconds):
        """Sends requests whose clients leave after so long."""
        waiting, dispatcher = asyncio.ensure_future(self.together(seeds)), self.cluster.dispatcher
        await eventually(lambda: dispatcher.active_requests == len(seeds))
        await asyncio.sleep(seconds)
        waiting.cancel()
        await eventually(lambda: not dispatcher.active_requests)

    async def findings(self, *flags, status=0):
        return json.loads(await kvbaton("doctor", "--json", *flags, at=self.cluster.router, status=status))["findings"]

    async def names(self, *flags, status=0):
        return [finding["name"] for finding in await self.findings(*flags, status=status)]

    async def obey(self, finding, command):
        """Runs the `kvbaton` command that the advice gives, as it is written there."""
        (words,) = re.findall(rf"`kvbaton ({command} [^`]+)`", finding["advice"])
        await kvbaton(*words.split(), at=self.cluster.router)


async def announce_adapter(cluster, name):
    """Has the default model's workers list an adapter. Their engines lack it, so no request may name it."""
    model = cluster.dispatcher.model
    for worker in (each for each in cluster.workers if each.id in model.directory.workers):
        worker._announcer.amend(adapters={name: "0" * 32})
    await eventually(lambda: all(name in each.record.adapters for each in model.directory.workers.values()))


def settings_in(finding, flag):
    """Returns the flags that the advice gives with `flag`, as settings."""
    (words,) = [each.split() for each in re.findall(r"`(--[^`]+)`", finding["advice"]) if flag in each.split()]
    return {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}


def words(finding):
    return " ".join([finding["title"], *finding["evidence"], finding["advice"]])


def errors(answers):
    return [answer for answer in answers if isinstance(answer, KvbatonError)]


def ttft(answers):
    return mean(answer.timings.ttft_ms for answer in answers)


def tpot(answers):
    return mean(answer.timings.predicted_ms / (answer.timings.predicted_n - 1) for answer in answers)
