"""Routers and workers while Ray's head, the supervisor and Redis are all out of reach."""

import contextlib
import signal

import pytest

from kvbaton import Client
from kvbaton_core.usage import UsageFile
from tests.support.engines import GREEDY, prompt_of
from tests.support.served import Served
from tests.support.waiting import soon

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def frozen(processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def test_workers_that_first_meet_hand_off_and_usage_arrives_once_afterwards(
    tiny_model, reference, redis_program, tmp_path
):
    usage = tmp_path / "usage.sqlite"
    settings = {"transport": "ray", "placement": "split", "prefill": 2, "decode": 2, "usage_file": usage}
    with Served(tiny_model, **settings) as served, Client(served.address) as client:
        served.wait_for("kvbaton is ready")
        names = ("gcs_server", "redis-server", "valkey-server", "ray::Supervisor")
        head = [process for process in served.descendants() if process.name().startswith(names)]
        assert len(head) == 3
        prompts = [prompt_of(100, f"away {number}") for number in range(48)]
        with frozen(head):
            streams = [client.generate(prompt, max_tokens=4, **GREEDY) for prompt in prompts]
            answers = [stream.result() for stream in streams]
            soon(lambda: any("usage cannot be saved" in each for each in client.status()["problems"]), 40)
        assert [each.choices[0].token_ids for each in answers] == [reference.greedy(each, 4) for each in prompts]
        assert {(each.timings.placement, each.timings.recomputed_n) for each in answers} == {("split", 0)}
        assert len({(each.timings.prefill_worker, each.timings.decode_worker) for each in answers}) == 4

        async def saved():
            rows = await UsageFile(usage).read(0, 1 << 40, 1 << 40)
            return [row[3:5] for row in rows]

        async def all_is_saved():
            return not client.status()["problems"] and await saved()

        assert soon(all_is_saved, 60) == [(48, 4800)]
