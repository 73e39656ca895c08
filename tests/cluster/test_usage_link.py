"""A router's usage while the supervisor is out of reach."""

import asyncio
from types import SimpleNamespace

from kvbaton.cluster.actors.usage import SupervisorUsage
from kvbaton_core.registry.memory import MemoryRegistry
from kvbaton_core.results import Usage
from kvbaton_core.usage import UsageFile
from router.lifecycle import usage
from router.lifecycle.resume import AnswerLedger
from router.lifecycle.usage import UsageMeter


async def test_calls_do_not_pile_up_and_all_is_added_once_when_the_supervisor_is_back(tmp_path, monkeypatch):
    file, back, calls = UsageFile(tmp_path / "usage.sqlite"), asyncio.Event(), []

    async def add(**batch):
        await back.wait()
        await file.add(**batch)

    def remote(**batch):  # as with Ray, a call goes on when its caller gives up
        calls.append(asyncio.create_task(add(**batch)))
        return asyncio.shield(calls[-1])

    supervisor = SimpleNamespace(add_usage=SimpleNamespace(remote=remote))
    meter = UsageMeter("model", AnswerLedger(MemoryRegistry()))
    meter.store = SupervisorUsage()
    meter.store.follow(supervisor)
    with monkeypatch.context() as patch:
        patch.setattr(usage, "_STORE_SECONDS", 0.001)
        for _ in range(50):
            meter.note("", 1, Usage(prompt_tokens=10, cached_tokens=0, completion_tokens=2, total_tokens=12))
            await meter._save()
    assert (len(calls), "the supervisor does not answer" in meter.problem) == (8, True)

    back.set()
    meter.store.follow(supervisor)
    await meter._save()
    await asyncio.gather(*calls)
    assert (meter.problem, [row[3:] for row in await file.read(0, 1 << 40, 1 << 40)]) == ("", [(50, 500, 0, 100)])
