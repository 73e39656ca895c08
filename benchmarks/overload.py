"""Whether a cluster keeps completing requests when it is sent far more than it can take.

A closed loop finds the cluster's capacity, and then Poisson arrivals come at multiples of that.
Like a real client, each request gives up at a deadline, so work on one that is too late counts for nothing.
"""

import argparse
import asyncio
import contextlib
import random
import time
from collections import Counter

from benchmarks.checkout import RESULTS
from benchmarks.cluster.servers import kvbaton_serve
from benchmarks.options import add_model_flag, fetch_model, parse_options
from kvbaton import AsyncClient, KvbatonError

TARGET = 0.9
_CLOSED_LOOP_CLIENTS = 16
_WARM_UP_SHARE = 0.25  # of each run, which is not counted


class _Run:
    def __init__(self, client: AsyncClient, options: argparse.Namespace) -> None:
        self.outcomes: Counter[str] = Counter()
        self._client = client
        self._options = options
        self._random = random.Random()  # new prompts for each run, so that no cache helps
        self._counted_seconds = options.seconds * (1 - _WARM_UP_SHARE)
        self._count_from = time.monotonic() + options.seconds * _WARM_UP_SHARE

    async def completed_per_second(self, rate: float | None) -> float:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._options.seconds), asyncio.TaskGroup() as group:
                for _ in range(0 if rate else _CLOSED_LOOP_CLIENTS):
                    group.create_task(self._keep_asking())
                arrivals, due = random.Random(0), time.monotonic()
                while rate:
                    due += arrivals.expovariate(rate)
                    await asyncio.sleep(due - time.monotonic())
                    group.create_task(self._ask())
        return float(self.outcomes["completed"] / self._counted_seconds)

    async def _keep_asking(self) -> None:
        while True:
            await self._ask()

    async def _ask(self) -> None:
        options, outcome = self._options, "completed"
        prompt = self._random.choices(range(100, 250), k=options.prompt_tokens)
        try:
            stream = self._client.generate(
                prompt, max_tokens=options.answer_tokens, ignore_eos=True, timeout=options.deadline
            )
            async with stream:
                await stream.result()
        except KvbatonError as error:
            outcome = "refused" if error.retry_after_seconds else error.code.name.lower()
        if time.monotonic() >= self._count_from:
            self.outcomes[outcome] += 1


async def _measure(options: argparse.Namespace) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if not (address := options.address):
            RESULTS.mkdir(exist_ok=True)
            cluster = await stack.enter_async_context(
                kvbaton_serve(fetch_model(options.model), RESULTS / "overload.log")
            )
            address = (await cluster.describe())["address"]
        client = await stack.enter_async_context(AsyncClient(address))
        capacity = await _Run(client, options).completed_per_second(None)
        print(f"{_CLOSED_LOOP_CLIENTS} clients in a closed loop: {capacity:.2f} completed/s")
        if not capacity:
            raise SystemExit("no request completed, so there is no capacity to exceed; try a longer --deadline")
        rates = [capacity]
        for multiple in options.multiples:
            run = _Run(client, options)
            rates.append(await run.completed_per_second(multiple * capacity))
            print(f"{multiple:g}x that rate: {rates[-1]:.2f} completed/s; {dict(run.outcomes)}")
    share = rates[-1] / max(rates)
    print(f"The last is {share:.0%} of the peak; target {TARGET:.0%} {'met' if share >= TARGET else 'missed'}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("--address", help="a router's gRPC HOST:PORT; without one, it starts a cluster")
    add_model_flag(parser)
    parser.add_argument("--multiples", type=float, nargs="+", default=[1.5, 5])
    parser.add_argument("--seconds", type=float, default=50, help="for each rate")
    parser.add_argument("--deadline", type=float, default=20, help="for each request, in seconds")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--answer-tokens", type=int, default=16)
    asyncio.run(_measure(parse_options(parser, multiples=[1.5], seconds=2, prompt_tokens=16, answer_tokens=4)))


if __name__ == "__main__":
    main()
