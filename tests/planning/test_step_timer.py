"""The step timer, against a made-up server whose speed drifts."""

import time

import pytest

from kvbaton.bench.server import Reply
from kvbaton.bench.step_timer import Limits, Round, StepTimer, prefill_points

SIZES = (8, 16, 32, 64, 128)


def test_slow_spells_that_cover_different_sizes_in_each_round_bend_no_curve():
    spells = [(8, 16, 32), (32, 64, 128), ()]
    rounds = [Round({size: size / 1000 * (1.5 if size in slow else 1) for size in SIZES}) for slow in spells]
    assert [point.ms for point in prefill_points(rounds)] == pytest.approx(SIZES)


async def test_sizes_take_turns_and_only_the_quick_ones_are_repeated():
    class Server:
        def __init__(self):
            self.timed = []

        async def generate(self, prompt, answer):
            self.timed += [len(prompt)] * (answer == 1)
            times = [time.monotonic() + step / 100 for step in range(answer)]
            return Reply(token_ids=[0] * answer, chunk_times=times, prefill=len(prompt) * 0.04)

    timer = StepTimer(server := Server(), Limits(8, 64, 1000, most_prompt=8, most_streams=1), lambda _: None)
    await timer.take_round()
    assert server.timed == [1, 2, 4, 8, 1, 2, 4, 1, 2]
