"""`kvbaton cache clear`, and the tiers in the operator's views."""

import json
import secrets
import shutil

import pytest

from kvbaton import KvbatonError
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.page_files import DiskError
from kvbaton_core.tiers.folder import HOST_MEMORY, host_path
from tests.router.insight.test_metrics import get
from tests.support.commands import kvbaton
from tests.support.engines import GREEDY, prompt_of
from tests.support.models import save_tiny_model
from tests.support.tiers import saved, segment_files, size_of
from tests.support.waiting import eventually

KEYS = {"sales": ["key-of-ann"], "idle": ["key-of-cy"], "": ["key-of-bob"]}


@pytest.fixture
def name():
    yield (name := f"test-{secrets.token_hex(4)}")
    shutil.rmtree(host_path(name), ignore_errors=True)


@pytest.fixture
async def cluster(name, start_cluster, tmp_path):
    """Has the KV of two tenants in its store, and in host memory where there is one."""
    host = {"kv_host_cache": "20MB"} if HOST_MEMORY.is_dir() else {}
    cluster = await start_cluster("prefill", "decode", cluster=name, api_key=KEYS, kv_store=str(tmp_path), **host)
    for key in ("key-of-ann", "key-of-bob"):
        await ask(cluster.client_with(key))
    await saved(cluster)
    return cluster


async def ask(client):
    return await client.generate(prompt_of(200, 0), max_tokens=2, **GREEDY).result()


def tenants_in(folder):
    return len({path.parent for path in segment_files(folder)})


async def refusal(*arguments, at=None):
    with pytest.raises((KvbatonError, SetupError)) as raised:
        await kvbaton("cache", "clear", *arguments, at=at)
    return str(raised.value)


async def test_a_cluster_is_cleared_for_one_tenant_or_whole(cluster, name, tmp_path, monkeypatch):
    router, tiers = cluster.router, len(cluster.workers[0].cache.tiers)
    assert "no such tenant" in await refusal("--tenant", "sails", at=router)
    assert "no such tenant" in await refusal("--tenant-key", "key-of-nobody", at=router)
    assert "give --tenant sales" in await refusal("--tenant-key", "key-of-ann", at=router)
    assert "should not be empty" in await refusal("--tenant", "", at=router)
    with monkeypatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "another cluster's")
        patch.setenv("KVBATON_API_KEY", "key-of-ann")
        assert "needs the cluster secret" in await refusal(at=router)
    assert (await kvbaton("cache", "clear", "--tenant", "idle", at=router)).count("Removed 0 B") == tiers
    assert tenants_in(tmp_path) == 2

    half = f"Removed {size_of(tmp_path) / 2e3:.1f} kB from the store tier"
    assert half in await kvbaton("cache", "clear", "--tenant", "sales", at=router)
    assert (tenants_in(tmp_path), tenants_in(host_path(name))) == (1, tiers - 1)
    printed = await kvbaton("cache", "clear", at=router)
    assert (half in printed, printed.count("Removed")) == (True, tiers)
    assert segment_files(tmp_path) == segment_files(host_path(name)) == []


async def test_one_model_is_cleared_and_the_others_keep_their_kv(start_cluster, tmp_path):
    store, others = tmp_path / "store", {"other": save_tiny_model(tmp_path / "other", seed=1)}
    cluster = await start_cluster("decode", others=others, kv_store=str(store))
    await ask(cluster.client)
    await saved(cluster)
    kept = segment_files(store)
    await cluster.add_worker("decode", of="other")
    await cluster.client.generate(prompt_of(200, 0), model="other", max_tokens=2, **GREEDY).result()
    await saved(cluster)
    for flags, cause in (([""], "empty"), (["made-up"], "made-up"), (["other", "--kv-store", store], "the cluster")):
        assert cause in await refusal("--model", *flags, at=cluster.router)
    assert set(segment_files(store)) > set(kept) > set()
    await kvbaton("cache", "clear", "--model", "other", at=cluster.router)
    assert set(segment_files(store)) == set(kept)


async def test_another_worker_is_tried_and_a_tier_that_is_left_is_an_error(cluster, tmp_path, monkeypatch):
    async def fail(*_):
        raise DiskError("it is read-only")

    workers = {worker.id: worker for worker in cluster.workers}
    first, second = (workers[id_].cache.tiers[-1] for id_ in cluster.dispatcher.model.directory.workers)
    monkeypatch.setattr(first, "clear", fail)
    await kvbaton("cache", "clear", "--tenant-key", "key-of-bob", at=cluster.router)
    assert tenants_in(tmp_path) == 1
    monkeypatch.setattr(second, "clear", fail)
    message = await refusal(at=cluster.router)
    assert all(words in message for words in ("the store tier on", "was not cleared", "it is read-only"))


async def test_a_folder_is_cleared_with_no_cluster(cluster, tmp_path):
    others = [tmp_path / "notes.kv", segment_files(tmp_path)[0].with_name("notes.txt")]
    for path in others:
        path.touch()
    assert "No such file" in await refusal("--kv-store", tmp_path / "missing")
    assert "Not a directory" in await refusal("--kv-store", others[0])
    assert "is no KV store" in await refusal("--kv-store", tmp_path.parent)
    assert "the folder above it" in await refusal("--kv-store", tmp_path / "kvbaton-kv-1")
    assert "Removed nothing" in await kvbaton("cache", "clear", "--kv-store", tmp_path, "--tenant", "sails")
    await kvbaton("cache", "clear", "--kv-store", tmp_path, "--tenant-key", "key-of-bob")
    assert tenants_in(tmp_path) == 1
    assert f"kB from {tmp_path}" in await kvbaton("cache", "clear", "--kv-store", tmp_path)
    assert (segment_files(tmp_path), all(path.exists() for path in others)) == ([], True)


async def test_every_view_shows_what_came_from_a_tier(cluster, start_cluster, tmp_path):
    later = await start_cluster("decode", api_key=KEYS, kv_store=str(tmp_path), kv_store_size="5MB")
    answer = await ask(later.client)
    await saved(later)
    status = await later.client.status()
    (tier,) = status["tiers"]
    expected = {"kind": "store", "limit_bytes": 5_000_000, "used_bytes": size_of(tmp_path), "tokens_restored": 192}
    assert {name: tier[name] for name in expected} == expected
    assert [status["totals"][f"restored_{kind}tokens"] for kind in ("", "host_", "store_")] == [192, 0, 192]
    assert "96% of prompt tokens were cached (96% from the store)" in await kvbaton("status", at=later.router)
    assert "(192 from the store)" in await kvbaton("requests", answer.request_id, at=later.router)
    scraped = (await get(later.router, authorization="Bearer key-of-bob")).text
    assert 'kvbaton_restored_tokens_total{tier="store"} 192.0' in scraped
    assert [len(each["workers"]) for each in (await cluster.client.status())["tiers"]] in ([2], [2, 2])


async def test_a_store_that_cannot_be_opened_is_a_problem_and_is_not_cleared(start_cluster, tmp_path):
    (tmp_path / "file").touch()
    cluster = await start_cluster("decode", kv_store=str(tmp_path / "file"))

    async def is_shown():
        return "the store tier on" in "".join((await cluster.client.status())["problems"])

    await eventually(is_shown)
    findings = json.loads(await kvbaton("doctor", "--json", at=cluster.router))["findings"]
    assert [finding["name"] for finding in findings] == ["no_requests", "tier_failing"]
    assert "cannot be written" in await refusal(at=cluster.router)


async def test_with_no_tier(start_cluster):
    cluster = await start_cluster("decode")
    await ask(cluster.client)
    assert "no worker of this cluster has a KV tier" in await refusal(at=cluster.router)
    printed = "".join([await kvbaton(command, at=cluster.router) for command in ("status", "requests", "doctor")])
    assert ("tier" in printed, "restored" in printed) == (False, False)
