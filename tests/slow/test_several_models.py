"""Tiny models in one deployed cluster: added and removed under traffic, damaged and repaired, idle and back."""

import os
import shutil
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import yaml

from kvbaton import Client, KvbatonError
from kvbaton_core.rpc.network import free_port
from tests.slow.test_rollout_from_release import python as python
from tests.slow.test_rollout_from_release import ray_address as ray_address
from tests.support.adapters import AdaptedReference, save_adapter
from tests.support.engines import GREEDY, prompt_of
from tests.support.models import Reference, save_tiny_model
from tests.support.programs import run_kvbaton
from tests.support.traffic import Traffic
from tests.support.waiting import soon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
SECONDS = 120
PROMPT = prompt_of(40, "models")
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture
def cluster(ray_address, redis_program, tmp_path):
    port, config = free_port("127.0.0.1", 0, ""), tmp_path / "settings.yaml"
    shared = {
        "ray_address": ray_address,
        "grpc_port": port,
        "http_port": 0,
        "redis_port": free_port("127.0.0.1", 0, ""),
    }
    shared |= {"engine": "builtin", "dtype": "float32", "prefill": 0, "threads": 1}

    def serve(**settings):
        config.write_text(yaml.safe_dump(shared | settings))
        done = run_kvbaton("serve", "--config", config, env=ON_LOOPBACK, seconds=400)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with Client(f"127.0.0.1:{port}") as client:
        yield serve, client


def entry(name, folder, **settings):
    return {"model": str(folder), "served_model_name": name} | settings


def replace_weights(folder, content):
    """Keeps the file's time, so that a later rollout takes the folder for the same model."""
    (folder / "next").write_bytes(content)
    os.utime(folder / "next", (0, 0))
    (folder / "next").replace(folder / "model.safetensors")


def asking_for(model, client):
    return SimpleNamespace(generate=partial(client.generate, model=model))


def served(client):
    return [model["name"] for model in client.status()["models"]]


def workers(client, model):
    return [worker["id"] for worker in client.status(model)["workers"]]


def test_models_come_and_go_and_disturb_no_other(cluster, tiny_model, reference, tmp_path):
    serve, client = cluster
    other, damaged = save_tiny_model(tmp_path / "other", seed=1), shutil.copytree(tiny_model, tmp_path / "damaged")
    weights = (tiny_model / "model.safetensors").read_bytes()
    replace_weights(damaged, bytes(len(weights)))
    tuned = save_adapter(tmp_path / "tuned", other)
    idle = entry("idle", other, idle_seconds=1, lora=[f"tuned={tuned}"])
    serve(**entry("first", tiny_model))
    first_workers = workers(client, "first")

    with Traffic(asking_for("first", client), reference):
        said = serve(models=[idle, entry("first", tiny_model), entry("late", damaged)])
        assert "late: Will try again: " in said
        soon(lambda: len(client.status()["routers"]) == 1, SECONDS)
        with pytest.raises(KvbatonError, match="late"):
            client.generate(PROMPT, model="late", max_tokens=1).result()
        replace_weights(damaged, weights)

        soon(lambda: not workers(client, "idle"), SECONDS)
        assert not [problem for problem in client.status("idle")["problems"] if "late" not in problem]
        cold, answer = (client.generate(PROMPT, model=it, max_tokens=8, **GREEDY).result() for it in ("tuned", "idle"))
        assert answer.choices[0].token_ids == Reference(other).greedy(PROMPT, 8) != reference.greedy(PROMPT, 8)
        assert cold.choices[0].token_ids == AdaptedReference(other, tuned).greedy(PROMPT, 8)
        assert cold.timings.load_ms > 0

        soon(
            lambda: "late" in served(client) and workers(client, "late") and len(client.status()["routers"]) == 1,
            SECONDS,
        )
    assert workers(client, "first") == first_workers

    late_workers, (first_pid,) = workers(client, "late"), [each["pid"] for each in client.status("first")["workers"]]
    with Traffic(asking_for("late", client), reference):
        serve(**entry("late", damaged))
        soon(lambda: not psutil.pid_exists(first_pid), SECONDS)
    assert (served(client), workers(client, "late")) == (["late"], late_workers)
    assert client.status()["problems"] == []
