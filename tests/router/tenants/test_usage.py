"""Usage by tenant: how it is counted and kept, and `kvbaton usage`."""

import asyncio
import csv
import io
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from kvbaton import KvbatonError
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.memory import MemoryRegistry
from kvbaton_core.results import Usage
from kvbaton_core.usage import COUNTS, UsageFile, usage_path
from router.lifecycle.resume import AnswerLedger
from router.lifecycle.usage import UsageMeter
from tests.router.tenants.conftest import QUESTIONS
from tests.support.commands import kvbaton
from tests.support.waiting import eventually


async def report(site):
    await site.has_open(0)
    await site.routers[1].dispatcher.usage.close()
    return await kvbaton("usage", "--json", at=site.routers[0])


def hour(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp())


async def test_usage_is_the_sum_of_what_clients_were_told(start_site, monkeypatch):
    site = await start_site(("prefill", "decode"))
    told = [(await site.generate(100, router, n=3).result()).usage for router in (0, 1)]
    told.append((await site.clients[1].decide("It rains.", QUESTIONS)).usage)
    batch = (await site.post("/v1/completions")).json()["usage"]
    told.append(Usage(batch["prompt_tokens"], batch["completion_tokens"], 0, 0))
    assert (await site.post("/v1/completions", temperature=-1)).status_code == 400
    await site.post("/v1/messages", key="own-key")

    decode = site.cluster.workers[1]
    decode.gate.allow(4)
    async with site.generate(10, max_tokens=50) as cancelled:
        chunks = aiter(cancelled)
        for _ in range(5):
            await anext(chunks)
    told.append(Usage(10, 5, 0, 0))
    await site.has_open(0)
    decode.gate.allow(4)
    recovered = asyncio.create_task(site.generate(12, max_tokens=30).result())
    await eventually(lambda: decode.gate.waiting and site.cluster.dispatcher.active_requests)
    await eventually(lambda: any(outbox.uncharged_tokens for _, outbox, _ in site.cluster.dispatcher._open.values()))
    await decode.stop()
    assert (await recovered).timings.migrations == 1
    told.append((await recovered).usage)

    text = await report(site)
    own, sales = json.loads(text)["rows"]
    sums = [sum(getattr(each, f"{name}_tokens") for each in told) for name in ("prompt", "cached", "completion")]
    assert (sales["tenant"], sales["model"], [sales[name] for name in COUNTS]) == ("sales", "tiny", [len(told), *sums])
    assert sales["cached_tokens"] > 0
    assert (own["tenant"][:4], own["requests"], "own-key" in text) == ("key:", 1, False)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another cluster's")
    monkeypatch.setenv("KVBATON_API_KEY", "sales-key")
    with pytest.raises(KvbatonError, match="needs the cluster secret"):
        await report(site)


async def test_a_router_that_stops_saves_its_open_requests(site, tmp_path):
    site.gate.allow(3)
    router, body = site.routers[1], {"prompt": [5] * 9, "max_tokens": 50, "ignore_eos": True, "stream": True}
    async with site.http.stream(
        "POST", site.url("/v1/completions", 1), json=body, headers={"x-api-key": "odd-key"}
    ) as reply:
        await eventually(lambda: any(outbox.uncharged_tokens == 3 for _, outbox, _ in router.dispatcher._open.values()))
        await router.stop()
        assert b"the router has stopped" in await reply.aread()
    (row,) = await UsageFile(tmp_path / "usage.sqlite").read(0, 2**40, 3600)
    assert row[1:] == ("=cmd()", "tiny", 1, 9, 0, 3)


async def test_a_batch_whose_reply_is_lost_is_added_once_and_none_is_dropped(tmp_path):
    class Unreliable(UsageFile):
        faults = ["reply lost", "down", "reply lost"]  # noqa: RUF012

        async def add(self, *batch):
            fault = self.faults.pop() if self.faults else None
            if fault != "down":
                await super().add(*batch)
            if fault:
                raise SetupError(fault)

    meter = UsageMeter("tiny", AnswerLedger(MemoryRegistry()))
    meter.store = Unreliable(tmp_path / "usage.sqlite")
    for _ in range(3):
        meter.note("", 1, Usage(10, 2, 4, 12))
        with pytest.raises(SetupError, match="usage cannot be saved"):
            await meter.read(0, 2**40, 2**40)
    assert (await meter.read(0, 2**40, 2**40), meter.problem) == ([(0, "anonymous", "tiny", 3, 30, 12, 6)], "")


async def test_periods_and_formats(tmp_path):
    path, names = tmp_path / "usage.sqlite", ["=cmd()", "007", 'a, "b"\x1b[2J']
    times = ["2026-02-28T23", "2026-03-01T00", "2026-03-01T05", "2026-03-31T23", "2026-04-01T00"]
    await UsageFile(path).add("a", 1, [(hour(time), "sales", "m", 1, 1000, 400, 20) for time in times])
    await UsageFile(path).add("b", 1, [(hour("2025-01-01"), name, "m", 1, 2, 0, 3) for name in names])

    async def requests_by(*flags):
        rows = json.loads(await kvbaton("usage", "--usage-file", path, "--json", "--tenant", "sales", *flags))["rows"]
        return {row["period"]: row["requests"] for row in rows}

    march = "--since", "2026-03", "--until", "2026-04"
    assert await requests_by(*march) == {"total": 3}
    assert await requests_by(*march, "--by", "day") == {"2026-03-01": 2, "2026-03-31": 1}
    assert await requests_by("--until", "2027-01", "--by", "month") == {"2026-02": 1, "2026-03": 3, "2026-04": 1}
    in_paris = "--since", "2026-03-01T00+01:00", "--until", "2026-03-01T01+01:00"
    assert await requests_by(*in_paris, "--by", "hour") == {"2026-02-28T23:00Z": 1}
    rows = csv.DictReader(io.StringIO(await kvbaton("usage", "--usage-file", path, "--csv", "--until", "2026-01")))
    assert [row["tenant"] for row in rows] == ["'007", "'=cmd()", 'a, "b"[2J']
    table = await kvbaton("usage", "--usage-file", path, "--until", "2027-01")
    assert (table.split()[-5:], "\x1b" in table) == (["total", "8", "5,006", "2,000", "109"], False)
    for flags, problem in [
        (["--since", "March"], "should be like 2026-03"),
        (["--since", "9" * 30 + "d"], "should be like 2026-03"),
        (["--since", "2026-03-01T00:30"], "a whole hour"),
        (["--since", "1d", "--until", "2d"], "should be after --since"),
        (["--json", "--csv"], "not both"),
    ]:
        with pytest.raises(KvbatonError, match=problem):
            await kvbaton("usage", "--usage-file", path, *flags)


def test_a_file_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "text").write_text("notes " * 100)
    UsageFile(tmp_path / "later").prepare()
    for name, statement in [("foreign", "CREATE TABLE notes (text)"), ("later", "PRAGMA user_version = 2")]:
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute(statement)
    for name, problem in [("text", "not a database"), ("foreign", "another program's"), ("later", "version 2")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(SetupError, match=f"cannot use usage_file .*{problem}"):
            UsageFile(tmp_path / name).prepare()
        assert (tmp_path / name).read_bytes() == before


def test_clusters_with_no_name_share_a_file():
    assert usage_path(None, "local-0123abcd") == usage_path(None, "local-ffffffff") != usage_path(None, "default")


async def test_a_prompt_is_counted_once_any_of_its_log_probabilities_is_sent(site):
    site.gate.allow(2)
    body = {"prompt": [5] * 400, "echo": True, "logprobs": 1, "max_tokens": 0, "stream": True}
    headers = {"x-api-key": "sales-key"}
    async with site.http.stream("POST", site.url("/v1/completions"), json=body, headers=headers) as reply:
        assert "token_logprobs" in await anext(reply.aiter_lines())
    await site.has_open(0)
    site.gate.allow()
    ((_, tenant, _, *counts),) = await site.routers[0].dispatcher.usage.read(0, 2**40, 2**40)
    assert (tenant, counts) == ("sales", [1, 400, 0, 0])
