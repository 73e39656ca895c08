"""Scaling under real supervisors and the real policy, whose clock runs fast. A host has room for two workers."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from kvbaton.cli.status import scaling_lines
from kvbaton.cluster.control import autoscaler, host_requests
from kvbaton_core import need, scaling
from kvbaton_core.errors import SetupError
from tests.cluster import fake_ray
from tests.cluster.test_pools import cluster as cluster
from tests.support.waiting import eventually

ROUND_SECONDS = 4
BOUNDS = {"prefill": 1, "decode": 1, "min_workers": 2, "max_workers": 5, "ray_address": "auto"}


class Clock:
    """It moves with the supervisor's rounds of asking the router, so that a busy machine looks like no silence."""

    def __init__(self):
        self.now = time.monotonic()

    async def passes(self, seconds):
        until = self.now + seconds
        await eventually(lambda: self.now >= until)


@pytest.fixture(autouse=True)
def clock(cluster, monkeypatch):
    clock, inform = Clock(), fake_ray.Member.inform

    def tick(router, **arguments):
        clock.now += ROUND_SECONDS
        return inform(router, **arguments)

    monkeypatch.setattr(fake_ray.Member, "inform", tick)
    for module in (autoscaler, host_requests):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(need, "_MEMORY_SECONDS", (30, 30))
    monkeypatch.setattr(scaling, "_HOLD_SECONDS", (60, 60))
    cluster.gpus = 8
    keep_busy(cluster, 0)
    return clock


def keep_busy(cluster, workers):
    seconds = workers * ROUND_SECONDS
    cluster.router_reply = (seconds / 2, seconds / 2, 100 * seconds, 0, 0, 0)


def layout(cluster):
    return Counter(worker.facts["host_id"] for worker in cluster.members("ready"))


async def comes_to(cluster, **hosts):
    await eventually(lambda: layout(cluster) == hosts and not cluster.members("draining"))
    await eventually(lambda: sum(cluster.report["pools"].values()) == sum(hosts.values()))


async def start(cluster, **settings):
    await cluster.start(**BOUNDS | settings)
    cluster.slow_loads = False


async def asks_for(cluster, workers):
    await eventually(lambda: len(cluster.placement_groups) == workers)
    await eventually(lambda: sum(cluster.report["scaling"]["without_room"].values()) == workers)


async def test_hosts_are_asked_for_as_traffic_rises_and_emptied_as_it_falls(cluster, clock):
    await start(cluster, kv_host_cache=10**9)
    keep_busy(cluster, 20)
    await asks_for(cluster, 3)
    await cluster.says("no room for . of the workers, so Ray is asked for hosts: .*GPUs")
    assert cluster.placement_groups[0]["bundles"] == [{"GPU": 4}]
    assert "3 more waiting for a host" in scaling_lines(cluster.report)[1]

    await clock.passes(40)
    cluster.slow_loads = True
    cluster.host_ids.append("a")
    loading = await cluster.loads(2)
    await asks_for(cluster, 1)
    await eventually(
        lambda: cluster.placement_groups[0]["bundle_label_selector"] == [{"ray.io/node-id": "!in(a,head)"}]
    )
    assert "  2 more loading" in scaling_lines(cluster.report)
    assert not any("pool has" in problem for problem in cluster.report["problems"])

    cluster.slow_loads = False
    for worker in loading:
        worker.loaded.set_result(None)
    cluster.host_ids.append("b")
    await comes_to(cluster, head=2, a=2, b=1)
    await eventually(lambda: (cluster.report["scaling"]["start_seconds"] or 0) > 40)
    assert (cluster.placement_groups, cluster.cleared_hosts) == ([], [])

    keep_busy(cluster, 0)
    await comes_to(cluster, head=2)
    await eventually(lambda: sorted(cluster.cleared_hosts) == ["a", "b"])
    await cluster.says("so the pools become 1 prefill and 1 decode")


async def test_growth_fills_one_host_before_the_next_and_the_emptiest_is_drained_first(cluster):
    cluster.host_ids += ["a", "b"]
    await start(cluster)
    assert layout(cluster) == {"a": 1, "b": 1}  # the least size is spread, to survive a host
    keep_busy(cluster, 20)
    await comes_to(cluster, head=2, a=2, b=1)
    ids = {worker.facts["id"] for worker in cluster.members("ready") if worker.facts["host_id"] != "b"}
    await cluster.roll_out(**BOUNDS | {"max_workers": 4})
    await comes_to(cluster, head=2, a=2)
    assert {worker.facts["id"] for worker in cluster.members("ready")} == ids


async def test_a_host_that_never_comes_is_a_problem_until_the_traffic_falls(cluster):
    await start(cluster, join_seconds=30)
    keep_busy(cluster, 20)
    await cluster.has_problem(r"has given no host with room within 30 s \(join_seconds\)")
    assert cluster.report["pools"] == {"prefill": 1, "decode": 1}
    keep_busy(cluster, 0)
    await asks_for(cluster, 0)
    await cluster.settles(1, 1)


async def test_a_host_that_is_of_no_use_is_not_followed_by_a_request_for_another(cluster, clock):
    await start(cluster, prefill_hosts=["head"], decode_hosts=["head"], max_workers=3)
    keep_busy(cluster, 20)
    await asks_for(cluster, 1)
    (before,) = cluster.placement_groups
    cluster.host_ids.append("a")
    await clock.passes(100)
    assert cluster.placement_groups[0] is before


async def test_a_lost_host_is_asked_for_again(cluster):
    cluster.host_ids.append("a")
    await start(cluster, max_workers=4)
    keep_busy(cluster, 20)
    await comes_to(cluster, head=2, a=2)
    cluster.host_ids.remove("a")
    for worker in cluster.members("ready"):
        if worker.facts["host_id"] == "a":
            cluster.crash(worker)
    await eventually(lambda: len(cluster.placement_groups) == 2)
    cluster.host_ids.append("b")
    await comes_to(cluster, head=2, b=2)


async def test_on_one_machine_it_grows_as_far_as_fits_and_asks_for_nothing(cluster, clock):
    cluster.gpus = 12
    await start(cluster, ray_address=None, join_seconds=1)
    keep_busy(cluster, 20)
    await comes_to(cluster, head=3)
    await eventually(
        lambda: "2 more wanted, with no room: the workers need 16 GPUs" in str(scaling_lines(cluster.report))
    )
    assert (cluster.placement_groups, cluster.report["problems"]) == ([], [])


async def test_scale_turns_scaling_off_through_rollouts_until_it_is_turned_on_again(cluster, clock):
    await start(cluster)
    keep_busy(cluster, 20)
    await asks_for(cluster, 3)
    with pytest.raises(SetupError, match="GPUs"):
        await cluster.scale(2, 2)
    await asks_for(cluster, 3)

    await cluster.scale(0, 1)
    await asks_for(cluster, 0)
    await cluster.roll_out(**BOUNDS)
    await clock.passes(60)
    assert scaling_lines(cluster.report) == ["scaling between 2 and 5 workers is off until `kvbaton scale --auto`"]
    assert layout(cluster) == {"head": 1}
    await cluster.supervisor.scale_with_traffic()
    await asks_for(cluster, 3)
    await eventually(lambda: cluster.report["pools"] == {"prefill": 1, "decode": 1})
    await cluster.settles(1, 1)


async def test_a_rollout_goes_ahead_while_hosts_are_awaited_and_one_without_bounds_fixes_the_sizes(cluster):
    cluster.host_ids.append("a")
    await start(cluster)
    keep_busy(cluster, 20)
    await comes_to(cluster, head=2, a=2)
    await asks_for(cluster, 1)
    await cluster.roll_out(**BOUNDS, step_tokens=128)
    await comes_to(cluster, head=2, a=2)
    await asks_for(cluster, 1)

    await cluster.roll_out(prefill=1, decode=1, ray_address="auto", step_tokens=128)
    await cluster.settles(1, 1)
    assert (cluster.placement_groups, cluster.report["scaling"]) == ([], None)
    with pytest.raises(SetupError, match="no max_workers"):
        await cluster.supervisor.scale_with_traffic()


@pytest.mark.parametrize("most", [5, 2])
async def test_a_least_size_that_does_not_fit_can_be_taken_back(cluster, most):
    await start(cluster)
    await cluster.roll_out(**BOUNDS | {"min_workers": 5})
    await cluster.has_problem("short of a worker")
    await cluster.roll_out(**BOUNDS | {"max_workers": most})
    await comes_to(cluster, head=2)


async def test_a_replacement_is_not_timed_from_the_wait_for_a_host(cluster, clock):
    await start(cluster)
    keep_busy(cluster, 20)
    await asks_for(cluster, 3)
    await clock.passes(400)
    cluster.slow_loads = True
    loading = await cluster.lose("decode")
    loading.loaded.set_result(None)
    await comes_to(cluster, head=2)
    await clock.passes(20)
    assert cluster.report["scaling"]["start_seconds"] < 400


async def test_stopping_withdraws_the_request_and_a_supervisor_that_resumes_makes_it_again(cluster):
    await start(cluster)
    keep_busy(cluster, 20)
    await asks_for(cluster, 3)
    await cluster.supervisor.pause()
    assert cluster.placement_groups == []
    await cluster.supervisor.resume()
    await asks_for(cluster, 3)


@pytest.mark.parametrize("router", ["pinned", "silent"])
async def test_no_worker_goes_while_the_demand_is_unknown(cluster, clock, router):
    cluster.gpus = 16
    await start(cluster, max_workers=4)
    keep_busy(cluster, 20)
    await comes_to(cluster, head=4)
    cluster.router_reply = None
    cluster.named[cluster.members("ready", "router")[0].facts["id"]].frozen = router == "silent"
    for _ in range(40):
        clock.now += 10
        await asyncio.sleep(0.01)
    assert layout(cluster) == {"head": 4}


async def test_drain_cannot_take_the_cluster_below_its_least_size(cluster):
    await start(cluster)
    with pytest.raises(SetupError, match="would be replaced, since min_workers is 2"):
        await cluster.drain(cluster.members("ready")[0], replace=False)
