"""`/metrics`, and the dashboard's queries against it."""

import json
import re

import httpx
import promql_parser
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvbaton import KvbatonError
from kvbaton_core.registry.interface import RegistryError
from tests.router.insight.operated import announce_adapter
from tests.support.checkout import ROOT
from tests.support.engines import GREEDY, prompt_of


async def get(router, **headers):
    async with httpx.AsyncClient(trust_env=False) as http:
        return await http.get(f"http://{router.record.http}/metrics", headers=headers)


async def samples(router):
    return [each for family in text_string_to_metric_families((await get(router)).text) for each in family.samples]


async def scrape(router):
    found = await samples(router)
    return {" ".join([each.name.removeprefix("kvbaton_"), *each.labels.values()]): each.value for each in found}


async def test_every_router_counts_the_whole_cluster_in_series_that_traffic_does_not_add_to(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    other = await cluster.add_router()
    before = await scrape(other)
    answers = [
        (await client.generate(prompt_of(100, 0), max_tokens=5, **GREEDY).result()).timings
        for client in (cluster.client, cluster.client_with(router=other))
    ]
    with pytest.raises(KvbatonError):
        await cluster.client.generate("Hi", model="another").result()
    await scrape(cluster.router)  # which shares its counts
    after = await scrape(other)

    assert after.keys() == before.keys()
    assert not [name for name in after if "tier" in name or "restore" in name]
    assert after == await scrape(cluster.router)
    expected = {
        "requests_total ok": 2,
        "refusals_total not_found": 1,
        "placements_total split setting": 2,
        "cache_hits_total": 1,
        "prompt_tokens_total": 200,
        "cached_tokens_total": answers[1].cache_n,
        "generated_tokens_total": 10,
        "transferred_bytes_total": sum(timings.transfer_bytes for timings in answers),
        "workers decode": 1,
        **{f"phase_seconds_count {phase}": 2 for phase in ("queue", "prefill", "transfer", "decode")},
    }
    assert {name: after[name] for name in expected} == expected
    assert after["first_token_seconds_sum"] == pytest.approx(sum(t.ttft_ms for t in answers) / 1000, abs=1e-5)
    for bound in (0.001, 0.01, 0.1, 1.0):
        assert after[f"first_token_seconds_bucket {bound}"] == sum(t.ttft_ms <= bound * 1000 for t in answers)


async def test_a_move_is_counted_with_the_work_that_it_lost(start_cluster):
    cluster = await start_cluster("decode")
    cluster.workers[0].gate.allow(3)
    stream = cluster.client.generate(prompt_of(40, 0), max_tokens=20, **GREEDY)
    await anext(stream)
    await cluster.add_worker("decode")
    await cluster.workers.pop(0).stop()
    timings, counted = (await stream.result()).timings, await scrape(cluster.router)
    assert (counted["migrations_total"], counted["recomputed_tokens_total"]) == (1, timings.recomputed_n)
    assert timings.recomputed_n > 0


async def test_it_needs_a_key_and_outlives_the_registry(start_cluster, monkeypatch):
    cluster = await start_cluster("decode", api_key=["key-of-ann"])
    assert (await get(cluster.router)).status_code == 401

    async def unreachable():
        raise RegistryError

    monkeypatch.setattr(cluster.registry, "counts", unreachable)
    text = (await get(cluster.router, authorization="Bearer key-of-ann")).text
    assert "kvbaton_registry_up 0.0" in text
    assert "kvbaton_worker_kv_pages_held{" in text
    assert "kvbaton_requests_total" not in text  # a 0 would pass for a restart, and its end for a burst


def nodes(expression):
    yield expression
    children = [getattr(expression, name, None) for name in ("expr", "lhs", "rhs", "vector_selector")]
    for child in [*filter(None, children), *getattr(expression, "args", ())]:
        yield from nodes(child)


async def test_the_dashboard_and_the_docs_name_metrics_and_labels_that_exist(start_cluster, tiny_model, tmp_path):
    cluster = await start_cluster("prefill", "decode", kv_store=str(tmp_path), others={"other": tiny_model})
    await announce_adapter(cluster, "tuned")
    labels = {sample.name: {"job", *sample.labels} for sample in await samples(cluster.router)}
    dashboard = json.loads((ROOT / "deploy" / "grafana.json").read_text())
    panels = [panel for each in dashboard["panels"] for panel in each.get("panels", [each])]  # a row holds others
    targets = [target for panel in panels for target in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        parts = list(nodes(promql_parser.parse(target["expr"].replace("$__rate_interval", "1m"))))
        selectors = [part for part in parts if isinstance(part, promql_parser.VectorSelector)]
        known = labels[selectors[-1].name]
        groups = [part.modifier for part in parts if isinstance(part, promql_parser.AggregateExpr) and part.modifier]
        grouped = {label for group in groups for label in group.labels}
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= grouped <= known, target
        for selector in selectors:
            assert {matcher.name for matcher in selector.matchers.matchers} <= labels[selector.name]
            assert selector.name.endswith(("_total", "_bucket")) or f"rate({selector.name}" not in target["expr"]

    manual = (ROOT / "docs" / "observability.md").read_text()
    for name in labels:
        bare = re.sub("^kvbaton_|_(bucket|count|sum)$", "", name)
        assert f"`{bare}`" in manual or f"kvbaton_{name.removeprefix('kvbaton_model_')}" in labels
