"""Several models behind one router, and a model that has no workers while it is idle."""

import asyncio
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from kvbaton.cluster.actors.router import RouterModels
from kvbaton.cluster.release import Release
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.memory import MemoryRegistry
from kvbaton_core.settings import Settings
from kvbaton_core.usage import UsageFile
from router.insight.record import unpack_records
from tests.support.engines import GREEDY, prompt_of
from tests.support.models import Reference, save_tiny_model
from tests.support.peering import PEERING
from tests.support.waiting import eventually

PROMPT = prompt_of(40, "models")


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


def ask(client, model="", max_tokens=4):
    return client.generate(PROMPT, model=model, max_tokens=max_tokens, **GREEDY).result()


async def refusal(work):
    with pytest.raises(KvbatonError) as caught:
        await work
    return caught.value.code, caught.value.message.rpartition(" is not available: ")[2]  # which the client adds


async def health(cluster):
    async with httpx.AsyncClient(base_url=f"http://{cluster.router.record.http}", trust_env=False) as http:
        return [(await http.get(path)).status_code for path in ("/health", "/health/ready")]


async def test_each_model_has_its_own_workers_and_usage(start_cluster, tiny_model, other_model, reference, tmp_path):
    others = {"other": other_model, "twin": tiny_model, "vectors": (tiny_model, {"task": "embed"})}
    cluster = await start_cluster("decode", others=others)
    cluster.dispatcher.usage.store = UsageFile(tmp_path / "usage.sqlite")
    first = cluster.workers[0]
    other, twin = [await cluster.add_worker("decode", of=name) for name in ("other", "twin")]

    answers = [await ask(cluster.client, name) for name in ("", "tiny", "Other:latest", "twin")]
    assert [each.timings.decode_worker for each in answers] == [first.id, first.id, other.id, twin.id]
    own, others = reference.greedy(PROMPT, 4), Reference(other_model).greedy(PROMPT, 4)
    assert own != others
    assert [each.choices[0].token_ids for each in answers] == [own, own, others, own]
    await eventually(lambda: not cluster.dispatcher.active_requests)
    rows = await cluster.dispatcher.usage.read(0, 2**40, 2**40)
    assert sorted(row[2:4] for row in rows) == [("other", 1), ("tiny", 2), ("twin", 1)]

    unknown = "this cluster serves tiny, other, twin, vectors, not 'fifth'"
    assert await refusal(ask(cluster.client, "fifth")) == (StatusCode.NOT_FOUND, unknown)
    embeds = "vectors is an embedding model, and generates no text; ask for tiny"
    assert await refusal(ask(cluster.client, "vectors")) == (StatusCode.INVALID_ARGUMENT, embeds)
    assert cluster.dispatcher.find("", "embed").name == "vectors"
    with pytest.raises(KvbatonError, match="other gives no embeddings; ask for vectors"):
        cluster.dispatcher.find("other", "embed")


async def test_a_model_that_is_down_or_overloaded_leaves_the_others_serving(start_cluster, other_model):
    cluster = await start_cluster(others={"other": other_model}, max_requests=10, api_key={"team": ["key"]})
    assert await health(cluster) == [503, 503]
    other = await cluster.add_worker("decode", of="other")
    assert await health(cluster) == [200, 200]
    assert await refusal(ask(cluster.client)) == (StatusCode.UNAVAILABLE, "tiny: no worker is ready")

    await cluster.add_worker("decode")
    other.gate.allow(0)
    crowd = [asyncio.create_task(ask(cluster.client, "other")) for _ in range(10)]
    await eventually(lambda: sum(task.done() for task in crowd) == 3)  # the tenant has 80% of the model's 80%
    assert {task.exception().code for task in crowd if task.done()} == {StatusCode.RESOURCE_EXHAUSTED}
    assert (await ask(cluster.client)).usage.completion_tokens == 4
    assert await health(cluster) == [200, 200]
    other.gate.allow()
    await asyncio.wait(crowd)


async def test_a_router_counts_its_peers_by_model_and_ignores_a_model_that_it_lacks(start_cluster, other_model):
    cluster = await start_cluster("decode", others={"other": other_model}, max_requests=5)
    other = await cluster.add_worker("decode", of="other")
    peer = (await cluster.add_router()).dispatcher
    cluster.others = {}
    earlier = await cluster.add_router()  # as before a rollout that adds the model
    assert (list(earlier.dispatcher.mirror.workers), earlier.dispatcher.mirror.unserved) == (
        [cluster.workers[0].id],
        {other.id},
    )

    other.gate.allow(0)
    crowd = [asyncio.create_task(ask(cluster.client, "other")) for _ in range(4)]
    await eventually(lambda: peer.mirror.workers[other.id].others_streams == 4)
    assert [model.load.router_count for model in peer.models] == [1, 2]
    code, message = await refusal(ask(cluster.client, "other"))
    assert (code, "other has 4 requests open" in message) == (StatusCode.RESOURCE_EXHAUSTED, True)
    other.gate.allow()
    await asyncio.gather(*crowd)


async def test_a_request_waits_for_an_idle_model_and_the_wait_is_load_time(start_cluster, reference):
    cluster = await start_cluster(idle_seconds=60, max_queue_seconds=0, recovery_seconds=0)
    model = cluster.dispatcher.model
    assert (model.state, await health(cluster)) == ("idle", [200, 200])
    assert (await refusal(ask(cluster.client, max_tokens=10**5)))[0] is StatusCode.INVALID_ARGUMENT
    await eventually(lambda: not model.active_requests)
    assert not model.take_use()

    waiting = asyncio.create_task(ask(cluster.client))
    await eventually(lambda: model.on_demand.was_wanted)
    assert (model.take_use(), model.take_use(), model.state, model.queue.waiting) == (True, True, "loading", 0)
    worker = await cluster.add_worker("decode")
    cold = await waiting
    assert cold.choices[0].token_ids == reference.greedy(PROMPT, 4)
    assert 0 < cold.timings.load_ms <= cold.timings.queue_ms
    assert ((await ask(cluster.client)).timings.load_ms, model.state) == (0, "serving")

    record = unpack_records(await cluster.dispatcher.history.recent("", 2))[0]
    assert (record.timings.load_ms, record.admission_ms) == (pytest.approx(cold.timings.load_ms), 0)
    model.demand.take_all()
    for load_ms, missed in ((59_000, 0), (0, 1)):
        model.note_end(
            replace(record, timings=replace(record.timings, ttft_ms=60_000, load_ms=load_ms, predicted_ms=0))
        )
        assert model.demand.missed == missed

    worker.gate.allow(0)  # it goes idle under a request, whose wait then has the load's limit
    waiting = asyncio.create_task(ask(cluster.client))
    await eventually(lambda: worker.gate.waiting)
    model.on_demand.was_wanted = False
    await worker.stop()
    await eventually(lambda: model.on_demand.was_wanted or waiting.done())
    await cluster.add_worker("decode")
    assert (await waiting).timings.load_ms >= 49  # one poll, none of which counts as time on the prompt


async def test_a_load_that_fails_or_takes_too_long_is_an_error(start_cluster, tiny_model):
    others = {"slow": (tiny_model, {"load_wait_seconds": 0.01})}
    cluster = await start_cluster(idle_seconds=60, others=others)
    late = "the model was idle, and has not loaded in 0.01 s (load_wait_seconds)"
    assert await refusal(ask(cluster.client, "slow")) == (StatusCode.UNAVAILABLE, late)

    model, waiting = cluster.dispatcher.model, asyncio.create_task(ask(cluster.client))
    await eventually(lambda: model.on_demand.was_wanted)
    model.load_error = "out of memory"
    assert await refusal(waiting) == (StatusCode.UNAVAILABLE, "the model did not load: out of memory")
    model.on_demand.was_wanted = False
    assert await refusal(ask(cluster.client)) == (StatusCode.UNAVAILABLE, "tiny: the model did not load: out of memory")
    assert (model.state, model.on_demand.was_wanted) == ("down", True)


async def test_the_supervisor_hears_of_each_model_and_a_broken_one_is_left_out(tiny_model, tmp_path):
    broken = Checkpoint.open(shutil.copytree(tiny_model, tmp_path / "broken"))
    (broken.folder / "tokenizer.json").write_text(json.dumps({}))
    checkpoints = {"": broken, "b": Checkpoint.open(tiny_model, "good")}
    first, *others = (
        Release(Settings(model=name, idle_seconds=60).with_model_id(model_id), None, None, "", False)
        for model_id, name in (("", "broken"), ("b", "good"), ("c", "absent"))
    )
    release = replace(first, others=tuple(others))
    with pytest.raises(SetupError):
        RouterModels(release, {"": broken}, MemoryRegistry(), PEERING, "")
    models = RouterModels(release, checkpoints, MemoryRegistry(), PEERING, "")
    dispatcher, good = models.dispatcher, models.dispatcher.find("good")
    assert list(models.refused) == [""]

    good.on_demand.was_wanted = True
    report = {"models": {"b": {"starting": False}, "c": {"load_error": "no such repository"}}}
    report["adapters"] = {"legal": {"model": "b", "hash": "1"}, "medical": {"model": "c", "hash": "2"}}
    assert [models.inform(report) for _ in range(2)] == [
        {"b": {"demand": (0, 0, 0), "in_use": in_use}} for in_use in (True, False)
    ]
    assert models.inform({"starting": False}) == (0, 0, 0)  # from an earlier release's supervisor
    assert (dispatcher.find("legal"), *map(dispatcher.adapters_in_use, "bc")) == (good, {"1"}, set())
    for name, problem in {"": "broken is not loaded", "absent": "no such repository", "medical": "absent is"}.items():
        with pytest.raises(KvbatonError, match=problem) as caught:
            dispatcher.find(name, "generate")
        assert caught.value.code is StatusCode.UNAVAILABLE


def release_of(tiny_model, **models):
    """Returns a release with these settings by model id, and every model's checkpoint."""
    first, *others = (
        Release(Settings(model=id_, **own).with_model_id(id_), None, None, "", False) for id_, own in models.items()
    )
    return replace(first, others=tuple(others)), {id_: Checkpoint.open(tiny_model, id_) for id_ in models}


async def test_a_request_for_a_model_whose_workers_do_not_load_gets_the_cause(tiny_model):
    models = RouterModels(*release_of(tiny_model, good={}, bad={}), MemoryRegistry(), PEERING, "")
    models.inform({"models": {"good": {}, "bad": {"load_error": "out of memory"}}})
    error = models.dispatcher.model_refusal(models.dispatcher.find("bad"))
    assert (error.message, error.reason) == ("bad: the model did not load: out of memory", "LOAD_FAILED")


async def test_a_request_that_names_no_model_gets_no_other_embedding_model_than_the_first(tiny_model):
    release, checkpoints = release_of(tiny_model, first={"task": "embed"}, second={"task": "embed"}, chat={})
    del checkpoints["first"]
    dispatcher = RouterModels(release, checkpoints, MemoryRegistry(), PEERING, "").dispatcher
    with pytest.raises(KvbatonError, match="first is not loaded"):
        dispatcher.find("", "embed")
    assert (dispatcher.find("", "generate").name, dispatcher.find("second", "embed").name) == ("chat", "second")


async def test_a_worker_with_the_same_checkpoint_and_another_task_is_refused(start_cluster, tiny_model):
    cluster = await start_cluster("decode", others={"vectors": (tiny_model, {"task": "embed"})})
    worker = await cluster.add_worker("decode", of="vectors")
    directory = cluster.dispatcher.find("vectors").directory
    assert "its task (generate) differs from the router's (embed)" in directory.workers[worker.id].model_mismatch
    assert not directory.usable()


async def test_no_request_waits_for_an_idle_model_that_a_rollout_has_removed_or_replaced(tiny_model):
    release, checkpoints = release_of(tiny_model, removed={"idle_seconds": 60}, replaced={"idle_seconds": 60})
    models = RouterModels(release, checkpoints, MemoryRegistry(), PEERING, "")
    removed, replaced = models.dispatcher.models
    replaced.directory.workers["new"] = SimpleNamespace(usable=False, model_mismatch="its checkpoint differs")
    waits = [asyncio.create_task(model.wait_until_loaded()) for model in (removed, replaced)]

    models.inform({"models": {"replaced": {}}})
    assert await refusal(waits[0]) == (
        StatusCode.UNAVAILABLE,
        "the model did not load: it is no longer in the settings",
    )
    assert replaced.state == "idle"  # this router may be the new one, beside an old worker
    models.dispatcher.draining = True
    models.inform({"models": {"replaced": {}}})
    assert "a rollout has replaced it" in (await refusal(waits[1]))[1]


async def test_names_follow_a_rollout_that_adds_renames_and_removes_while_answers_stream(
    start_cluster, tiny_model, other_model, reference
):
    cluster = await start_cluster("decode", others={"other": other_model, "gone": tiny_model})
    for name in ("other", "gone"):
        await cluster.add_worker("decode", of=name)
    for worker in cluster.workers:
        worker.gate.allow(3)
    streams = [asyncio.create_task(ask(cluster.client, name, 10)) for name in ("tiny", "other", "gone")]
    await eventually(lambda: all(worker.gate.waiting for worker in cluster.workers))

    folder, settings = cluster.others["other"]
    cluster.others = {  # the new model takes the name that the renamed one had
        "other": (folder, settings.model_copy(update={"served_model_name": ["renamed"]})),
        "added": (tiny_model, settings.model_copy(update={"served_model_name": ["other"]}).with_model_id("added")),
    }
    added = await cluster.add_worker("decode", of="added")
    client = cluster.client_with(router=await cluster.add_router())
    draining = asyncio.create_task(cluster.router.drain())
    assert (await ask(client, "other")).timings.decode_worker == added.id
    assert (await refusal(ask(client, "gone")))[0] is StatusCode.NOT_FOUND
    assert [model.take_use() for model in cluster.dispatcher.models] == [True] * 3

    for worker in cluster.workers:
        worker.gate.allow()
    answers = [(await each).choices[0].token_ids for each in (*streams, ask(client, "renamed", 10))]
    own, others = reference.greedy(PROMPT, 10), Reference(other_model).greedy(PROMPT, 10)
    assert answers == [own, others, own, others]
    await draining
    cluster.client = client
