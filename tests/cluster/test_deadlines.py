"""The supervisor's waits end, with a reason, when the other side stays silent."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from kvbaton.cluster import journal
from kvbaton.cluster.actors import host_probe
from kvbaton.cluster.control import link_check
from kvbaton.cluster.launch import rollout
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from tests.cluster.fake_ray import Handle
from tests.support.waiting import eventually

LIMIT = 0.1


async def test_a_call_may_take_any_time_while_its_actor_answers(monkeypatch):
    class Slow(journal.Journal):
        async def work(self):
            await asyncio.sleep(3 * LIMIT)
            actor.frozen = True
            await asyncio.Event().wait()

    monkeypatch.setattr(journal, "SILENCE_SECONDS", LIMIT)
    actor = Handle(Slow())
    with pytest.raises(SetupError, match=r"has not answered for 0\.1 s"):
        await anext(aiter(journal.Following(actor, "work")))
    assert actor.frozen


async def test_serve_restarts_a_supervisor_that_hangs(monkeypatch):
    supervisor, said, kills = Handle(journal.Journal()), [], []
    supervisor.frozen = True
    monkeypatch.setattr(rollout, "SILENCE_SECONDS", LIMIT)
    monkeypatch.setattr(rollout, "spawn", lambda *_, **__: supervisor)
    monkeypatch.setattr(rollout, "ray", SimpleNamespace(kill=lambda _, no_restart: kills.append(no_restart)))
    relaying = asyncio.create_task(
        rollout.Rollout(SimpleNamespace(settings=Settings()), None, said.append).relay_events()
    )
    await eventually(lambda: said)
    relaying.cancel()
    assert (said[0], kills[0]) == ("The supervisor did not answer for 0.1 s, and is restarted", False)


async def test_a_download_may_take_any_time_but_may_not_stall(monkeypatch):
    disk, counts = threading.Event(), [1 << 20, 2 << 20, 3 << 20, 3 << 20]
    monkeypatch.setattr(host_probe.hub, "open_checkpoint", lambda *_: disk.wait())
    monkeypatch.setattr(host_probe, "_bytes_moved", lambda: counts.pop(0))
    try:
        with pytest.raises(SetupError, match=r"has stalled for 0\.1 s \(load_stall_seconds\)"):
            await host_probe.HostProbeActor().fetch(None, "model", None, LIMIT)
    finally:
        disk.set()
    assert counts == []


async def test_a_download_that_another_host_makes_is_no_stall(monkeypatch):
    looks = threading.Semaphore(0)

    def open_checkpoint(source, name, progress, weights_hash, check):
        for gigabytes in range(4):
            looks.acquire()
            progress(f"Downloaded {gigabytes} GB")
        return "checkpoint"

    monkeypatch.setattr(host_probe.hub, "open_checkpoint", open_checkpoint)
    monkeypatch.setattr(host_probe, "_bytes_moved", lambda: looks.release() or 1)
    assert await host_probe.HostProbeActor().fetch(None, "model", None, 3 * LIMIT) == "checkpoint"


async def test_a_test_of_the_link_that_hangs_is_a_warning(monkeypatch):
    record = SimpleNamespace(link_bytes_per_second=0, kv_format=SimpleNamespace(mismatch=lambda _: None))
    actor, said = Handle(SimpleNamespace(record=lambda: record, measure_link=lambda _: asyncio.Future())), []
    monkeypatch.setattr(link_check, "_MEASURE_SECONDS", LIMIT)
    workers = [SimpleNamespace(id=role, kind=role, actor=actor) for role in ("prefill", "decode")]
    await link_check.check_links(workers, Settings(), said.append)
    assert said[0].endswith("computed twice: a test took over 0.1 s")
