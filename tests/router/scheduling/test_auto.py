"""`auto` placement, on workers whose costs are given so that the right choice can be worked out by hand."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvbaton_core.jobs import Priority, Sampling
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.rates import StepRates
from kvbaton_core.registry.interface import TierRecord, WorkerRecord
from router.scheduling.interface import Candidate
from router.scheduling.load import Booking, ClusterLoad, WorkerLoad
from router.scheduling.placement import NoCapacity, try_place
from tests.support.engines import GREEDY, B, prompt_of
from tests.support.in_process import never_arrive
from tests.support.waiting import eventually

FORMAT = KvFormat("weights", "tokenizer", "builtin", "float32", 16, 16 * 50_000, "layout")
IMMOVABLE = replace(FORMAT, page_bytes=0, immovable="it has state-space layers")
OTHER_FORMAT = replace(FORMAT, kv_dtype="float16")
RATES = StepRates(base=0.02, per_token=0.003, per_pair=1e-6, per_stream=0.003, per_context_token=2e-6)


def worker(name, cached=0, streams=0, queued=0, link=1e9, kv_format=FORMAT, rates=RATES, saved=0, disk=1e9):
    """Its tier has `saved` tokens of the prompt, which is also the tier's id, and reads `disk` bytes a second."""
    role = "prefill" if name[0] == "p" else "decode"
    record = WorkerRecord(name, role, "", "", "", 0, "", kv_format, 10_000, 8192, 256)
    record = replace(record, step_cost=rates, gap_growth=2, link_bytes_per_second=link)
    record = replace(record, tiers=(TierRecord("host", str(saved), "", 10**9, disk),) if saved else ())
    context = 300 * streams
    prompts = -(-queued // 1000)
    return cached, WorkerLoad(
        record=record, streams=streams, decode_load=context, kv_load=context, prefill_load=queued, prompts=prompts
    )


def place(prompt, *workers, mode="auto", ttft=3, tpot=0.1, max_tokens=64, usual=1000):
    cluster = ClusterLoad({load.record.id: load for _, load in workers}, mode, ttft, tpot, usual_prefill_tokens=usual)
    request = SimpleNamespace(
        prompt=[0] * prompt, sampling=Sampling(max_tokens), choice_count=1, priority=Priority.NORMAL
    )
    candidates = [
        Candidate(it.record.id, it.record.role, it.record.kv_format, prompt - cached, it.prefill_load, it.decode_load)
        for cached, it in workers
    ]
    for candidate, (_, load) in zip(candidates, workers, strict=True):
        candidate.count_saved(load.record, prompt, lambda tier, start: max(start, int(tier.id)))
    if isinstance(result := try_place(cluster, request, candidates), Booking):
        result.release()
        return result.placement
    return result


@pytest.mark.parametrize(
    ("workers", "expected"),
    [  # computing the prefix takes 3.3 s, and it has 48 MB
        ([worker("d1"), worker("d2", saved=960)], "d2 restores"),
        ([worker("d1", saved=960), worker("d2", cached=960, saved=960)], "d2 computes"),
        ([worker("d1", saved=960, disk=1e7)], "d1 computes"),
        ([worker("d1", saved=16), worker("d2", saved=960, queued=8000)], "d1 fetches from d2"),
        ([worker("d1", saved=16), worker("d2", saved=960, queued=8000, disk=1e7)], "d1 restores"),
        ([worker("d1", saved=960, disk=2e7, link=1e10), worker("d2", cached=960, streams=60)], "d1 fetches from d2"),
        ([worker("d1", saved=960, link=1e8), worker("d2", cached=960, streams=60)], "d1 restores"),
    ],
)
@pytest.mark.parametrize("mode", ["auto", "colocated"])
def test_a_prefix_is_computed_restored_or_fetched_whichever_is_quickest(workers, expected, mode):
    prefill, _, _, source = place(1000, *workers, mode=mode)
    way = f"fetches from {source.id}" if source else "restores" if prefill.saved_tokens else "computes"
    assert f"{prefill.id} {way}" == expected


def test_auto_prefers_the_faster_of_two_tiers():
    assert place(1000, worker("d1", saved=960, disk=1e8), worker("d2", saved=960)).prefill.id == "d2"


def chosen(placement):
    return f"{placement.prefill.id} {placement.decode.id} {placement.reason}"


@pytest.mark.parametrize(
    ("prompt", "workers", "expected"),
    [
        (1000, [worker("p"), worker("d", streams=4)], "p d spares_streams"),
        (1000, [worker("p"), worker("d")], "p d spares_streams"),
        (1000, [worker("p", cached=480), worker("d", link=0)], "p d sooner"),
        (8, [worker("p"), worker("d")], "d d short_prompt"),
        (1000, [worker("p", link=0), worker("d", cached=960, streams=2)], "d d cached"),
        (1000, [worker("p", link=1e6), worker("d", streams=2, link=1e6)], "d d slow_link"),
        (300, [worker("p", queued=3000), worker("d", streams=1)], "d d prefill_busy"),
        (32, [worker("p"), worker("d", streams=22)], "p p decode_busy"),
        (1000, [worker("p", kv_format=OTHER_FORMAT), worker("d")], "d d no_pair"),
        (1000, [worker("d1", streams=6), worker("d2", streams=1)], "d2 d2 no_pair"),
    ],
)
def test_each_reason_has_its_case(prompt, workers, expected):
    assert chosen(place(prompt, *workers)) == expected


@pytest.mark.parametrize("max_tokens", [1, 64])
@pytest.mark.parametrize("pool_size", [1, 50])
@pytest.mark.parametrize("formats", [(IMMOVABLE, IMMOVABLE), (OTHER_FORMAT, FORMAT)])
@pytest.mark.parametrize(("idle", "busy"), ["pd", "dp"])
def test_where_nothing_can_be_split_the_pool_makes_no_difference(idle, busy, formats, pool_size, max_tokens):
    workers = [worker(f"{busy}{n}", streams=1, kv_format=formats[0]) for n in range(pool_size)]
    workers += [worker(f"{idle}{n}", streams=2, kv_format=formats[1]) for n in range(pool_size - 1)]
    placement = place(300, *workers, worker(idle, kv_format=formats[1]), max_tokens=max_tokens)
    assert chosen(placement) == f"{idle} {idle} no_pair"


def test_with_no_decode_pool_streams_spread_over_the_prefill_pool():
    assert chosen(place(1000, worker("p1", streams=1), worker("p2"))) == "p2 p2 no_pair"


def test_only_the_prefill_worker_without_a_partner_takes_whole_requests():
    paired = worker("p"), worker("d", streams=4)
    assert chosen(place(1000, *paired, worker("p-odd", kv_format=OTHER_FORMAT))) == "p-odd p-odd no_pair"
    assert chosen(place(1000, *paired, worker("p-odd", streams=9, kv_format=OTHER_FORMAT))) == "p d spares_streams"


def test_a_partner_that_is_not_on_the_shortlist_still_counts():
    crowd = [worker(f"d{n}", streams=1) for n in range(20)] + [worker("d-odd", streams=9, kv_format=OTHER_FORMAT)]
    assert chosen(place(300, worker("p", kv_format=OTHER_FORMAT), *crowd)) == "d0 d0 no_pair"


def test_the_targets_decide_between_a_wait_and_slower_streams():
    workers = worker("p", queued=2000), worker("d", streams=3)
    assert chosen(place(300, *workers, ttft=2, tpot=0.5)) == "d d prefill_busy"
    assert chosen(place(300, *workers, ttft=60, tpot=0.07)) == "p d spares_streams"


def test_a_prefill_worker_is_kept_free_of_streams_only_while_prompts_are_much_of_the_work():
    workers = worker("p"), worker("d", streams=6)
    assert chosen(place(32, *workers, max_tokens=256, usual=32)) == "p p decode_busy"
    assert place(32, *workers, max_tokens=256, usual=1000).decode.id == "d"
    assert chosen(place(1000, *workers, max_tokens=256, usual=32)) == "p d spares_streams"


@pytest.mark.parametrize("overlap", [0, 0.02])  # a live meter's estimate of it swings between these
@pytest.mark.parametrize(("queued", "workers_used"), [(100, 1), (0, 2)])
def test_hand_offs_stop_while_the_prefill_pool_is_busy(overlap, queued, workers_used):
    rates = replace(RATES, overlap=overlap)
    placed = place(256, worker("p", queued=queued, rates=rates), worker("d", streams=8, rates=rates), usual=256)
    assert (placed.prefill.id, len({placed.prefill.id, placed.decode.id})) == ("p", workers_used)


def test_a_busy_pool_of_two_goes_on_handing_off():
    workers = worker("p1", queued=100), worker("p2", queued=100), worker("d", streams=8)
    assert place(256, *workers, usual=256).decode.id == "d"


def test_a_busy_prefill_worker_keeps_its_full_steps_where_nearly_all_the_work_is_prefill():
    assert place(256, worker("p", queued=100), worker("d", streams=8), usual=4000).decode.id == "d"


def test_the_first_few_streams_leave_the_prefill_worker_free_for_a_long_prompt():
    assert place(32, worker("p"), worker("d", streams=1), max_tokens=2000, usual=32).decode.id == "d"


def test_a_prefill_worker_lends_its_pages_before_the_decode_pool_runs_out():
    idle, (_, decode) = worker("p"), worker("d", streams=4)
    assert place(32, idle, (0, decode)).decode.id == "d"
    decode.kv_load = 100_000
    assert chosen(place(32, idle, (0, decode))) == "p p decode_busy"


def test_a_request_stays_on_the_only_worker_that_has_its_prefix_even_in_the_prefill_pool():
    assert chosen(place(1000, worker("p", cached=960), worker("d", streams=2))) == "p p cached"
    assert place(1000, worker("p", cached=960), worker("d", cached=960, streams=2)).decode.id == "d"


def test_a_warm_worker_gets_a_longer_queue_but_not_an_endless_one():
    def prefills_on(queued, cached_elsewhere=0):
        workers = worker("d1", cached=7000, queued=queued), worker("d2", cached=cached_elsewhere, link=0)
        return place(7100, *workers, ttft=60).prefill.id

    assert [prefills_on(5000), prefills_on(17_000), prefills_on(5000, cached_elsewhere=7000)] == ["d1", "d2", "d2"]


@pytest.mark.parametrize(("link", "source"), [(1e9, "p1"), (1e7, None), (0, None)])
def test_a_prefix_is_fetched_only_if_that_is_known_to_be_quicker(link, source):
    placement = place(
        1000, worker("p1", cached=960, queued=3000), worker("p2", link=link), worker("d", streams=12, link=0)
    )
    assert (placement.prefill.id, placement.prefix_source and placement.prefix_source.id) == ("p2", source)


def test_among_many_workers_the_warm_one_and_the_idle_one_are_found():
    crowd = [worker(f"p{n}", queued=500, link=0) for n in range(99)] + [worker(f"d{n}", streams=9) for n in range(99)]
    placement = place(1000, *crowd, worker("p-warm", cached=480, queued=600), worker("d-idle", streams=1, link=0))
    assert [placement.prefill.id, placement.decode.id] == ["p-warm", "d-idle"]


@pytest.mark.parametrize("mode", ["auto", "split", "colocated"])
def test_a_worker_with_pages_to_spare_takes_no_more_streams_than_it_has_time_for(mode):
    assert place(32, worker("d", streams=45), mode=mode).decode.id == "d"
    assert place(32, worker("d", streams=55), mode=mode) == NoCapacity("decode_time", "d")
    assert place(32, worker("d", streams=55), mode=mode, tpot=1).decode.id == "d"


@pytest.mark.parametrize("mode", ["auto", "split"])
@pytest.mark.parametrize("decode_streams", [0, 55])
def test_one_token_takes_any_prefill_worker_with_capacity_however_full_the_others_are(mode, decode_streams):
    workers = worker("p-full", cached=4990, streams=55), worker("p"), worker("d", streams=decode_streams)
    assert chosen(place(5000, *workers, mode=mode, max_tokens=1)) == "p p one_token"


async def measured_cluster(start_cluster, *roles):
    cluster = await start_cluster(*roles, placement="auto")
    for each in cluster.workers:
        each.loop.engine.pace.rates = RATES
        each._transport.meter.restart(10**9, began=0, ended=1)
        each._announcer.amend(step_cost=RATES, link_bytes_per_second=1e9)
    await eventually(
        lambda: all(each.record.step_cost == RATES for each in cluster.dispatcher.model.directory.usable())
    )
    return cluster


async def test_a_second_turn_stays_on_the_worker_that_decoded_the_first_and_status_says_why(start_cluster, reference):
    cluster = await measured_cluster(start_cluster, "prefill", "decode", "decode")
    prompt = prompt_of(4 * B, "turns")
    first = await cluster.client.generate(prompt, max_tokens=2 * B + 1, **GREEDY).result()
    await cluster.index_catches_up()
    prompt += first.choices[0].token_ids + prompt_of(20, "next")
    second = await cluster.client.generate(prompt, max_tokens=4, **GREEDY).result()

    assert second.choices[0].token_ids == reference.greedy(prompt, 4)
    assert (first.timings.placement_reason, second.timings.placement_reason) == ("spares_streams", "cached")
    assert second.timings.decode_worker == first.timings.decode_worker
    assert (second.timings.prompt_n, second.timings.transfer_bytes) == (21, 0)
    assert sorted(tuple(each.values()) for each in (await cluster.client.status())["placements"]) == [
        ("colocated", "cached", 1),
        ("split", "spares_streams", 1),
    ]


@pytest.mark.parametrize("link_works", [True, False])
async def test_a_prefix_on_a_busy_worker_is_fetched_and_not_computed(start_cluster, reference, monkeypatch, link_works):
    cluster = await measured_cluster(start_cluster, "decode", "decode")
    prefix = prompt_of(20 * B, "shared")
    first = await cluster.client.generate(prefix + prompt_of(3, "first"), max_tokens=2, **GREEDY).result()
    await cluster.index_catches_up()
    warm, cold = sorted(cluster.workers, key=lambda each: each.id != first.timings.decode_worker)
    cluster.dispatcher.model.directory.workers[warm.id].streams += 20
    if not link_works:
        monkeypatch.setattr("router.lifecycle.prefix_fetch._MOST_SECONDS", 0.3)
        cold.transport.tamper = never_arrive
    prompt = prefix + prompt_of(9, "second")
    second = await cluster.client.generate(prompt, max_tokens=8, **GREEDY).result()
    cluster.dispatcher.model.directory.workers[warm.id].streams -= 20

    fetched = len(prefix) * link_works
    assert second.choices[0].token_ids == reference.greedy(prompt, 8)
    assert (second.timings.decode_worker, second.timings.fetched_n, second.timings.cache_n) == (
        cold.id,
        fetched,
        fetched,
    )
    assert cold.loop.stats.prompt_tokens_computed == len(prompt) - fetched
