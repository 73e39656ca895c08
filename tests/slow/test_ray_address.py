"""`kvbaton serve --ray-address`, rollouts and `kvbaton stop`. The Ray is borrowed from another `kvbaton serve`."""

import json
import os
import re
import secrets
import shutil

import pytest

from kvbaton import Client
from kvbaton_core.rpc.network import free_port
from kvbaton_core.tiers.folder import HOST_MEMORY, host_path
from tests.support.engines import GREEDY, prompt_of
from tests.support.programs import run_kvbaton
from tests.support.served import Served
from tests.support.traffic import Traffic
from tests.support.waiting import soon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
HAS_HOST_TIER = HOST_MEMORY.is_dir()
KEY = "the-only-key-of-this-cluster"


class Guest:
    def __init__(self, owner):
        self.owner = owner
        self.is_deployed = False
        self.address = f"127.0.0.1:{free_port('127.0.0.1', 0, '')}"
        owner.wait_for("is ready")
        self.owners_processes = self.actors()
        commands = " ".join(" ".join(process.cmdline()) for process in owner.descendants())
        self._ray = re.search(r"--gcs-address=(\S+)", commands)[1]
        settings = {"grpc_port": self.address.partition(":")[2], "http_port": 0, "api_key": KEY}
        settings |= {
            "placement": "split",
            "engine": "builtin",
            "dtype": "float32",
            "redis_port": free_port("127.0.0.1", 0, ""),
        }
        settings |= {"cluster": f"guest-{secrets.token_hex(4)}"} | ({"kv_host_cache": "20MB"} if HAS_HOST_TIER else {})
        self.host_tier = host_path(settings["cluster"])
        self._env = {f"KVBATON_{name.upper()}": str(value) for name, value in settings.items()}
        self._env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # all on loopback

    def run(self, *arguments, **env):
        done = run_kvbaton(*arguments, "--ray-address", self._ray, env=self._env | env, seconds=400)
        if done.returncode == 0:
            self.is_deployed = arguments[0] == "serve"
        return done

    def actors(self):
        return {process for process in self.owner.descendants() if re.match("ray::|redis-|valkey-", process.name())}


@pytest.fixture(scope="module")
def guest(tiny_model, redis_program):
    with Served(tiny_model, prefill=0) as owner:
        yield Guest(owner)


@pytest.fixture
def deployed(guest, tiny_model):
    if not guest.is_deployed:
        assert guest.run("serve", "--model", tiny_model).returncode == 0


@pytest.fixture
def client(guest, deployed):
    with Client(guest.address, api_key=KEY) as client:
        yield client


def ids(client):
    status = client.status()
    return {each["id"] for each in status["routers"] + status["workers"] if each["state"] == "ready"}


def test_the_cluster_outlives_the_command(guest, tiny_model, reference):
    if guest.is_deployed:
        assert guest.run("stop").returncode == 0
    done = guest.run("serve", "--model", tiny_model)
    assert (done.returncode, f"gRPC       {guest.address}" in done.stdout) == (0, True), done.stderr
    prompt = prompt_of(100, "guest")
    with Client(guest.address, api_key=KEY) as client:
        answer = client.generate(prompt, max_tokens=8, **GREEDY).result()
    assert (answer.choices[0].token_ids, answer.timings.placement) == (reference.greedy(prompt, 8), "split")


def test_a_rollout_does_not_wait_for_ever_on_a_frozen_supervisor(guest, client, tiny_model):
    before = ids(client)
    (supervisor,) = [each for each in guest.actors() - guest.owners_processes if "ray::Supervisor" in each.name()]
    supervisor.suspend()
    done = guest.run("serve", "--model", tiny_model, KVBATON_HANG_SECONDS="1")
    assert "the running supervisor did not answer" in done.stderr
    soon(lambda: "The supervisor restarted" in [event["text"] for event in client.status()["events"]], 120)
    assert ids(client) == before


def test_a_rollout_stops_at_an_unhealthy_replacement(guest, client, tiny_model, reference, tmp_path):
    before, damaged = ids(client), shutil.copytree(tiny_model, tmp_path / "damaged")
    os.truncate(damaged / "model.safetensors", 5000)
    with Traffic(client, reference):
        done = guest.run("serve", "--model", damaged)
    assert re.fullmatch("error: cannot read .*; the cluster is back on the earlier release\n", done.stderr)
    assert (done.returncode, ids(client), client.status()["problems"]) == (1, before, [])


def test_a_rollout_of_another_model_fails_no_request(guest, client, tiny_model, reference, tmp_path):
    before, twin = ids(client), shutil.copytree(tiny_model, tmp_path / "twin")  # another identity, the same answers
    (twin / "config.json").write_text(json.dumps(json.loads((twin / "config.json").read_text()) | {"edition": 2}))
    with Traffic(client, reference):
        done = guest.run("serve", "--model", twin)
    assert done.returncode == 0, done.stderr
    soon(lambda: not ids(client) & before)
    assert (client.status()["model"], len(ids(client))) == (str(twin), 3)


def test_stop_ends_this_cluster_and_no_other(guest, deployed):
    assert guest.host_tier.exists() == HAS_HOST_TIER
    assert guest.run("stop").stdout.startswith("Stopped ")
    soon(lambda: guest.actors() <= guest.owners_processes, 60)
    assert not guest.host_tier.exists()
    with Client(guest.owner.address) as client:
        assert client.status()["serving"]
