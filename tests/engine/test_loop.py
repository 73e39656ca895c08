"""The engine's thread, around a real engine."""

import asyncio
import threading
import time

from kvbaton_core.engine.loop import EngineLoop
from kvbaton_core.jobs import Started
from tests.support.engines import TOKEN_BYTES, B, make_engine, new_job, prompt_of, tokens_in
from tests.support.waiting import eventually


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


async def test_an_idle_worker_writes_to_its_next_pages_and_to_none_that_it_has_cached(tiny_model, monkeypatch):
    monkeypatch.setattr("kvbaton_core.engine.builtin.engine._TOUCHED_AHEAD_BYTES", 100 * B * TOKEN_BYTES)
    loop = await EngineLoop.start(lambda: make_engine(tiny_model, page_count=200))
    pages = loop.engine.kv_memory.host_regions[-1].reshape(2, 200, -1)
    pages[:] = 0xFF
    first, again = (new_job(prompt_of(3 * B + 1, "idle"), root=b"shared", max_tokens=4, temperature=0) for _ in "12")
    loop.listen(first.id, (events := []).extend)
    loop.submit(lambda engine: engine.add(first))
    last = 3 + 100 - 1
    await eventually(lambda: not pages[:, last].any())
    assert not await loop.call(lambda engine: engine.touch_pages())
    assert not pages[:, 3:last].any()
    assert (pages[:, last + 1 :] == 0xFF).all()

    loop.listen(again.id, events.extend)
    loop.submit(lambda engine: engine.add(again))
    await eventually(lambda: len(tokens_in(events, again)) == 4)
    await loop.stop()
    assert [event.cached_tokens for event in events if isinstance(event, Started)] == [0, 3 * B]
    assert tokens_in(events, again) == tokens_in(events, first)


def test_no_page_is_touched_while_a_hand_off_waits(tiny_model):
    engine = make_engine(tiny_model)
    engine.reserve(job := new_job(prompt_of(B, "waits"), max_tokens=4))
    assert not engine.touch_pages()
    engine.abort(job.id)
    assert engine.touch_pages()
