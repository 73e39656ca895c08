"""Times the built-in engine with and without speculation, on one core.

The two engines take turns step by step, the one that is behind going next, so that both meet the same machine.
"""

import argparse
import random
import time
from dataclasses import dataclass, replace
from operator import sub
from pathlib import Path
from statistics import median
from typing import cast

from transformers import AutoTokenizer

from benchmarks.engine.perplexity import TEXT
from benchmarks.engine.report import spread, table
from benchmarks.engine.run_kvbaton import load_kernels
from benchmarks.options import add_model_flag, fetch_model, parse_options
from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.meter import StepMeter
from kvbaton_core.engine.options import BuiltinOptions
from kvbaton_core.jobs import Drafted, Job, JobEvent, Sampling, Token

_ANSWER_TOKENS = 128
_GAIN, _NO_LOSS = 1.8, 0.97
_CODE = """\
def summarize(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        if order.coupon is not None:
            price -= order.coupon.discount(price)
        totals[order.customer] = totals.get(order.customer, 0) + price
    best = max(totals, key=totals.get)
    print(f"{len(totals)} customers, led by {best}")
    return totals
"""


@dataclass(frozen=True, slots=True)
class Workload:
    prompt: list[int]
    sampling: Sampling
    target: float
    streams: int = 1


class Runner:
    """Steps an engine, and keeps its rates up to date as a worker does. Time is this thread's own."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._meter = engine, StepMeter.warm_up(engine)
        self.events: list[JobEvent] = []
        self.seconds, self.timed_tokens, self.busy = 0.0, 0, False

    @property
    def tokens(self) -> list[tuple[str, int, int]]:
        return sorted((each.job_id, each.position, each.token_id) for each in self.events if isinstance(each, Token))

    def start(self, work: Workload) -> None:
        """Prefills the prompts, which is not timed."""
        self.events = []
        for stream in range(work.streams):
            self._engine.add(Job(str(stream), work.prompt, work.sampling))
        while len({job_id for job_id, _, _ in self.tokens}) < work.streams:
            self.step()
        self.seconds, self.timed_tokens = 0.0, 0

    def step(self) -> None:
        engine = self._engine
        engine.pace.rates = self._meter.rates
        before, began = engine.stats(), time.thread_time()
        self.busy = engine.step(self.events.extend)
        seconds, after = time.thread_time() - began, engine.stats()
        if self.busy:
            self._meter.note((1, *map(sub, after.work, before.work)), seconds)
            self.seconds += seconds
            self.timed_tokens += after.tokens_generated - before.tokens_generated


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine.speculation", description=__doc__)
    parser.add_argument("--draft-tokens", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--int8", action="store_true", help="give both engines 8-bit weights")
    add_model_flag(parser)
    options = parse_options(parser, repeats=1)
    if min(options.repeats, options.draft_tokens) < 1:
        parser.error("--repeats and --draft-tokens must be at least 1")
    folder, plain = fetch_model(options.model), BuiltinOptions(page_count=512, kernels=True, int8=options.int8)
    runners = [Runner(load_kernels(folder, replace(plain, draft_tokens=most))) for most in (0, options.draft_tokens)]
    rows = [[name, *_compare(runners, work, options.repeats)] for name, work in _workloads(folder).items()]
    print(f"{options.model}, drafts of up to {options.draft_tokens}.")
    print("Tokens per second of CPU time, as median (range):\n")
    print(table(["Workload", "Plain", "Speculating", "Ratio", "Accepted", "Target", "Result"], rows))


def _workloads(folder: Path) -> dict[str, Workload]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    greedy = Sampling(_ANSWER_TOKENS, stop_token_ids=frozenset({tokenizer.eos_token_id}))

    def ask(request: str) -> list[int]:
        chat = [{"role": "user", "content": request}]
        return cast("list[int]", tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    passage = TEXT.read_text("utf-8").split("\n\n")[3].replace(" the same ", " teh same ").replace("which", "whcih", 1)
    edit_text = ask(f"Correct the spelling mistakes in this text, and change nothing else.\n\n{passage}")
    edit_code = ask(f"Rename the variable `totals` to `sums` in this code.\n\n```python\n{_CODE}```")
    story = ask("Write a short story about a lighthouse keeper.")
    # Every token is drawn from the prompt's own few, at random. So there is always a draft, and it is wrong.
    few = range(1000, 1200)
    at_random = Sampling(_ANSWER_TOKENS, temperature=50, logit_bias=dict.fromkeys(few, 1000))
    return {
        "edit a text": Workload(edit_text, greedy, _GAIN),
        "edit code": Workload(edit_code, greedy, _GAIN),
        "write a story": Workload(story, replace(greedy, temperature=0.8), _NO_LOSS),
        "drafts always fail": Workload(random.Random(0).choices(few, k=256), at_random, _NO_LOSS),
        "edit a text, 2 streams": Workload(edit_text, replace(greedy, max_tokens=64), _NO_LOSS, streams=2),
        "edit a text, 4 streams": Workload(edit_text, replace(greedy, max_tokens=64), _NO_LOSS, streams=4),
        "edit a text, 16 streams": Workload(edit_text, replace(greedy, max_tokens=32), _NO_LOSS, streams=16),
    }


def _compare(runners: list[Runner], work: Workload, repeats: int) -> list[str]:
    plain, speculating = runners
    rates: list[tuple[float, float]] = []
    for _ in range(repeats):
        for runner in runners:
            runner.start(work)
        while busy := [runner for runner in runners if runner.busy]:
            min(busy, key=lambda runner: runner.timed_tokens).step()
        if plain.tokens != speculating.tokens:
            raise SystemExit("speculation changed the tokens")
        rates.append((plain.timed_tokens / plain.seconds, speculating.timed_tokens / speculating.seconds))
    ratio = median(fast / slow for slow, fast in rates)
    drafts = [event for event in speculating.events if isinstance(event, Drafted)]
    accepted = f"{sum(each.accepted for each in drafts)} of {sum(each.tokens for each in drafts)}"
    spreads = [spread(list(column)) for column in zip(*rates, strict=True)]
    return [*spreads, f"{ratio:.2f}x", accepted, f"{work.target}x", "met" if ratio >= work.target else "missed"]


if __name__ == "__main__":
    main()
