"""`profile` and `sweep`, on real workers."""

import json
import signal
import subprocess
import time

import pytest

from kvbaton import Client
from kvbaton.bench.cluster import Cluster
from kvbaton.bench.profiler import Scope, take_profile
from kvbaton.connection import Connection
from kvbaton.planner.profile import Profile
from tests.support.programs import KVBATON, run_kvbaton
from tests.support.served import Served


class SlowModel:
    """A millisecond for each prompt token, and five for each stream."""

    def __init__(self, model):
        self._model = model

    def forward(self, spans):
        time.sleep(sum(0.005 if len(span.tokens) == 1 else 0.001 * len(span.tokens) for span in spans))
        return self._model.forward(spans)


async def test_a_profile_times_one_worker_and_its_link(start_cluster, monkeypatch):
    monkeypatch.setattr("kvbaton.bench.step_timer._POINT_SECONDS", 1e-3)
    cluster = await start_cluster("prefill", "decode", "decode", placement="auto")
    cluster.workers[0].gate.model = SlowModel(cluster.workers[0].gate.model)
    async with Cluster(Connection.to(cluster.client.address, None, None)) as live:
        profile = await take_profile(live, Scope(most_prompt=128, most_streams=4, rounds=2), lambda _: None)
    assert [point.tokens for point in profile.prefill] == [1, 2, 4, 8, 16, 32, 64, 128]
    assert all(point.ms >= point.tokens for point in profile.prefill)
    assert {point.streams for point in profile.decode} >= {1, 2}
    assert all(point.ms >= 0.8 * 5 * point.streams for point in profile.decode)
    kind = Profile.model_validate_json(profile.model_dump_json()).worker_kind()
    assert profile.transfer[-1].bytes == 128 * kind.kv_bytes_per_token
    assert kind.kv_format == cluster.workers[0].record.kv_format
    assert kind.cost.seconds(64) >= 0.05


@pytest.mark.slow
def test_a_sweep_restores_the_pools_when_interrupted_and_resumes(tiny_model, tmp_path):
    with Served(tiny_model, prefill=1, decode=2) as served, Client(served.address) as client:
        address, journal = ("--address", served.address), tmp_path / "sweep-journal.json"
        done = run_kvbaton("profile", *address, "--max-prompt", 16, "--max-streams", 2, "--out", tmp_path)
        assert done.returncode == 0, done.stderr
        flags = ["sweep", *address, "--profile", tmp_path, "--out", tmp_path, "--input", 40, "--output", 3]
        flags += ["--rate", 15, "--duration", "0.5s", "--repeats", 2, "--ttft", "20s", "--tpot", "20s"]

        def roles():
            return sorted(worker["role"] for worker in client.status()["workers"])

        with subprocess.Popen([KVBATON, *map(str, flags)], stderr=subprocess.PIPE, text=True) as sweep:
            while roles().count("prefill") < 2:
                assert sweep.poll() is None, sweep.stderr.read()
                time.sleep(0.05)
            sweep.send_signal(signal.SIGINT)
            assert (sweep.wait(60), "--resume" in sweep.stderr.read()) == (130, True)
        assert (roles(), client.status()["placement"]) == (["decode", "decode", "prefill"], "auto")
        kept = json.loads(journal.read_text())["runs"]
        assert 0 < len(kept) < 6

        assert "holds an unfinished sweep" in run_kvbaton(*flags).stderr
        assert "its seed was 0, and is now 1" in run_kvbaton(*flags, "--resume", "--seed", 1).stderr
        done = run_kvbaton(*flags, "--resume", "--json")
        assert done.returncode == 0, done.stderr
        assert roles() == ["decode", "decode", "prefill"]
    found = json.loads(done.stdout)
    assert found["runs"][: len(kept)] == kept
    assert [(run["layout"], run["seed"], run["measured"]["split_share"]) for run in found["runs"]] == [
        *[("1P + 2D", 0, 1), ("2P + 1D", 0, 1), ("3 colocated", 0, 0)],
        *[("3 colocated", 1, 0), ("2P + 1D", 1, 1), ("1P + 2D", 1, 1)],
    ]
    assert {(run["measured"]["requests"], run["measured"]["cache_hit_rate"]) for run in found["runs"]} == {(10, 0)}
    assert found["verdict"][0].startswith("Cannot tell")  # every layout met the only rate
    assert all(layout["predicted_goodput_rps"] > 0 for layout in found["layouts"])
    assert (tmp_path / "sweep.html").read_text().count("<img") == 3
