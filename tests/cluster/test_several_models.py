"""Several models under real supervisors: on 16 GPUs, a model of 140 GB on four ranks, and smaller ones."""

import asyncio
import json
from dataclasses import replace

import pytest

from kvbaton.cluster.control.desired_state import DesiredState
from kvbaton.cluster.supervisor import Supervisor
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from kvbaton_core.tasks import within
from tests.cluster.fake_ray import GB, Handle
from tests.cluster.test_assignment import release
from tests.cluster.test_pools import SECONDS
from tests.cluster.test_pools import cluster as cluster
from tests.support.waiting import eventually

LARGE = {"model": "large", "prefill_gpus": 4, "decode_gpus": 4}
SMALL = {"model": "small"}


def roll_out(cluster, *entries, workers_per_gpu=0):
    """Deploys as `kvbaton serve` does. Each checkpoint has weights of its own."""
    listed = [Settings(engine="vllm", cluster="same", **entry) for entry in entries]
    listed[1:] = [model.with_model_id(model.names[0]) for model in listed[1:]]
    settings = DesiredState.load("same").with_running_ids(Settings(models=listed))
    models = [release(model, (140 if model.prefill_gpus else 16) * GB) for model in settings.models]
    models = [replace(model, workers_per_gpu=workers_per_gpu) for model in models]
    first, *others = (replace(it, model=replace(it.model, fingerprint=it.settings.model)) for it in models)
    name, cluster.in_use = f"supervisor-{len(cluster.supervisors)}", cluster.in_use or set()
    cluster.supervisor = Supervisor(name, replace(first, others=tuple(others)), None)
    cluster.supervisors.append(cluster.supervisor)
    cluster.named[name] = Handle(cluster.supervisor)
    return asyncio.create_task(within(cluster.supervisor.take_over({}, {}), SECONDS))


def model_id(name):
    return next(id_ for id_, pools in DesiredState.load("same").models.items() if pools.name == name)


def workers(cluster, name):
    return [worker for worker in cluster.members("ready") if worker.facts["model_id"] == model_id(name)]


def report(cluster, name):
    return cluster.report["models"][model_id(name)]


async def test_adding_renaming_and_removing_models_keeps_the_others_workers_and_sizes(cluster):
    await roll_out(cluster, LARGE)
    await cluster.scale(None, 2)
    large = workers(cluster, "large")
    await roll_out(cluster, SMALL, LARGE, SMALL | {"served_model_name": "twin"})
    twin = workers(cluster, "twin")
    assert (workers(cluster, "large"), len(twin), len(cluster.members("ready"))) == (large, 2, 7)

    await roll_out(cluster, LARGE | {"served_model_name": "chat"}, SMALL | {"served_model_name": "twin"})
    await eventually(lambda: cluster.members("ready") == large + twin)
    await roll_out(cluster, SMALL | {"served_model_name": "twin"})
    await eventually(lambda: cluster.members("ready") == twin)


async def test_routers_change_once_an_added_model_has_loaded_and_the_others_are_repaired_meanwhile(cluster):
    await roll_out(cluster, SMALL)
    (router,), cluster.slow_loads = cluster.members("ready", "router"), True
    rollout = roll_out(cluster, SMALL, LARGE)
    await cluster.loads(2)
    (await cluster.lose("decode")).loaded.set_result(None)
    await eventually(lambda: len(workers(cluster, "small")) == 2)
    assert cluster.members("ready", "router") == [router]
    for worker in cluster.members("starting"):
        worker.loaded.set_result(None)
    await rollout
    assert [each.facts["models"] for each in cluster.members("ready", "router")] == [["", model_id("large")]]


async def test_a_removed_models_workers_stay_until_the_old_router_has_answered_its_requests(cluster):
    await roll_out(cluster, LARGE, SMALL)
    small, cluster.in_use = workers(cluster, "small"), {model_id("small")}
    cluster.drained.clear()
    await roll_out(cluster, LARGE)
    cluster.crash(workers(cluster, "large")[0])
    await eventually(lambda: len(workers(cluster, "large")) == 2)  # so the loops have run
    assert set(small) < set(cluster.members("ready"))
    cluster.in_use = set()
    await eventually(lambda: cluster.members("draining") == small)


async def test_a_model_that_does_not_fit_is_refused_unless_a_removed_one_leaves_room(cluster):
    await roll_out(cluster, SMALL, LARGE)
    before, other = cluster.members("ready"), LARGE | {"model": "other"}
    with pytest.raises(SetupError, match=r"^other: .*GPUs.*back on the earlier release"):
        await roll_out(cluster, SMALL, LARGE, other)
    assert cluster.members("ready") == before
    small = workers(cluster, "small")
    await roll_out(cluster, SMALL, other)
    assert cluster.members("ready") == small + workers(cluster, "other")
    assert len(workers(cluster, "other")) == 2


async def test_a_model_grows_into_the_room_that_another_gives_up_in_the_same_rollout(cluster):
    await roll_out(cluster, LARGE, LARGE | {"model": "other"})
    await roll_out(cluster, LARGE | {"decode": 2, "block_size": 32}, LARGE | {"model": "other", "prefill": 0})
    assert (len(workers(cluster, "large")), len(workers(cluster, "other"))) == (3, 1)


async def test_a_model_is_refused_if_it_leaves_another_too_small_a_share_to_restart_in(cluster):
    await roll_out(cluster, SMALL)
    with pytest.raises(SetupError, match=r"^small: too little GPU memory: .*5 workers share a GPU.*is back on"):
        await roll_out(cluster, SMALL, {"model": "other", "vllm_args": {"quantization": "fp8"}}, workers_per_gpu=5)


async def wake_without_room(cluster, **settings):
    """Fills the GPUs with `large` while `other` is idle, and then asks for `other`."""
    cluster.gpus, cluster.in_use = 8, {"other"}
    idle = {"model": "other", "prefill": 0, "decode_gpus": 4, "idle_seconds": 0.01} | settings
    await roll_out(cluster, LARGE | {"prefill": 0} | settings, idle)
    cluster.in_use = set()
    await eventually(lambda: report(cluster, "other")["idle"] and not workers(cluster, "other"))
    await cluster.scale(None, 2)
    cluster.in_use = {"other"}
    await eventually(lambda: "short of a worker" in str(report(cluster, "other")["problems"]))


async def test_a_model_that_waits_for_room_does_not_take_that_of_anothers_lost_worker(cluster):
    await wake_without_room(cluster)
    cluster.broken_models = {"large"}
    cluster.crash(workers(cluster, "large")[0])
    await eventually(lambda: "damaged" in str(report(cluster, "large")["problems"]))
    await asyncio.sleep(0.2)  # time for the other to take it, if it would
    cluster.broken_models = set()
    await eventually(lambda: len(workers(cluster, "large")) == 2)
    await cluster.drain(workers(cluster, "large")[0])
    await eventually(lambda: len(workers(cluster, "large")) == 2)
    await cluster.scale(None, 1)
    await eventually(lambda: workers(cluster, "other"))


async def test_a_model_that_found_no_room_goes_idle_again_and_asks_for_no_more_hosts(cluster):
    await wake_without_room(cluster, ray_address="auto")
    assert len(cluster.placement_groups) == 1
    cluster.in_use = set()
    await eventually(lambda: report(cluster, "other")["idle"] and not report(cluster, "other")["problems"])
    assert cluster.placement_groups == []


async def test_a_model_does_not_go_idle_under_routers_that_could_not_wake_it(cluster):
    await roll_out(cluster, SMALL)
    small, cluster.slow_loads = workers(cluster, "small"), True
    rollout = roll_out(cluster, SMALL | {"idle_seconds": 0.01}, LARGE)
    loading = await cluster.loads(2)
    await asyncio.sleep(0.2)  # time for it to go idle, if it would
    assert workers(cluster, "small") == small
    for worker in loading:
        worker.loaded.set_result(None)
    await rollout
    await eventually(lambda: not workers(cluster, "small"))


async def test_a_rollout_is_taken_back_if_its_routers_would_lose_a_model_that_serves(cluster):
    chat, cluster.unreadable = {"served_model_name": "chat"}, {"next", "added"}
    await roll_out(cluster, LARGE, SMALL | chat)
    await roll_out(cluster, LARGE, SMALL | chat, {"model": "added"})
    routers = cluster.members("ready", "router")
    with pytest.raises(SetupError, match="cannot serve chat: its tokenizer is damaged; the cluster is back"):
        await roll_out(cluster, LARGE, chat | {"model": "next"}, {"model": "added"})
    assert [router.facts["refused"].keys() for router in routers] == [{model_id("added")}]
    assert [model_id("chat") in router.facts["refused"] for router in cluster.members("ready", "router")] == [False]


async def test_a_model_that_fails_to_load_is_reported_and_tried_again_while_the_others_serve(cluster):
    cluster.broken_models = {"large", "small"}
    with pytest.raises(SetupError, match=r"large: .*damaged; small: .*damaged"):
        await roll_out(cluster, LARGE, SMALL)
    cluster.broken_models = {"large"}
    await roll_out(cluster, LARGE, SMALL)
    await eventually(lambda: "damaged" in report(cluster, "large")["load_error"])
    assert (len(workers(cluster, "small")), report(cluster, "small")["problems"]) == (2, [])
    assert cluster.report["problems"] == []
    cluster.broken_models = set()
    await eventually(lambda: len(workers(cluster, "large")) == 2 and not report(cluster, "large")["problems"])


async def test_a_bad_change_of_a_model_that_serves_takes_the_whole_rollout_back(cluster):
    chat = {"served_model_name": "chat"}
    await roll_out(cluster, LARGE, SMALL | chat)
    before, cluster.broken_models = cluster.members("ready"), {"next"}
    with pytest.raises(SetupError, match=r"^chat: .*damaged; the cluster is back"):
        await roll_out(cluster, LARGE, chat | {"model": "next"}, {"model": "added"})
    await eventually(lambda: cluster.members("ready") == before)


async def test_models_take_turns_at_the_one_spare_gpu_in_a_rollout_so_none_is_left_without_a_worker(cluster):
    cluster.gpus, entries = 3, [{"model": name, "prefill": 0} for name in ("one", "two")]
    await roll_out(cluster, *entries)
    before, cluster.slow_loads = cluster.members("ready"), True
    rollout = roll_out(cluster, *(entry | {"block_size": 32} for entry in entries))
    for _ in entries:
        (loading,) = await cluster.loads(1)
        assert workers(cluster, "one") and workers(cluster, "two")
        loading.loaded.set_result(None)
        await eventually(lambda: loading.facts["state"] == "ready")  # noqa: B023
    await rollout
    assert not set(before) & set(cluster.members("ready"))


async def test_new_routers_wait_for_every_model_whose_weights_change(cluster):
    await roll_out(cluster, *({"model": name, "served_model_name": name, "prefill": 0} for name in "ab"))
    routers, cluster.slow_loads = cluster.members("ready", "router"), True
    rollout = roll_out(cluster, *({"model": f"{name}2", "served_model_name": name, "prefill": 0} for name in "ab"))
    first, second = await cluster.loads(2)
    first.loaded.set_result(None)
    await cluster.says(f"Started the decode worker {first.facts['id']}")
    await asyncio.sleep(0.1)
    assert (cluster.members("ready", "router"), len(cluster.members("ready"))) == (routers, 3)
    second.loaded.set_result(None)
    await rollout
    assert set(cluster.members("ready")) == {first, second}


async def test_a_supervisor_that_restarts_adopts_each_models_workers_and_leaves_an_idle_one_down(cluster):
    await roll_out(cluster, LARGE, SMALL, {"model": "idle", "idle_seconds": 0.01})
    await eventually(lambda: not (workers(cluster, "idle") or cluster.members("draining")))
    await cluster.supervisor.pause()
    cluster.crash(workers(cluster, "small")[0])
    before, routers = cluster.members("ready"), cluster.members("ready", "router")
    cluster.supervisors.append(restarted := Supervisor("supervisor-0", cluster.supervisor._release, None))
    await within(restarted._recovery, SECONDS)
    assert [len(workers(cluster, name)) for name in ("large", "small", "idle")] == [2, 2, 0]
    assert (set(before) < set(cluster.members("ready")), cluster.members("ready", "router")) == (True, routers)


async def test_scale_and_drain_change_one_model(cluster):
    await roll_out(cluster, LARGE, SMALL)
    large = workers(cluster, "large")
    await cluster.supervisor.scale(0, 2, model=model_id("small"))
    await cluster.drain(workers(cluster, "small")[0], replace=False)
    with pytest.raises(SetupError, match="is the last worker, and small cannot serve"):
        await cluster.drain(workers(cluster, "small")[0], replace=False)
    assert (workers(cluster, "large"), report(cluster, "small")["pools"]) == (large, {"prefill": 0, "decode": 1})


async def test_an_idle_model_stays_down_through_a_rollout_and_comes_back_for_a_request(cluster):
    cluster.in_use, idle = {"small"}, SMALL | {"idle_seconds": 0.01}
    await roll_out(cluster, LARGE, idle)
    cluster.in_use = set()
    await eventually(lambda: not workers(cluster, "small"))
    cluster.hashed.clear()  # the new router must not wait for the weights to be read again
    cluster.slow_loads = True
    await roll_out(cluster, LARGE | {"ttft": 9}, idle)
    assert (report(cluster, "small")["pools"], report(cluster, "small")["problems"]) == (
        {"prefill": 0, "decode": 0},
        [],
    )

    cluster.hashed.set()
    cluster.in_use = {"small"}
    loading = await cluster.loads(2)
    await eventually(lambda: not report(cluster, "small")["idle"])
    assert report(cluster, "small")["problems"] == []
    for worker in loading:
        worker.loaded.set_result(None)
    await eventually(lambda: workers(cluster, "small") == loading)


async def test_a_release_with_one_model_finds_the_first_models_pools_where_it_stored_them(cluster):
    earlier = {"in_charge": "", "pools": {"prefill": 1, "decode": 2}, "pools_in_settings": {"prefill": 1, "decode": 1}}
    cluster.stored["kvbaton:v1:same:charter"] = json.dumps(earlier)
    await roll_out(cluster, LARGE, SMALL)
    stored = json.loads(cluster.stored["kvbaton:v1:same:charter"])
    assert stored.items() > (earlier | {"in_charge": "supervisor-0"}).items()
    assert (len(workers(cluster, "large")), len(workers(cluster, "small"))) == (3, 2)
