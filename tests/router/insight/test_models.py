"""The status, the metrics, the doctor and the commands, with several models, adapters and embeddings."""

import asyncio
import json
import time
from collections import Counter
from dataclasses import asdict, replace

import pytest

from kvbaton import KvbatonError
from kvbaton.bench.cluster import Cluster
from kvbaton.checkup import check_cluster
from kvbaton.cli import prompt
from kvbaton.cli.watch import _screen
from kvbaton.connection import Connection
from kvbaton_core.errors import SetupError
from kvbaton_core.usage import UsageFile
from router.errors import router_full
from router.insight import history
from router.insight.counts import count_request, totals
from router.insight.diagnosis import diagnose
from router.insight.overview import Recent, overview
from router.insight.record import unpack_records
from tests.router.insight import test_diagnosis as made
from tests.router.insight.operated import NO_HURRY, announce_adapter
from tests.router.insight.test_metrics import scrape
from tests.support import in_process
from tests.support.commands import kvbaton
from tests.support.embeddings import add_embedding_worker, save_embedding_model
from tests.support.engines import GREEDY, prompt_of
from tests.support.tiers import saved, segment_files
from tests.support.waiting import eventually

SOUND = {"problems": [], "load_error": "", "router_error": ""}


class Supervisor:
    """Reports on each model, and notes what it is asked to change."""

    def __init__(self):
        self.models, self.events, self.problems, self.changes = {}, [], [], []

    def report(self):
        return {"pools": {}, "problems": self.problems, "events": self.events, "models": self.models}

    async def scale(self, *arguments):
        self.changes.append(arguments)
        yield "Done"

    drain = scale


@pytest.fixture
async def cluster(start_cluster, tiny_model, monkeypatch):
    """Serves `tiny` from both pools, and `other`, which has its own TPOT target, from one worker."""
    supervisor = Supervisor()
    monkeypatch.setattr(in_process, "Unsupervised", lambda: supervisor)
    others = {"other": (tiny_model, {"tpot": 30})}
    cluster = await start_cluster("prefill", "decode", others=others, ttft=NO_HURRY, tpot=NO_HURRY)
    await cluster.add_worker("decode", of="other")
    cluster.supervisor, cluster.ids = supervisor, {m.name: m.settings.model_id for m in cluster.dispatcher.models}
    for name, prefill in (("tiny", 1), ("other", 0)):
        supervisor.models[cluster.ids[name]] = SOUND | {"name": name, "pools": {"prefill": prefill, "decode": 1}}
    return cluster


async def ask(cluster, model, length=20):
    return await cluster.client.generate(prompt_of(length, model), model=model, max_tokens=3, **GREEDY).result()


async def printed(cluster, *words, status=0):
    return json.loads(await kvbaton(*words, "--json", at=cluster.router, status=status))


async def test_each_model_has_its_own_figures_and_the_released_metrics_are_their_sums(cluster, monkeypatch):
    monkeypatch.setattr(history, "KEPT", 2)
    await announce_adapter(cluster, "tuned")
    before = await scrape(cluster.router)
    for model, length in (("tiny", 20), ("other", 30), ("other", 31)):
        await ask(cluster, model, length)
    with pytest.raises(KvbatonError):
        await ask(cluster, "made-up")

    default, other = await printed(cluster, "status"), await printed(cluster, "status", "--model", "OTHER")
    assert [(each["model"], each["totals"]["prompt_tokens"]) for each in (default, other)] == [
        ("tiny", 20),
        ("other", 61),
    ]
    assert [worker["id"] for worker in other["workers"]] == [cluster.workers[2].id]
    assert [
        (m["name"], m["default"], m["state"], m["ready"], m["targets"]["tpot_seconds"]) for m in other["models"]
    ] == [
        ("tiny", True, "serving", {"prefill": 1, "decode": 1}, NO_HURRY),
        ("other", False, "serving", {"prefill": 0, "decode": 1}, 30),
    ]
    assert [(each["name"], len(each["workers"])) for each in other["models"][0]["adapters"]] == [("tuned", 2)]
    text = await kvbaton("status", at=cluster.router)
    assert all(word in text for word in ("tiny: serving", "other: serving", "tuned", *(w.id for w in cluster.workers)))

    for flags, models in (([], ["other"] * 2), (["--model", "tiny"], ["tiny"]), (["--model", "tuned"], [])):
        assert [record["model"] for record in await printed(cluster, "requests", *flags)] == models

    after = await scrape(cluster.router)
    expected = {
        "prompt_tokens_total": 81,
        "model_prompt_tokens_total tiny": 20,
        "model_prompt_tokens_total other": 61,
        "first_token_seconds_count": 3,
        "model_first_token_seconds_count other": 2,
        "refusals_total not_found": 1,
        "workers decode": 2,
        "model_workers other decode": 1,
        "model_state other serving": 1,
        f"model_worker_info other {cluster.workers[2].id}": 1,
        "adapter_requests_total tuned tiny": 0,
    }
    assert {name: after[name] for name in expected} == expected
    assert after.keys() == before.keys()


async def test_an_access_line_has_the_listed_name_of_its_model_and_no_other(cluster, caplog):
    caplog.set_level("INFO", "kvbaton.access")
    await ask(cluster, "OTHER")
    with pytest.raises(KvbatonError):
        await ask(cluster, "made-up")

    def models():
        return [record.fields.get("model") for record in caplog.records if record.name == "kvbaton.access"]

    await eventually(lambda: len(models()) == 2)
    assert set(models()) == {"other", None}


async def test_the_doctor_blames_only_the_model_in_trouble(cluster):
    for model in ("tiny", "other"):
        await ask(cluster, model)
    for _ in range(20):
        cluster.dispatcher.history.note_refusal(router_full("overloaded", "OVERLOADED"), model="other")
    trouble, calm = (await printed(cluster, "doctor"))["findings"]
    assert [(each["model"], each["name"]) for each in (trouble, calm)] == [
        ("other", "prefill_queue"),
        ("tiny", "healthy"),
    ]
    assert "`kvbaton scale --decode 2 --model other`" in trouble["advice"]
    slow = [made.record(0, predicted_ms=10**7)]
    assert "--tpot. A flag is for every model" in diagnose(await cluster.client.status("other"), slow)[0].advice

    cluster.supervisor.problems = ["a key file was not reloaded"]
    cluster.supervisor.events = [
        {"time": "2100-01-01T00:00:00+00:00", "text": "w9 died", "model": cluster.ids["other"]}
    ]
    cluster.supervisor.models[cluster.ids["other"]] |= {
        "pools": {"prefill": 0, "decode": 2},
        "problems": ["it is short"],
    }
    short = (await printed(cluster, "doctor", status=1))["findings"][0]
    assert (short["name"], "`kvbaton status --watch --model other`" in short["advice"]) == ("workers_missing", True)
    alone = json.dumps(await printed(cluster, "doctor", "--model", "tiny"))
    assert [words in alone for words in ("a key file", "it is short", "w9")] == [True, False, False]
    text = await kvbaton("status", at=cluster.router)
    assert text.splitlines()[-2:] == ["a key file was not reloaded", "other: it is short"]


async def test_a_first_model_that_did_not_load_is_shown_and_harms_no_others_figures(start_cluster, monkeypatch):
    supervisor = Supervisor()
    monkeypatch.setattr(in_process, "Unsupervised", lambda: supervisor)
    cluster = await start_cluster("decode", ttft=NO_HURRY, tpot=NO_HURRY)
    whole = SOUND | {"pools": {"prefill": 0, "decode": 1}}
    supervisor.models = {
        "big": whole | {"name": "big", "load_error": "its weights are damaged"},
        "odd": whole | {"name": "odd", "router_error": "the router r1 cannot serve it: no tokenizer"},
        "late": whole | {"name": "late", "problems": ["the decode pool has 0 of 1 workers"]},
        cluster.settings.model_id: whole | {"name": "tiny"},
    }
    catalog = cluster.dispatcher.catalog
    catalog.missing, catalog.missing_defaults = {"big": "big is not loaded"}, {"generate": "big is not loaded"}
    await ask(cluster, "tiny")
    for name in ("", "big"):
        with pytest.raises(KvbatonError, match="big is not loaded"):
            await ask(cluster, name)

    text = await kvbaton("status", at=cluster.router)
    assert all(words in text for words in ("tiny: serving", "big is not served: its weights", "no tokenizer", "late"))
    assert [each["default"] for each in (await cluster.client.status())["models"]] == [False]
    counted = await scrape(cluster.router)
    assert [counted[f"model_state {each}"] for each in ("big down", "odd down", "late starting")] == [1, 1, 1]
    findings = (await printed(cluster, "doctor", status=1))["findings"]
    assert [(each["model"], each["name"]) for each in findings] == [
        *((name, "not_serving") for name in ("big", "odd", "late")),
        ("tiny", "problem"),
    ]
    assert [each["name"] for each in (await printed(cluster, "doctor", "--model", "tiny"))["findings"]] == ["problem"]
    with pytest.raises(KvbatonError, match="choose one with --model"):
        await kvbaton("scale", "--decode", 2, at=cluster.router)
    catalog.missing_defaults = {}


async def test_an_only_model_is_not_given_the_requests_of_the_one_before_it(start_cluster, tmp_path):
    cluster = await start_cluster("decode", ttft=NO_HURRY, tpot=NO_HURRY)
    await ask(cluster, "tiny", 30)
    failed = replace(made.record(0), arrived_at=time.time(), model="former", outcome="failed", error="internal")
    cluster.dispatcher.history.note_end(failed, "")
    assert [len(await printed(cluster, "requests", *flags)) for flags in ([], ["--model", "tiny"])] == [2, 1]
    assert [each["name"] for each in (await printed(cluster, "doctor"))["findings"]] == ["healthy"]
    for flags in ([], ["--model", "tiny"]):
        await kvbaton("requests", "--export", tmp_path / "trace", *flags, at=cluster.router)
        assert json.loads((tmp_path / "trace").read_text())["input_tokens"] == 30


async def test_each_models_usage_and_files_are_its_own(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster.dispatcher.usage.store = UsageFile(tmp_path / "usage.sqlite")
    for model, length in (("tiny", 20), ("other", 30)):
        await ask(cluster, model, length)
    for name, expected in (("other", [30]), ("OTHER:latest", [30]), ("made-up", [])):
        assert [row["prompt_tokens"] for row in (await printed(cluster, "usage", "--model", name))["rows"]] == expected
    with pytest.raises(KvbatonError, match="choose one with --model: other, tiny"):
        await kvbaton("requests", "--export", "trace", at=cluster.router)

    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{number},{number % 2}\n" for number in range(24)))
    for model in ("tiny", "other"):
        await kvbaton("calibrate", "rows.csv", "-q", "Odd?", "--model", model, at=cluster.router)
        with pytest.raises(SetupError, match=f"no sweep to resume in kvbaton-results/sweep-{model}|two workers"):
            await kvbaton("sweep", "--resume", "--model", model, at=cluster.router)
    saved_for = [json.loads(path.read_text())["model"] for path in tmp_path.glob("*/calibrate/*.calibration.json")]
    assert sorted(saved_for) == ["other", "tiny"]
    assert sorted(path.name for path in tmp_path.glob("*/sweep*")) == ["sweep-other", "sweep-tiny"]


async def test_a_change_needs_its_model_and_pins_that_one_alone(cluster, tmp_path, monkeypatch):
    await announce_adapter(cluster, "tuned")
    own = cluster.workers[2].id
    for words, cause in (
        (["scale", "--decode", 2], "choose one with --model: tiny, other"),
        (["profile", "--out", tmp_path], "choose one with --model: tiny, other"),
        (["sweep", "--out", tmp_path, "--model", "tuned"], "tuned is an adapter.* --model tiny"),
        (["scale", "--decode", 2, "--model", "tuned"], "tuned is an adapter.* --model tiny"),
        (["scale", "--decode", 2, "--model", "made-up"], "made-up"),
        (["status", "--model", "\udcff"], "tiny"),
        (["drain", own, "--model", "tiny"], "no worker .* of tiny"),
    ):
        with pytest.raises((KvbatonError, SetupError), match=cause):
            await kvbaton(*words, at=cluster.router)
    await kvbaton("scale", "--decode", 2, "--model", "other", at=cluster.router)
    await kvbaton("drain", own, at=cluster.router)
    assert cluster.supervisor.changes == [(None, 2, None, cluster.ids["other"]), (own, True)]

    connection = Connection.to(cluster.client.address, None, None)
    async with Cluster(connection, "tiny") as tiny, Cluster(connection, "other") as other, other.pinned("colocated"):
        await other.let_roles_move(3, print)
        assert cluster.supervisor.changes[-1] == (None, None, 3, cluster.ids["other"])
        assert (await tiny.generate([1, 2, 3], 2)).split
        async with tiny.pinned("colocated"):
            assert not (await tiny.generate([4, 5, 6], 2)).split

    monkeypatch.setattr(prompt, "_pipe_is_ready", lambda: False)  # the runner's standard input is no file
    decision = await printed(cluster, "decide", "Hello", "--question", "Is it polite?", "--model", "other")
    assert decision["model"] == "other"
    before = (await cluster.client.status("other"))["totals"]["requests"]
    await kvbaton("chat", "Hello", "--model", "other", "--max-tokens", 2, at=cluster.router)
    await printed(cluster, "bench", "--model", "other", "--requests", 1, "--input", 8, "--output", 2)
    assert (await cluster.client.status("other"))["totals"]["requests"] == before + 2


async def test_a_measurement_first_loads_an_idle_model(start_cluster, monkeypatch):
    report = {"pools": {"prefill": 0, "decode": 1}, "problems": [], "events": []}
    monkeypatch.setattr(in_process.Unsupervised, "report", lambda _: report)
    cluster = await start_cluster(idle_seconds=60)
    async with Cluster(Connection.to(cluster.client.address, None, None)) as live:
        described = asyncio.create_task(live.describe())
        await eventually(lambda: cluster.dispatcher.model.state == "loading")
        await cluster.add_worker("decode")
        assert (await described)["pools"] == report["pools"]
    (record,) = await printed(cluster, "requests")
    assert "the model had no workers" in await kvbaton("requests", record["id"], at=cluster.router)
    assert (await scrape(cluster.router))["model_load_seconds_count tiny"] == 1


async def test_cache_clear_reaches_every_models_store_and_names_one_that_it_cannot(start_cluster, tiny_model, tmp_path):
    stores = {name: str(tmp_path / name) for name in ("other", "idle")}
    others = {name: (tiny_model, {"kv_store": store, "idle_seconds": 60}) for name, store in stores.items()}
    cluster = await start_cluster(others=others)
    await cluster.add_worker("decode", of="other")
    await ask(cluster, "other", 200)
    await saved(cluster)
    assert segment_files(tmp_path / "other")
    with pytest.raises(KvbatonError, match=f"store of idle was not cleared.* --kv-store {stores['idle']}"):
        await kvbaton("cache", "clear", at=cluster.router)
    assert not segment_files(tmp_path / "other")
    assert "idle: idle" in await kvbaton("status", at=cluster.router)


@pytest.mark.slow
async def test_an_embedding_model_is_shown_and_judged_with_no_kv(start_cluster, tmp_path):
    others = {"vectors": (save_embedding_model(tmp_path), {"task": "embed", "placement": "colocated"})}
    cluster = await start_cluster("decode", others=others, ttft=NO_HURRY)
    await add_embedding_worker(cluster, of="vectors")
    await cluster.client.embed(["one", "three"])

    assert "requests: 1 finished, with 12 tokens" in await kvbaton("status", at=cluster.router)
    findings = (await printed(cluster, "doctor"))["findings"]
    assert [(each["model"], each["name"]) for each in findings] == [("tiny", "no_requests"), ("vectors", "healthy")]
    counted = await scrape(cluster.router)
    names = ("model_embedded_inputs_total vectors", "prompt_tokens_total", "first_token_seconds_count")
    assert [counted[name] for name in names] == [2, 0, 0]
    status = await cluster.client.status("vectors")
    recent = Recent(unpack_records(await cluster.dispatcher.history.recent("", 10, "vectors")))
    assert "Healthy" in "".join(map(str, _screen(status, overview(status, recent), blocks=False)))
    (record,) = recent.records
    assert "12 tokens in 2 inputs" in await kvbaton("requests", record.id, at=cluster.router)
    with pytest.raises(KvbatonError, match="a trace is of generation"):
        await kvbaton("requests", "--export", tmp_path / "trace", at=cluster.router)
    with pytest.raises(SetupError, match="vectors makes embeddings"):
        await kvbaton("profile", "--model", "vectors", "--out", tmp_path, at=cluster.router)


def test_a_wait_for_a_load_is_no_queue_and_no_overload():
    waited = [made.record(0, queue_ms=30_050, load_ms=30_000) for _ in range(20)]
    assert list(waited[0].phases_ms.items())[:2] == [("load", 30_000), ("queue", 50)]
    assert [each.name for each in diagnose(made.status(), [*waited, made.record(40)])] == ["healthy", "load_time"]
    broken = [replace(each, outcome="failed", error="unavailable") for each in waited]
    assert diagnose(made.status(), broken)[0].name == "failures"


@pytest.mark.parametrize(("state", "wanted"), [("idle", 0), ("loading", 1)])
def test_a_model_that_was_idle_lacks_no_workers(state, wanted):
    router = made.status()["routers"][0] | {"grpc": "", "http": ""}
    status = made.status() | {"state": state, "workers": [], "pools": {"prefill": wanted, "decode": wanted}}
    status |= {"routers": [router], "problems": [], "totals": {}}
    findings = diagnose(status, [made.record(0, placement="split")])
    assert [each.name for each in findings] == ["healthy", state]
    assert {each.grade for each in (*findings, *check_cluster(status))} == {"ok", "note"}


def test_embeddings_and_adapters_are_counted_apart():
    generation, mixed = Counter(), Counter()
    for counts in (generation, mixed):
        count_request(counts, replace(made.record(0), adapter="tuned"))
    count_request(mixed, replace(made.record(0, prompt_n=700, predicted_n=0), task="embed", choices=5))
    assert {key for key in mixed - generation if "embed" not in key} == {"requests|ok"}
    assert totals(mixed) == totals(generation)
    assert [totals(mixed, "embed")[name] for name in ("requests", "prompt_tokens")] == [1, 700]
    assert (mixed["embedded_inputs|"], mixed["adapter_generated_tokens|tuned"]) == (5, 11)


def test_a_record_of_an_earlier_release_opens():
    stored = {name: value for name, value in asdict(made.record(0)).items() if name not in ("model", "adapter", "task")}
    del stored["timings"]["load_ms"]
    (record,) = unpack_records([json.dumps(stored | {"timings": stored["timings"] | {"priority": "normal"}})])
    assert (record.version, record.model, record.adapter, record.was_answered) == (1, "", "", True)
