"""The engine's thread, around a real engine."""

import asyncio
import threading
import time

from kvbaton_core.engine.loop import EngineLoop
from tests.support.engines import make_engine, new_job


async def test_imports_over_the_budget_wait_for_later_steps_and_all_run_when_there_is_no_step(tiny_model):
    loop, queued, steps = await EngineLoop.start(lambda: make_engine(tiny_model)), threading.Event(), []

    def slow_import(engine):
        steps.append(engine.stats().steps)
        time.sleep(0.001)  # twice the budget of a worker that has not timed its steps

    loop.submit(lambda engine: queued.wait())
    loop.submit(lambda engine: engine.add(new_job([1], max_tokens=3)))
    for _ in range(6):
        loop.submit_import(slow_import)
    done = asyncio.Event()
    loop.submit_import(lambda engine: loop.on_event_loop(done.set))
    queued.set()
    await done.wait()
    await loop.stop()
    assert steps[-5:] in ([1, 2, 3, 3, 3], [0, 1, 2, 3, 3])  # the job may have come one turn after the first import
