"""What the supervisor gets done while models load: here, a model of 140 GB on four ranks."""

import asyncio
import re
import time

import pytest
from ray.exceptions import ActorUnavailableError

from kvbaton.cluster.control import hosts, processes
from kvbaton.cluster.supervisor import Supervisor
from kvbaton_core.errors import SetupError
from kvbaton_core.tasks import within
from tests.cluster.fake_ray import GB, FakeRay, Handle
from tests.cluster.test_assignment import release
from tests.support.waiting import eventually

SECONDS = 10


class Cluster(FakeRay):
    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.supervisors = []

    def roll_out(self, weights=140 * GB, **settings):
        name = f"supervisor-{len(self.supervisors)}"
        usual = {"decode": 2, "prefill_gpus": 4, "decode_gpus": 4}
        self.supervisor = Supervisor(name, release(weights=weights, **usual | settings), None)
        self.supervisors.append(self.supervisor)
        self.named[name] = Handle(self.supervisor)
        return asyncio.create_task(self.supervisor.take_over({}, {}))

    async def start(self, **settings):
        await within(self.roll_out(**settings), SECONDS)
        self.slow_loads = True

    def scale(self, prefill, decode):
        return asyncio.create_task(within(self.supervisor.scale(prefill, decode), SECONDS))

    def drain(self, worker, replace=True):
        return asyncio.create_task(within(self.supervisor.drain(worker.facts["id"], replace), SECONDS))

    async def loads(self, count):
        await eventually(lambda: len(self.members("starting")) == count)
        return self.members("starting")

    async def lose(self, role):
        """Kills a worker, and returns its replacement, which loads."""
        count = len(self.members("starting"))
        self.crash(self.members("ready", role)[0])
        return (await self.loads(count + 1))[-1]

    async def says(self, pattern):
        await eventually(lambda: any(re.search(pattern, line) for _, line in self.supervisor.entries))

    async def has_problem(self, pattern):
        await eventually(lambda: any(re.search(pattern, line) for line in self.report["problems"]))

    async def settles(self, prefill, decode):
        """Lets every load end, and checks that the pools come to these sizes, with nothing over."""
        self.slow_loads = False
        for worker in self.members("starting"):
            if not worker.loaded.done():
                worker.loaded.set_result(None)
        wanted = ["decode"] * decode + ["prefill"] * prefill
        await eventually(lambda: sorted(worker.facts["kind"] for worker in self.members("ready")) == wanted)
        await eventually(lambda: not (self.report["problems"] or self.members("starting") or self.members("draining")))
        assert self.report["pools"] == {"prefill": prefill, "decode": decode}


@pytest.fixture
async def cluster(monkeypatch, caplog):
    cluster = Cluster(monkeypatch)
    yield cluster
    for supervisor in cluster.supervisors:
        await supervisor.pause()
    for handle in list(cluster.named.values()):
        cluster.kill(handle)
    errors = [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
    assert [record.message for record in errors if record.name.startswith("kvbaton")] == []


async def test_replacements_load_side_by_side_and_status_says_what_is_missing(cluster):
    await cluster.start()
    first, second = await cluster.lose("decode"), await cluster.lose("prefill")
    await cluster.has_problem(rf"^the decode pool has 1 of 2 workers: {first.facts['id']} has been loading for \d+ s$")
    await cluster.has_problem("^the prefill pool has 0 of 1 worker: ")
    second.loaded.set_result(None)
    await eventually(lambda: len(cluster.report["problems"]) == 1)
    await cluster.settles(1, 2)


async def test_a_load_that_fails_is_tried_again_and_does_not_disturb_another(cluster):
    await cluster.start()
    for worker in cluster.members("ready", "decode"):
        cluster.crash(worker)
    failing, other = await cluster.loads(2)
    failing.loaded.set_exception(SetupError("out of memory"))
    await cluster.has_problem("failed: .*out of memory")
    assert other in await cluster.loads(2)
    await cluster.settles(1, 2)


async def test_drain_and_restarts_of_routers_and_redis_do_not_wait_for_a_load(cluster):
    await cluster.start()
    loading = await cluster.lose("decode")
    await cluster.drain(cluster.members("ready", "prefill")[0])
    for kind in ("router", "redis"):
        cluster.crash(cluster.members("ready", kind)[0])
    await eventually(lambda: len(cluster.members("ready", "router", "redis")) == 2)
    with pytest.raises(SetupError, match="is still loading"):
        await cluster.drain(loading)
    await cluster.loads(2)
    await cluster.settles(1, 2)


async def test_scaling_moves_or_stops_a_worker_that_loads_and_does_not_wait_for_it(cluster):
    await cluster.start()
    loading = await cluster.lose("decode")
    await cluster.scale(2, 1)
    await cluster.says("2 prefill and 1 decode; 1 of the workers still to load")
    await cluster.settles(2, 1)
    assert loading in cluster.members("ready", "prefill")

    cluster.slow_loads, before = True, cluster.members("ready")
    growing = cluster.scale(None, 2)
    await cluster.loads(1)
    await cluster.scale(None, 1)
    with pytest.raises(SetupError, match="a later command has changed the pools to 2 prefill and 1 decode"):
        await growing
    await cluster.settles(2, 1)
    assert cluster.members("ready") == before


async def test_a_scale_whose_load_fails_is_undone_but_a_death_meanwhile_is_made_good(cluster):
    await cluster.start()
    growing = cluster.scale(None, 3)
    (extra,) = await cluster.loads(1)
    await cluster.lose("prefill")
    extra.loaded.set_exception(SetupError("out of memory"))
    with pytest.raises(SetupError, match="out of memory"):
        await growing
    await cluster.settles(1, 2)


async def test_a_replacement_waits_for_the_gpus_of_a_worker_that_drains_and_says_so(cluster):
    cluster.gpus = 12
    await cluster.start()
    cluster.drained.clear()
    draining = cluster.drain(cluster.members("ready", "decode")[0])
    await cluster.has_problem("1 of 2 workers: .* waits for the memory of a worker that drains")
    assert cluster.members("starting") == []
    cluster.drained.set()
    await draining
    await cluster.settles(1, 2)


async def test_the_last_worker_that_serves_is_drained_only_when_another_is_ready(cluster):
    cluster.gpus = 8
    await cluster.start(decode=1)
    await cluster.lose("prefill")
    (last,) = cluster.members("ready")
    draining = cluster.drain(last)
    await cluster.says("Waiting for the prefill worker .* to load, since no other could take the requests")
    assert cluster.members("ready") == [last]
    await cluster.settles(1, 1)
    await draining
    assert last not in cluster.members("ready")


async def test_workers_that_share_a_gpu_take_turns_and_say_so(cluster):
    cluster.gpus = 1
    await cluster.start(weights=GB, prefill_gpus=None, decode_gpus=None)
    await cluster.lose("decode")
    await cluster.lose("prefill")
    await cluster.has_problem("prefill pool .* waits for its turn on a shared GPU")
    await cluster.settles(1, 2)


async def test_a_rollout_holds_up_no_restart_scale_or_drain(cluster):
    cluster.gpus = 24
    await cluster.start()
    old, router = cluster.members("ready"), cluster.members("ready", "router")[0]
    cluster.hashed.clear()  # which takes minutes, for a large model
    rollout = cluster.roll_out(dtype="float16")
    await cluster.loads(1)
    cluster.crash(router)
    await eventually(lambda: cluster.members("ready", "router"))
    await cluster.lose("decode")
    await cluster.drain(cluster.members("ready", "decode")[0])
    await cluster.scale(1, 1)
    assert not rollout.done()
    cluster.hashed.set()
    await cluster.settles(1, 1)
    await within(rollout, SECONDS)
    await cluster.settles(1, 1)
    assert not set(old) & set(cluster.members("ready"))


async def test_a_rollout_of_routers_does_not_wait_for_a_missing_worker(cluster):
    await cluster.start()
    await cluster.lose("decode")
    (old,) = cluster.members("ready", "router")
    rollout = cluster.roll_out(max_requests=7)
    await cluster.says(f"router {old.facts['id']} stops")
    await cluster.settles(1, 2)
    await within(rollout, SECONDS)


async def test_a_rollout_whose_second_load_fails_goes_back_and_ends_what_began_under_it(cluster):
    cluster.gpus = 20
    await cluster.start()
    versions = {worker.facts["version"] for worker in cluster.members("ready")}
    rollout = cluster.roll_out(dtype="float16")
    (await cluster.loads(1))[0].loaded.set_result(None)
    await cluster.says("Stopped the")
    (second,) = await cluster.loads(1)
    growing = cluster.scale(2, None)
    await cluster.loads(2)
    cluster.slow_loads = False
    second.loaded.set_exception(SetupError("out of memory"))
    with pytest.raises(SetupError, match="out of memory; the cluster is back on the earlier release"):
        await within(rollout, SECONDS)
    with pytest.raises(SetupError, match="another deployment has taken the cluster over"):
        await growing
    await cluster.settles(1, 2)
    assert {worker.facts["version"] for worker in cluster.members("ready")} == versions


async def test_a_host_that_hangs_is_waited_for_once_and_holds_up_no_replacement(cluster, monkeypatch):
    monkeypatch.setattr(hosts, "_NEW_HOST_SECONDS", 0.1)
    await cluster.start()
    cluster.host_ids.append("frozen")
    cluster.frozen_hosts.add("frozen")
    await cluster.lose("decode")
    await cluster.settles(1, 2)


async def test_a_worker_that_is_cut_off_fails_only_the_change_that_started_it(cluster):
    await cluster.start()
    cluster.slow_loads, known = False, {worker.facts["id"] for worker in cluster.members("ready")}
    cut_off, other = cluster.members("ready", "decode")
    cluster.is_cut_off = cut_off.facts["id"].__eq__
    await cluster.drain(other)
    await cluster.says("Warning: a router cannot reach the worker")
    cluster.crash(cluster.members("ready", "router")[0])
    await eventually(lambda: cluster.members("ready", "router"))
    await cluster.settles(1, 2)
    await cluster.scale(1, 1)

    cluster.is_cut_off = lambda worker_id: worker_id not in known
    with pytest.raises(SetupError, match="cannot reach"):
        await cluster.scale(1, 2)


async def test_a_supervisor_adopts_the_processes_and_sizes_of_one_that_was_lost_with_its_head(cluster):
    await cluster.start()
    await cluster.scale(2, 1)
    before = cluster.members("ready")
    await cluster.supervisor.pause()
    cluster.kill(cluster.named["supervisor-0"])
    cluster.crash(cluster.members("ready", "redis")[0])
    await cluster.start()
    assert (cluster.members("ready"), cluster.report["pools"]) == (before, {"prefill": 2, "decode": 1})
    (redis,) = cluster.members("ready", "redis")
    assert {member.registry for member in before + cluster.members("ready", "router")} == {redis.facts["url"]}


async def test_a_worker_that_ray_cannot_reach_for_a_moment_is_kept(cluster):
    await cluster.start()
    worker, failures = cluster.members("ready")[0], [ActorUnavailableError("no route to the host", None)] * 3

    def describe():
        if failures:
            raise failures.pop()
        return worker.facts

    worker.describe = describe
    await eventually(lambda: not failures)
    assert worker in cluster.members("ready")


async def test_a_supervisor_that_was_frozen_blames_no_process(cluster, monkeypatch):
    monkeypatch.setattr(processes, "_OWN_PAUSE_SECONDS", 0.1)
    await cluster.start(hang_seconds=1)
    before = dict(cluster.named)
    time.sleep(1.2)  # noqa: ASYNC251
    await asyncio.sleep(0.1)
    assert cluster.named == before


async def test_a_router_returns_to_a_named_host_that_comes_back(cluster):
    await cluster.start(routers=2, router_hosts=["head", "second"])
    cluster.host_ids.append("second")
    await eventually(lambda: [it.facts["host"] for it in cluster.members("ready", "router")] == ["head", "second"])
