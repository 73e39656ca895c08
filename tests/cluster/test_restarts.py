"""How a supervisor tells loading from hanging, and how soon it tries again."""

import asyncio
import itertools
import signal
import time
from types import SimpleNamespace

import pytest

from kvbaton.cli.serve import _STOP_SIGNALS, _stop
from kvbaton.cluster.control import processes, restart_loop
from kvbaton.cluster.control.actions import run_all
from kvbaton.cluster.control.assignment import Host
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from tests.support.waiting import eventually

LIMIT = 0.5


class Actor:
    """Stands in for a handle. `working` says whether it uses any CPU, and `answering` whether it is frozen."""

    working = answering = True

    def __init__(self):
        self.describe = SimpleNamespace(remote=self._describe)
        self._seconds = 0

    async def _describe(self):
        await asyncio.sleep(0.001 if self.answering else 3600)
        self._seconds += self.working
        return {"effort": (self._seconds, 0, 0)}


@pytest.fixture
async def watcher(monkeypatch):
    monkeypatch.setattr(processes, "spawn", lambda *_, **__: Actor())
    monkeypatch.setattr(processes, "ray", SimpleNamespace(kill=lambda _: None))
    monkeypatch.setattr(processes, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(processes, "_OWN_PAUSE_SECONDS", 0.1)
    watcher = processes.Processes(Settings.model_construct(hang_seconds=LIMIT, load_stall_seconds=LIMIT), print, print)
    yield watcher
    watcher.by_id.clear()
    await watcher.detach()


@pytest.fixture
async def process(watcher):
    return watcher.create(Actor, "decode", Host("id", "127.0.0.1", "host", Machine(1, 0)), "version")


async def test_a_supervisor_can_step_down_just_as_a_heartbeat_is_answered(watcher, process):
    reply, asked = asyncio.Future(), asyncio.Event()
    process.actor.describe.remote = lambda: asked.set() or reply
    await asked.wait()
    stepping_down = asyncio.create_task(watcher.detach())
    reply.set_result({})
    assert (await asyncio.wait([stepping_down], timeout=5))[0]


async def test_waiting_for_a_download_and_loading_may_outlast_every_limit_but_stalling_may_not(process):
    for process.state, process.actor.working in (("waiting", False), ("starting", True)):
        await asyncio.sleep(1.5 * LIMIT)
        assert process.exit_reason == ""
    process.actor.working = False
    assert "no sign of work for 0.5 s (load_stall_seconds)" in await eventually(lambda: process.exit_reason)


async def test_a_ready_worker_may_be_idle_but_not_silent(process):
    process.state, process.actor.working = "ready", False
    await asyncio.sleep(1.5 * LIMIT)
    assert process.exit_reason == ""
    process.actor.answering = False
    assert "did not answer for 0.5 s (hang_seconds)" in await eventually(lambda: process.exit_reason)


@pytest.mark.parametrize(
    ("error", "waits"), [(SetupError, [1, 1, 2, 4, 8, 16, 32, 60, 60]), (restart_loop.NoCapacityError, [1] * 9)]
)
async def test_failures_back_off_but_a_lack_of_hosts_does_not(monkeypatch, error, waits):
    clock, tries, said = SimpleNamespace(now=int(time.monotonic())), [], []

    async def tick(_):
        clock.now += 1
        await asyncio.sleep(0)

    async def reconcile():
        tries.append(clock.now)
        if len(tries) <= len(waits):
            raise error("no luck")

    monkeypatch.setattr(restart_loop, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(restart_loop, "asyncio", SimpleNamespace(sleep=tick, Lock=asyncio.Lock))
    loop = restart_loop.RestartLoop(reconcile, said.append)
    running = asyncio.create_task(loop.run())
    await eventually(lambda: len(tries) > len(waits))
    running.cancel()
    assert [after - before for before, after in itertools.pairwise(tries)][: len(waits)] == waits
    assert (said, loop.problem) == (["Will try again: no luck"], "")


@pytest.mark.parametrize("signals", [1, 2])
def test_one_stop_signal_cancels_the_launchers_tasks_and_a_second_breaks_into_a_blocked_one(signals):
    ended, before = [], {number: signal.getsignal(number) for number in _STOP_SIGNALS}

    async def report_a_restart():
        try:
            for _ in range(signals):
                signal.raise_signal(signal.SIGTERM)
            await asyncio.Event().wait()
        except BaseException as error:
            ended.append(type(error))
            raise

    signal.signal(signal.SIGTERM, _stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            asyncio.run(run_all([report_a_restart()]))
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert ended == [asyncio.CancelledError if signals == 1 else KeyboardInterrupt]
