"""When the doctor advises a larger cache, for a 70B model's KV and prompts of 100,000 tokens."""

import json
from dataclasses import asdict, fields

import pytest

from kvbaton.recent import trace_lines
from kvbaton_core.rates import StepRates
from kvbaton_core.results import Timings
from kvbaton_core.sizes import size_flag
from router.insight.diagnosis import diagnose
from router.insight.record import Record, name_prefixes, pack_record, unpack_records
from tests.support.commands import kvbaton
from tests.support.engines import GREEDY, prompt_of
from tests.support.tiers import saved

GB, LENGTH, TOKEN_BYTES = 10**9, 100_000, 327_680


def record(number, topic, cached=0, shared=0):
    """A prompt whose first `shared` tokens are every topic's."""
    hashes = [(block * 256 + (topic + 1) * (block * 64 >= shared)).to_bytes(4) for block in range(LENGTH // 64)]
    timings = {field.name: "" if field.type is str else 0 for field in fields(Timings)}
    timings |= {"cache_n": cached, "prompt_n": LENGTH - cached, "predicted_n": 1}
    prefixes, later = name_prefixes({64: hashes})
    return Record(str(number), number, "r", "ok", "", 1, 0, 0, "", Timings(**timings), prefixes, later_prefixes=later)


def tier(kind, used, limit, speed=0, problem=""):
    sizes = {"used_bytes": used * GB, "limit_bytes": limit * GB, "read_bytes_per_second": speed}
    failures = {"problem": problem, "saves_failed": 0, "restores_failed": 0}
    return {"kind": kind, "id": kind, "hosts": ["a"], "workers": ["w"]} | sizes | failures


def findings(records, *tiers, possible=("host", "store")):
    worker = {"id": "w", "role": "decode", "host": "a", "step_cost": asdict(StepRates(per_token=1e-4))}
    status = {"serving": True, "targets": {"ttft_seconds": 60, "tpot_seconds": 1}, "workers": [worker]}
    status |= {"tiers": tiers, "possible_tiers": possible, "kv_bytes_per_token": TOKEN_BYTES}
    verdict, *others = diagnose(status, records)
    assert verdict.name == "healthy"
    return {each.name: " ".join([*each.evidence, each.advice]) for each in others}


@pytest.fixture(scope="module")
def in_turn():
    """Four prompts, three times round, and never a hit. Together they have 131 GB of KV."""
    return [record(number, number % 4) for number in range(12)]


def test_a_tier_is_advised_with_a_size_that_holds_the_prompts(in_turn):
    words = findings(in_turn)["larger_cache"]
    assert all(each in words for each in ("66% of all", "`--kv-host-cache 170GB`", "--kv-store-size 170GB`"))
    assert "--kv-host-cache" not in findings(in_turn, possible=["store"])["larger_cache"]
    assert findings(in_turn, possible=[]) == {}


def test_prompts_that_share_only_a_long_start_have_lost_nothing():
    records = [record(number, number, 40_960 * bool(number), shared=40_960) for number in range(8)]
    assert findings(records) == {}
    first, second = (json.loads(line)["hash_ids"] for line in trace_lines(records[:2]))
    assert (len(first), 64 * len(set(first) & set(second))) == (1563, 40_960)


def test_only_a_full_tier_is_enlarged(in_turn):
    assert "`--kv-host-cache 170GB`" in findings(in_turn, tier("host", 19, 20))["larger_cache"]
    both = tier("host", 19, 20), tier("store", 190, 200)
    assert "`--kv-store-size 400GB`" in findings(in_turn, *both)["larger_cache"]
    assert findings(in_turn, tier("host", 19, 20), tier("store", 131, 1000)) == {}


def test_a_tier_that_is_slow_or_failing_is_not_enlarged(in_turn):
    assert findings(in_turn, tier("store", 1, 100, speed=5 * GB)) == {}
    slow = findings(in_turn, tier("store", 99, 100, speed=1 * GB))
    assert "take 33 s to restore, and 10 s to compute" in slow["tier_slow"]
    assert ("--kv-host-cache" in slow["larger_cache"], "--kv-store" in slow["larger_cache"]) == (True, False)
    assert findings(in_turn, tier("store", 99, 100, problem="it is full")).keys() == {"tier_failing"}


def test_a_record_of_the_release_opens(in_turn):
    stored = json.loads(pack_record(in_turn[0]))
    stored["timings"] = {name: value for name, value in stored["timings"].items() if "restored" not in name}
    del stored["later_prefixes"]
    (opened,) = unpack_records([json.dumps(stored)])
    assert (opened.timings.restored_n, opened.named_prefixes[-1][1]) == (0, 32_768)


def test_sizes_are_rounded_up():
    assert list(map(size_flag, (1, 1500, 991e6, 1.01e12))) == ["0.1kB", "1.5kB", "1000MB", "1.1TB"]


@pytest.mark.slow
async def test_the_advised_size_keeps_what_a_real_cluster_lost(start_cluster, tmp_path):
    async def run(**settings):
        cluster = await start_cluster(ttft=60, tpot=60, **settings)
        await cluster.add_worker("decode", page_count=16)
        for seed in 3 * [0, 1, 2]:
            await cluster.client.generate(prompt_of(200, seed), max_tokens=1, **GREEDY).result()
            if settings:
                await saved(cluster)
        return json.loads(await kvbaton("doctor", "--json", at=cluster.router))["findings"]

    _, finding = await run()
    size = finding["advice"].rpartition("--kv-store-size ")[2].rstrip("`.")
    assert [each["name"] for each in await run(kv_store=str(tmp_path), kv_store_size=size)] == ["healthy"]
