"""Which requests speak for the present, and whose fault a miss is, at the sizes of a busy cluster."""

import itertools
import math
import random
import time
from dataclasses import asdict, fields, replace

import pytest

from kvbaton_core.jobs import Priority
from kvbaton_core.rates import StepRates
from kvbaton_core.results import Timings
from router.insight.diagnosis import diagnose
from router.insight.overview import Recent, overview
from router.insight.record import Record
from router.insight.tallies import Tally
from tests.router.insight.operated import errors, words
from tests.support.waiting import eventually

START = time.time() - 200
IDS = itertools.count()
RATES = StepRates(base=0.007, per_token=1e-4)
KINDS = {
    ".": {},
    "q": {"queue_ms": 5000},
    "d": {"predicted_ms": 9000},
    "x": {"outcome": "failed", "error": "aborted"},
}


def record(at, outcome="ok", error="", queue_ms=1, prompt_ms=100, **timings):
    given = {"prompt_n": 1000, "predicted_n": 11, "predicted_ms": 70, "prefill_worker": "w", "decode_worker": "w"}
    given |= {"queue_ms": queue_ms, "prompt_ms": prompt_ms, "ttft_ms": queue_ms + prompt_ms} | timings
    made = Timings(**{field.name: "" if field.type is str else 0 for field in fields(Timings)} | given)
    total_ms = made.ttft_ms + made.predicted_ms
    return Record(str(next(IDS)), START + at, "r", outcome, error, 1, total_ms, 0, "", made, "")


def status(rates=RATES):
    worker = {"id": "w", "role": "decode", "state": "ready", "step_cost": asdict(rates), "step_tokens": 8192}
    return {
        "serving": True,
        "placement": "auto",
        "targets": {"ttft_seconds": 2, "tpot_seconds": 0.05},
        "workers": [worker | {"active_requests": 0}],
        "routers": [{"id": "r", "state": "ready", "active_requests": 0, "queued_requests": 0}],
        "roles_move": False,
        "events": [],
    }


def titles(records, tallies=(), **options):
    return [finding.title.partition(": requests")[0] for finding in diagnose(status(), records, tallies, **options)]


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        (1000 * "." + "xxx", ["Failures"]),
        (1000 * "." + "qqqq", ["Prefill queue"]),
        (1000 * "." + "q", ["Healthy"]),
        (1000 * "q" + "....", ["Healthy", "Earlier: Prefill queue"]),
        (1000 * "q" + ".", ["Prefill queue"]),
        (500 * "q" + 10 * "d", ["Decode step", "Earlier: Prefill queue"]),
        (20 * (19 * "." + "q"), ["Healthy"]),
        (20 * (19 * "." + "x"), ["Failures"]),
        (8 * (40 * "q" + 40 * "."), ["Prefill queue"]),
        (8 * (40 * "q" + 40 * ".") + 100 * ".", ["Healthy", "Earlier: Prefill queue"]),
    ],
    ids=lambda value: value[-12:] if isinstance(value, str) else "",
)
def test_the_latest_stretch_is_judged(story, expected):
    assert titles([record(10 * number, **KINDS[kind]) for number, kind in enumerate(story)]) == expected


@pytest.mark.parametrize(("share", "expected"), [(0.03, "Healthy"), (0.3, "Prefill queue")])
def test_chance_is_not_taken_for_a_change(share, expected):
    luck = random.Random(0)
    records = [record(10 * number, **KINDS["q" if luck.random() < share else "."]) for number in range(400)]
    assert {titles(records[end - 200 : end])[0] for end in range(200, 400, 5)} == {expected}


def test_the_survivors_of_a_burst_are_no_recovery():
    admitted, refused = [record(0) for _ in range(20)], Tally("r", START + 0.01, {"max_requests": 80})
    assert titles(admitted, [refused]) == ["The routers' limit on open requests"]


def test_a_router_that_slow_workers_have_filled_needs_no_higher_limit():
    late = [record(0, **KINDS["q"]) for _ in range(20)]
    (finding,) = diagnose(status(), late, [Tally("r", START + 1, {"max_requests": 80})])
    assert finding.name == "prefill_queue"
    assert finding.evidence[0] == "100 of 100 requests for this reason: 80 refused, 20 over a target"


def test_refusals_are_held_against_the_requests_of_the_same_span():
    records, tallies = [record(100 + number) for number in range(50)], [Tally("r", START, {"queue": 9})]
    for most, refusals in ((50, {}), (200, {"queue": 9})):
        assert Recent(records, tallies, most=most).of_the_last(math.inf).tallies[0].refusals == refusals


def test_only_a_living_routers_latest_word_on_overdue_requests_counts():
    waiting = Tally("r", START, overdue=5, longest_wait_ms=9000)
    assert titles([record(0)], [waiting]) == ["Requests are waiting too long now"]
    assert titles([record(0)], [waiting, Tally("r", START + 1)]) == ["Healthy"]
    assert titles([record(0)], [replace(waiting, router="gone")]) == ["Healthy"]


def test_a_shared_pass_is_not_one_requests_own_time():
    one_pass = [record(0, prompt_n=8000, prompt_ms=3200) for _ in range(4)]
    assert diagnose(status(StepRates()), one_pass)[0].name == "prefill_queue"
    assert titles(one_pass[:1], own_only=True) == ["Prefill queue"]  # by the worker's rates, others were there
    assert titles(one_pass[:1]) == ["Prefill compute"]
    beside_a_stream = [record(-1, predicted_n=1000, predicted_ms=9000), one_pass[0]]
    assert titles(beside_a_stream) == ["Prefill queue"]
    assert titles([record(0, prompt_n=100_000, prompt_ms=10_000)], own_only=True) == ["Prefill compute"]


def test_streams_are_spread_only_if_they_slow_each_other():
    def advice(streams, rates=RATES, **options):
        (finding,) = diagnose(status(rates), [record(0, predicted_ms=600) for _ in range(streams)], **options)
        return finding.advice

    assert "kvbaton scale --decode 2" in advice(8)
    assert "kvbaton scale --decode 2" in advice(1, own_only=True)
    assert "raise --tpot" in advice(1)
    assert "raise --tpot" in advice(8, replace(RATES, per_context_token=4e-5))


def test_a_worker_that_has_recovered_is_not_to_be_drained():
    pair = status()
    pair["workers"].append(pair["workers"][0] | {"id": "v"})

    def names(*decode_ms):
        own = [record(10 * at, predicted_ms=ms, decode_worker="v") for at, ms in enumerate(decode_ms)]
        return [finding.name for finding in diagnose(pair, [*(record(-10 * at) for at in (3, 2, 1)), *own])]

    assert names(*20 * [400]) == ["healthy", "slow_worker"]
    assert names(*20 * [400], *3 * [70]) == ["healthy"]


def test_background_work_is_meant_to_be_slow():
    now = time.time() - START
    slow = [replace(record(now - 40 + number, **KINDS["q"]), priority=Priority.BACKGROUND) for number in range(30)]
    figures = overview(status(), Recent([*slow, record(now)]))
    (healthy,) = figures["findings"]
    assert (healthy["name"], len(figures["requests"])) == ("healthy", 1)
    assert "not judged: 30 background requests" in healthy["evidence"]


def test_a_client_that_leaves_a_stalled_answer_has_given_up():
    stopped = record(0, outcome="cancelled")
    assert titles([stopped]) == ["Healthy"]
    assert titles([replace(stopped, total_ms=30_000)]) == ["Clients gave up waiting"]


async def test_bad_requests_and_background_work_do_not_count_in_a_cluster(operate):
    cluster = await operate("decode", ttft=1e-6)
    assert len(errors(await cluster.together(range(5), length=3000))) == 5
    assert not errors(await cluster.together(range(2), priority="background"))
    (finding,) = await cluster.findings()
    assert finding["name"] == "no_requests"
    assert "not judged: 2 background requests and 5 invalid requests" in words(finding)


async def test_early_refusals_reach_every_router_and_only_their_own_tenant(operate):
    cluster = await operate(api_key=["key-of-ann", "key-of-bob"])
    await cluster.together(range(3))
    await cluster.add("decode")
    cluster.cluster.router = await cluster.cluster.add_router()

    async def names(*flags):
        return await cluster.names(*flags) == ["outage"]

    await eventually(names)
    assert await cluster.names("--api-key", "key-of-ann") == ["outage"]
    assert await cluster.names("--api-key", "key-of-bob") == ["no_requests"]


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ({"max_workers": 1}, "raise max_workers, which holds scaling at 1"),
        ({"without_room": {"decode": 1}, "no_room": "no GPU"}, "needs a host with room (no GPU)"),
        ({"loading": {"decode": 1}}, "scaling is starting one"),
        ({}, "raise min_workers to 2"),
        ({"on": False}, "`kvbaton scale --decode 2`"),
    ],
)
def test_under_scaling_the_advice_names_what_holds_it_back_and_a_new_worker_is_not_missing(state, advice):
    scaling = {"on": True, "max_workers": 4, "loading": {}, "without_room": {}} | state
    cluster = status() | {"scaling": scaling, "pools": {"prefill": 0, "decode": 1 + len(scaling["loading"])}}
    (finding,) = diagnose(cluster, [record(at, queue_ms=5000) for at in range(100)], ())
    assert (finding.name, advice in finding.advice) == ("prefill_queue", True)
