"""Each finding is caused, its advice is followed, and the figure improves or the finding goes.

Steps take a set time, so a figure is arithmetic and no measure of this machine. Advice to change a setting is followed
by starting the cluster again with it.
"""

import asyncio
import re
import tempfile
import time
from pathlib import Path

import httpx
import pytest

from kvbaton.cluster.actors.router import _Supervision
from kvbaton.cluster.redis_server import RedisServer
from kvbaton_core.rates import StepRates
from kvbaton_core.tenants import TenantFile, TenantPolicy
from kvbaton_core.tiers import tier
from router.insight import findings, state
from tests.router.insight.operated import errors, paced, settings_in, tpot, ttft, words
from tests.support.commands import kvbaton
from tests.support.engines import prompt_of
from tests.support.tiers import PROMPT, WHOLE_BLOCKS, on_linux, saved
from tests.support.waiting import eventually

BETTER = 0.8  # of the figure before
FOLLOWED = set()


def follows(*names):
    FOLLOWED.update(names)
    return pytest.mark.slow


def test_every_finding_has_a_test_that_follows_its_advice():
    assert {*state.CHECKS, *findings.NAMES} == FOLLOWED


async def main_finding(cluster, name, status=0):
    main, *others = await cluster.findings(status=status)
    assert main["name"] == name, [main, *others]
    assert "Healthy" not in " ".join(map(words, others))
    return main


async def side_finding(cluster, name):
    async def found():
        return next((finding for finding in await cluster.findings() if finding["name"] == name), None)

    return await eventually(found)


# The present state


@follows("no_requests", "healthy")
async def test_traffic_gives_something_to_judge(operate):
    cluster = await operate("prefill", "decode")
    assert "Send some traffic" in (await main_finding(cluster, "no_requests"))["advice"]
    await cluster.together(range(3))
    assert (await main_finding(cluster, "healthy"))["advice"] == ""


@follows("not_serving", "pool_down", "workers_missing")
@pytest.mark.parametrize(
    ("killed", "name", "evidence"),
    [
        (slice(None), "not_serving", "0 of 2 decode workers ready"),
        (slice(0, 1), "pool_down", "the prefill pool is down"),
        (slice(1, 3), "pool_down", "the decode pool is down"),
        (slice(1, 2), "workers_missing", "1 of 2 decode workers ready"),
    ],
)
async def test_good_requests_do_not_hide_dead_workers(operate, killed, name, evidence):
    cluster = await operate("prefill", "decode", "decode")
    await cluster.together(range(3))
    await cluster.kill(*cluster.workers[killed])
    finding = await main_finding(cluster, name, status=1)
    assert evidence in words(finding)
    assert "Wait while the supervisor starts" in finding["advice"]
    await cluster.start_missing()
    await main_finding(cluster, "healthy")


@follows("workers_missing")
async def test_a_worker_with_no_host_is_not_waited_for(operate):
    cluster = await operate("decode")
    cluster.pools["decode"], cluster.problems = 2, ["the decode pool is short of a worker: no host has a free GPU"]
    finding = await main_finding(cluster, "workers_missing", status=1)
    assert ("no host has a free GPU" in words(finding), "Wait" in finding["advice"]) == (True, False)
    await cluster.obey(finding, "scale")
    await main_finding(cluster, "no_requests")


@follows("routers_missing")
async def test_a_missing_router(operate):
    cluster = await operate("decode")
    await cluster.together(range(3))
    cluster.problems = ["the cluster has 1 of 2 routers"]
    assert (await main_finding(cluster, "routers_missing", status=1))["advice"].startswith("Wait")
    await cluster.cluster.add_router()
    cluster.problems = []
    await main_finding(cluster, "healthy")


@follows("stuck_worker")
async def test_draining_a_stuck_worker_frees_its_request(operate):
    cluster = await operate("decode", ttft=0.1)
    cluster.workers[0].gate.allow(0)
    asking = asyncio.create_task(cluster.ask("Hello"))
    await eventually(lambda: cluster.workers[0].loop.seconds_in_step > 0.2)
    await cluster.obey(await main_finding(cluster, "stuck_worker", status=1), "drain")
    assert (await asking).timings.migrations == 1
    assert "stuck_worker" not in await cluster.names()


@follows("supervisor_silent")
async def test_a_silent_supervisor(operate, monkeypatch):
    cluster, link = await operate("decode", "decode"), _Supervision()
    await cluster.together(range(3))
    report = cluster.report()
    monkeypatch.setattr(cluster, "report", link.report)
    link.update(None, report)
    link._updated_at -= 60
    assert "Ray's head" in (await main_finding(cluster, "supervisor_silent", status=1))["advice"]
    await cluster.kill(cluster.workers[0])
    assert "until the supervisor is back" in (await main_finding(cluster, "workers_missing", status=1))["advice"]
    link.update(None, report)
    await cluster.start_missing()
    await main_finding(cluster, "healthy")


@follows("registry_lost")
async def test_redis_is_lost_and_brought_back(operate, redis_program, request):
    folder = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
    request.addfinalizer(folder.cleanup)
    with RedisServer(redis_program, Path(folder.name)) as redis:
        cluster = await operate("decode", redis_url=redis.url)
        await cluster.together(range(3))
        redis.__exit__()
        assert "bring that server back" in (await main_finding(cluster, "registry_lost", status=1))["advice"]
        redis.__enter__()

        async def is_back():
            return (await cluster.client.status())["totals"] is not None

        await eventually(is_back)
        await cluster.together(range(3))
        await main_finding(cluster, "healthy")


@follows("problem")
async def test_workers_that_cannot_pair(operate):
    cluster = await operate("decode")
    odd = await cluster.add("prefill", block_size=32)
    await cluster.together(range(3))
    assert "cannot pair" in words(await main_finding(cluster, "problem"))
    await kvbaton("drain", odd.id, at=cluster.cluster.router)  # its replacement has the usual block size
    await main_finding(cluster, "healthy")


@follows("draining")
async def test_a_draining_worker_is_a_fault_only_while_its_pool_is_short(operate):
    cluster = await operate("decode", "decode")
    leaving, known = cluster.workers[0], cluster.cluster.dispatcher.model.directory.workers
    draining = asyncio.create_task(leaving.drain(1))
    await eventually(lambda: known[leaving.id].record.draining)
    assert f"{leaving.id} is draining" in words(await main_finding(cluster, "workers_missing", status=1))
    cluster.pools["decode"] = 1
    assert (await side_finding(cluster, "draining"))["advice"].startswith("Wait")
    await draining
    await cluster.kill(leaving)
    assert await cluster.names() == ["no_requests"]


@follows("idle", "loading", "load_time")
async def test_a_model_that_is_kept_loaded_makes_no_request_wait(operate):
    cluster = await operate(idle_seconds=60)
    assert "next request loads it" in words(await side_finding(cluster, "idle"))
    waiting = asyncio.create_task(cluster.in_turn(range(1)))
    await side_finding(cluster, "loading")
    await cluster.add("decode")
    assert (await waiting)[0].timings.load_ms > 0
    assert "raise its idle_seconds or remove it" in (await side_finding(cluster, "load_time"))["advice"]

    kept = await operate("decode")
    assert (await kept.in_turn(range(1)))[0].timings.load_ms == 0
    assert await kept.names() == ["healthy"]


@follows("overdue")
async def test_requests_that_have_not_ended_are_seen(operate):
    cluster = await operate("decode", decode=paced(token=0.002), ttft=0.5)
    await cluster.in_turn(range(3), length=8)
    asking = asyncio.create_task(cluster.ask(prompt_of(1000, "long")))
    await side_finding(cluster, "overdue")
    assert "1 open request with no token" in words(await main_finding(cluster, "overdue"))
    await asking
    assert await cluster.names() == ["prefill_compute"]


# Requests that were refused, failed or given up


@follows("outage")
async def test_requests_that_came_during_an_outage(operate):
    cluster = await operate()
    assert len(errors(await cluster.together(range(4)))) == 4
    await cluster.add("decode")
    assert "4 of 4 requests for this reason: 4 refused" in words(await main_finding(cluster, "outage"))
    assert not errors(await cluster.together(range(4)))
    healthy, earlier = await cluster.findings()
    assert (healthy["name"], earlier["title"][:8], earlier["grade"]) == ("healthy", "Earlier:", "note")


@follows("gave_up")
async def test_clients_that_leave_before_the_target_need_a_longer_timeout(operate):
    cluster = await operate("decode", decode=paced(step=0.4), ttft=10)
    await cluster.give_up(range(3), 0.05)
    finding = await main_finding(cluster, "gave_up")
    assert "3 gave up before any token" in words(finding)
    timeout = float(re.search(r"raise their timeout above ([\d.]+) s", finding["advice"])[1])
    await asyncio.wait_for(cluster.together(range(3, 6), length=16, tokens=1), timeout)
    await main_finding(cluster, "healthy")


@follows("gave_up")
async def test_clients_that_leave_after_the_target_get_the_advice_for_their_wait(operate):
    cluster = await operate("decode", decode={"page_count": 12}, ttft=0.1)
    cluster.workers[0].gate.allow(0)
    await cluster.give_up(range(4), 0.3)
    cluster.workers[0].gate.allow()
    await eventually(lambda: cluster.workers[0].loop.is_idle)
    assert "Raise --kv-cache" in (await main_finding(cluster, "gave_up"))["advice"]


@follows("router_full")
async def test_a_higher_max_requests(operate):
    options = {"decode": paced(step=0.03)}
    cluster = await operate("decode", max_requests=2, **options)
    refused = len(errors(await cluster.together(range(10), length=8, tokens=8)))
    finding = await main_finding(cluster, "router_full")
    assert (f"{refused} of 10 requests" in words(finding), finding["advice"]) == (True, "Raise max_requests.")
    assert not errors(await (await operate("decode", max_requests=16, **options)).together(range(10), 8, 8))


@follows("open_files")
async def test_a_higher_limit_of_open_files(operate, monkeypatch):
    async def burst(files):
        monkeypatch.setattr("router.api.http.connections.raise_open_file_limit", lambda: files)
        cluster = await operate("decode", decode=paced(step=0.03))
        url, body = f"http://{cluster.cluster.router.record.http}/v1/completions", {"prompt": [5], "max_tokens": 8}
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            replies = await asyncio.gather(*(http.post(url, json=body) for _ in range(12)))
        return cluster, sum(reply.status_code == 429 for reply in replies)

    cluster, refused = await burst(files=12)
    finding = await main_finding(cluster, "open_files")
    assert (f"{refused} of 12 requests" in words(finding), "ulimit -Hn" in finding["advice"]) == (True, True)
    assert (await burst(files=1024))[1] == 0


@follows("tenant_limit")
async def test_a_tenants_own_limit_is_no_overload(operate):
    cluster = await operate("decode", api_key={"ann": ["key-of-ann"]})
    tenants = cluster.cluster.dispatcher.tenants
    tenants.use(TenantFile(default=TenantPolicy(requests_per_minute=2)))
    refusals = errors(await cluster.in_turn(range(8)))
    assert (len(refusals), "requests_per_minute" in refusals[0].message) == (6, True)
    healthy, limit = await cluster.findings()
    assert (healthy["name"], limit["name"], "6 requests refused" in words(limit)) == ("healthy", "tenant_limit", True)
    tenants.use(TenantFile(default=TenantPolicy(requests_per_minute=60_000)))
    await asyncio.sleep(0.1)
    assert not errors(await cluster.in_turn(range(8)))


@follows("failures")
async def test_requests_that_run_out_of_time(operate):
    options = {"decode": paced(step=0.01)}
    cluster = await operate("decode", request_timeout_seconds=0.5, **options)
    assert len(errors(await cluster.together(range(3), length=8, tokens=60))) == 3
    assert "Raise request_timeout_seconds, or lower max_tokens" in (await main_finding(cluster, "failures"))["advice"]
    assert not errors(await cluster.together(range(3), length=8, tokens=2))
    await main_finding(cluster, "healthy")
    assert not errors(await (await operate("decode", **options)).together(range(3), length=8, tokens=60))


@follows("failures")
async def test_the_log_says_why_a_request_failed(operate, caplog):
    cluster = await operate("decode", max_tries=1)
    (worker,) = cluster.workers
    worker.gate.allow(0)
    asking = asyncio.create_task(cluster.together([0]))
    await eventually(lambda: worker.gate.waiting)
    await cluster.kill(worker)
    assert errors(await asking)
    await cluster.start_missing()
    now, earlier = await cluster.findings()
    assert (now["name"], earlier["title"]) == ("no_requests", "Earlier: Failures")
    request_id = earlier["advice"].split()[-1].rstrip(".")
    assert f"request {request_id}: worker {worker.id} dropped the request" in caplog.text


# Requests that missed a target


@follows("prefill_queue")
@pytest.mark.parametrize(("roles", "flag"), [(("prefill", "decode"), "--prefill 2"), (("decode",), "--decode 2")])
async def test_prompts_that_share_a_pass_are_a_queue(operate, roles, flag):
    options = {roles[0]: paced(token=0.002) | {"step_tokens": 512}}
    cluster = await operate(*roles, ttft=0.6, **options)
    before = await cluster.together(range(4), tokens=2)
    finding = await main_finding(cluster, "prefill_queue")
    assert flag in finding["advice"]
    await cluster.obey(finding, "scale")
    await main_finding(cluster, "no_requests")  # and not the same advice again
    assert ttft(await cluster.together(range(4, 8), tokens=2)) < BETTER * ttft(before)


@follows("prefill_queue")
async def test_refusals_of_the_queue_are_all_counted(operate):
    cluster = await operate("decode", decode=paced(token=0.001), max_queue_seconds=0)
    refused = len(errors(await cluster.together(range(10), tokens=1)))
    finding = await main_finding(cluster, "prefill_queue")
    assert f"{refused} of 10 requests for this reason: {refused} refused" in words(finding)
    await cluster.obey(finding, "scale")
    assert len(errors(await cluster.together(range(10, 20), tokens=1))) < refused


@follows("prefill_compute")
async def test_a_prompt_that_is_slow_by_itself(operate):
    cluster = await operate("prefill", "decode", prefill=paced(token=0.002), ttft=0.25)
    shared = prompt_of(160, "shared")
    before = [await cluster.ask(prompt_of(40, seed) + shared) for seed in range(2)]
    assert "more workers will not help" in (await main_finding(cluster, "prefill_compute"))["advice"]

    assert ttft(await cluster.in_turn([2], length=50)) < BETTER * ttft(before)
    _, cached = [await cluster.ask(shared + prompt_of(40, seed)) for seed in range(2)]
    assert ttft([cached]) < BETTER * ttft(before)
    await cluster.add("prefill")
    assert ttft(await cluster.in_turn([3], length=200)) >= 400
    stronger = await operate("prefill", "decode", prefill=paced(token=0.0005))
    assert ttft(await stronger.in_turn([4], length=200)) < BETTER * ttft(before)


@follows("transfer")
async def test_a_slow_link(operate):
    async def run(bytes_per_second, **settings):
        cluster = await operate("decode", "prefill", prefill={"cabled": ["kv_address"]}, tpot=0.03, **settings)
        decode, prefill = cluster.workers
        prefill.cable.bytes_per_second = bytes_per_second
        if settings.get("metered"):  # as the supervisor has each new worker do
            await decode.link.measure(prefill.record)
            await eventually(
                lambda: cluster.cluster.dispatcher.model.load.workers[decode.id].record.link_bytes_per_second
            )
        return cluster, tpot(await cluster.together([0], length=200))

    cluster, before = await run(4e5)
    auto = settings_in(await main_finding(cluster, "transfer"), "--placement")
    assert (await run(4e5, metered=True, **auto))[1] < BETTER * before
    assert (await run(None))[1] < BETTER * before

    cluster, before = await run(4e5, **auto)  # with no measurements, it splits
    colocated = settings_in(await main_finding(cluster, "transfer"), "--placement")
    assert (await run(4e5, **colocated))[1] < BETTER * before


@follows("decode_memory")
async def test_too_few_pages(operate):
    cluster = await operate("prefill", "decode", decode=paced(step=0.02) | {"page_count": 12}, ttft=0.2)
    before = ttft(await cluster.together(range(4), tokens=15))
    await cluster.obey(await main_finding(cluster, "decode_memory"), "scale")
    assert ttft(await cluster.together(range(4, 8), tokens=15)) < BETTER * before
    roomy = await operate("prefill", "decode", decode=paced(step=0.02))
    assert ttft(await roomy.together(range(4), tokens=15)) < BETTER * before


@follows("decode_step")
async def test_too_many_streams(operate):
    cluster = await operate("prefill", "decode", decode=paced(stream=0.015), tpot=0.04)
    before = tpot(await cluster.together(range(6), length=8, tokens=10))
    await cluster.obey(await main_finding(cluster, "decode_step"), "scale")
    assert tpot(await cluster.together(range(6), length=8, tokens=10)) < BETTER * before


@follows("decode_step")
async def test_a_step_that_is_slow_for_one_stream(operate):
    async def run(step, target):
        cluster = await operate("decode", decode=paced(step=step), tpot=target)
        (worker,), known = cluster.workers, cluster.cluster.dispatcher.model.load.workers
        worker._announcer.amend(step_cost=(rates := StepRates(base=step)))
        worker.loop.engine.pace.rates = rates
        await eventually(lambda: known[worker.id].record.step_cost == rates)
        return cluster, tpot(await cluster.in_turn([0], length=8))

    cluster, before = await run(0.1, 0.05)
    assert "Use faster devices or a smaller model, or raise --tpot" in words(await main_finding(cluster, "decode_step"))
    assert (await run(0.01, 0.05))[1] < BETTER * before
    await main_finding((await run(0.1, 1))[0], "healthy")


@follows("decode_step")
async def test_streams_that_share_their_steps_with_prompts(operate):
    async def run(placement):
        slow = paced(step=0.005, token=0.001)
        cluster = await operate("decode", "prefill", placement=placement, tpot=0.02, prefill=slow, decode=slow)
        for worker in cluster.workers:
            worker.gate.allow(0)
        streams = asyncio.create_task(cluster.together(range(4), length=8, tokens=12))
        await eventually(lambda: cluster.cluster.dispatcher.active_requests == 4)
        prompts = asyncio.create_task(cluster.together(range(4, 6), length=640, tokens=1))
        await eventually(lambda: cluster.cluster.dispatcher.active_requests == 6)
        if placement == "colocated":  # where no prompt waits in the router's queue
            await eventually(lambda: sum(len(worker.loop._listeners) for worker in cluster.workers) == 6)
        for worker in cluster.workers:
            worker.gate.allow()
        await prompts
        return cluster, tpot(await streams)

    cluster, before = await run("colocated")
    split = settings_in(await main_finding(cluster, "decode_step"), "--placement")
    assert (await run(**split))[1] < BETTER * before


@follows("slow_worker")
async def test_replacing_a_slow_worker(operate):
    cluster = await operate("decode", decode=paced(step=0.01), tpot=0.08)
    slow = await cluster.add("decode", **paced(step=0.15))
    before = tpot(await cluster.together(range(8), length=8, tokens=8))
    await cluster.obey(await main_finding(cluster, "slow_worker"), "drain")
    assert slow not in cluster.workers
    assert tpot(await cluster.together(range(8), length=8, tokens=8)) < BETTER * before


@follows("long_answers")
async def test_shorter_answers(operate):
    cluster = await operate("decode", decode=paced(step=0.01), ttft=0.4)
    await cluster.in_turn([0], length=8, tokens=130)
    assert "lower max_tokens" in (await main_finding(cluster, "long_answers"))["advice"]
    await cluster.in_turn(range(2), length=8, tokens=4)
    await main_finding(cluster, "healthy")


# Caches


@follows("lost_cache_hits", "larger_cache")
@pytest.mark.parametrize(("name", "target"), [("lost_cache_hits", 0.1), ("larger_cache", 60)])
async def test_more_room_keeps_the_lost_prefixes(operate, tmp_path, name, target):
    async def run(pages=16, token=0.0, **settings):
        cluster = await operate("decode", decode=paced(token=token) | {"page_count": pages}, ttft=target, **settings)
        answers = []
        for seed in 3 * [0, 1]:
            answers += await cluster.in_turn([seed], length=200, tokens=1)
            if settings:
                await saved(cluster.cluster)
        return cluster, sum(answer.timings.cache_n for answer in answers)

    cluster, before = await run(token=0.001)  # a repeat finds 48 tokens cached, and the rest must still miss 0.1 s
    finding = await side_finding(cluster, name)
    store = settings_in(finding, "--kv-store") | {"kv_store": str(tmp_path)}
    for remedy in (store, {"pages": 64}):
        cluster, cached = await run(**remedy)
        assert (cached, name in await cluster.names()) == (4 * 192, False)
    assert before < 2 * 192


@follows("tier_failing")
async def test_a_store_that_is_mended_is_used_again(operate, tmp_path, monkeypatch):
    for name in ("_FIRST_PAUSE_SECONDS", "_LAST_PAUSE_SECONDS", "_LEAST_SCAN_INTERVAL"):
        monkeypatch.setattr(tier, name, 0.2)
    (store := tmp_path / "store").write_text("not a folder")
    cluster = await operate("decode", kv_store=str(store))
    assert "See to its space, permissions or mount" in (await side_finding(cluster, "tier_failing"))["advice"]
    store.unlink()

    async def has_gone():
        return await cluster.names() == ["no_requests"]

    await eventually(has_gone)


@on_linux
@follows("tier_slow")
async def test_a_faster_tier_is_used(operate, tmp_path):
    async def run(slow=False, **settings):
        cluster = await operate("decode", metered=True, decode={"page_count": 48}, **settings)
        if slow:
            (worker,) = cluster.workers
            worker.cache.tiers[-1].meter.restart(1 << 20, (now := time.monotonic()) - 10, now)
            await eventually(lambda: worker.record.tiers[-1].bytes_per_second)
        for prompt in (PROMPT, prompt_of(760, "takes every page"), PROMPT):
            answer = await cluster.ask(prompt, 1)
            await saved(cluster.cluster)
        return cluster, answer.timings.restored_n

    cluster, restored = await run(slow=True, kv_store=str(tmp_path / "slow"))
    assert (restored, "use --kv-host-cache" in (await side_finding(cluster, "tier_slow"))["advice"]) == (0, True)
    assert (await run(kv_store=str(tmp_path / "fast")))[1] == WHOLE_BLOCKS
    assert (await run(slow=True, kv_store=str(tmp_path / "also"), kv_host_cache="8MB"))[1] == WHOLE_BLOCKS
