"""An ended request is freed at once. A router seldom makes a full collection, and a prompt can be megabytes."""

import contextlib
import gc
import weakref

import pytest

from kvbaton import KvbatonError
from router.lifecycle import dispatcher
from tests.support.engines import GREEDY, prompt_of
from tests.support.waiting import eventually


@pytest.fixture
def living(monkeypatch):
    """The requests that are still in memory, with the collector of cycles turned off."""
    living, generation_class = weakref.WeakSet(), dispatcher.Generation

    def generation(*arguments):
        living.add(made := generation_class(*arguments))
        return made

    monkeypatch.setattr(dispatcher, "Generation", generation)
    gc.disable()
    yield living
    gc.enable()


@pytest.mark.parametrize("ending", ["ok", "cancelled", "moved", "failed"])
async def test_an_ended_request_needs_no_collection(start_cluster, living, ending):
    cluster = await start_cluster("prefill", "decode", placement="split", max_tries=1 if ending == "failed" else 3)
    _, decode = cluster.workers
    decode.gate.allow(2)
    stream = cluster.client.generate(prompt_of(100, ending), max_tokens=20, **GREEDY)
    await eventually(lambda: decode.gate.waiting)
    assert len(living) == 1

    if ending in ("moved", "failed"):
        await decode.stop()
    elif ending == "cancelled":
        stream.cancel()
    decode.gate.allow()
    with pytest.raises(KvbatonError) if ending == "failed" else contextlib.nullcontext():
        if ending != "cancelled":
            await stream.result()
    await eventually(lambda: not living, 5)
