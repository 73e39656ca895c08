"""A deployment on three hosts, from `ray up` to `ray down`. It runs the shipped `placement: auto`, unless pinned.

Each test asks for the state that it needs. In this file's order, none of them costs a restart.
"""

import re
import time

import grpc
import httpx
import pytest
from redis import AuthenticationError, Redis

from kvbaton import Client
from kvbaton_core.rpc.network import CHANNEL_OPTIONS
from kvbaton_core.rpc.secret import derive
from tests.deploy.conftest import HUB_TOKEN
from tests.deploy.hosts import NETWORKS
from tests.support.engines import GREEDY, prompt_of
from tests.support.mock_hub import NAME
from tests.support.traffic import Traffic
from tests.support.waiting import soon

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]
INTERNAL_CALLS = [  # one for each kind of server on a host
    "/kvbaton.v1.Monitor/GetCounters",
    "/ray.rpc.NodeInfoGcsService/GetClusterId",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    "/ray.rpc.ObjectManagerService/Pull",
    "/ray.rpc.CoreWorkerService/GetCoreWorkerStats",
    "/ray.rpc.RayletDriver/ClusterInfo",
]
LOGS = ".local/state/kvbaton/logs"
AS_SHIPPED = {}
ROLLED_OUT = {
    "routers: 1": "routers: 2",
    "transport: auto": "transport: ray",
    r"# prefill_hosts: .*": f"prefill_hosts: [{NETWORKS['eth0']}.2]",
    r"# decode_hosts: .*": "decode_hosts: [host3]",
}


@pytest.fixture
def running(operator):
    operator.ensure_up()


@pytest.fixture
def client(operator):
    operator.ensure_up(AS_SHIPPED)
    with Client(operator.address, api_key=operator.api_key) as client:
        yield client


def processes(client):
    status = client.status()
    return [process for process in status["routers"] + status["workers"] if process["state"] == "ready"]


def router_hosts(client):
    return sorted(router["host"] for router in client.status()["routers"])


def reasons(traffic):
    return {timings.placement_reason for timings in traffic.timings}


def assert_split_over_two_hosts(client, reference, transport):
    prompt = prompt_of(300, transport)
    answer = client.generate(prompt, max_tokens=20, **GREEDY).result()
    status, timings = client.status(), answer.timings
    workers = {worker["id"]: worker for worker in status["workers"]}
    assert (answer.choices[0].token_ids, status["transport"]) == (reference.greedy(prompt, 20), transport)
    assert {workers[timings.prefill_worker]["host"], workers[timings.decode_worker]["host"]} == {"host2", "host3"}
    assert (timings.transfer_bytes > 0, timings.recomputed_n) == (True, 0)
    return timings


def test_a_host_that_is_down_fails_ray_up_by_name(operator, hosts):
    operator.ensure_down()
    hosts[2].power_off()
    done = operator.ray("up")
    hosts[2].power_on()
    assert done.returncode != 0
    assert f"error: the worker host {hosts[2].address} cannot be reached over SSH" in done.stdout


def test_ray_up_returns_when_the_cluster_serves(operator, hosts, hub, reference):
    operator.ensure_down()
    operator.write_settings(AS_SHIPPED)
    done = operator.ray("up")
    assert done.returncode == 0
    assert f"gRPC       {operator.address}" in done.stdout
    assert sorted(hub.downloads) == [host.address for host in hosts[1:]]  # once each, and the router needs none

    with Client(operator.address, api_key=operator.api_key) as client:
        assert client.status()["placement"] == "auto"
        with operator.pinned("split"):
            chat = operator.kvbaton(
                "chat", "--max-tokens", 5, "Why is the sky blue? " * 3, env={"KVBATON_API_KEY": operator.api_key}
            )
            assert (chat.returncode, "| transfer " in chat.stderr) == (0, True)
            assert_split_over_two_hosts(client, reference, "grpc")


def test_nothing_is_open_without_the_key_or_the_secret(operator, hosts, running, tmp_path):
    stranger = {"HOME": str(tmp_path)}
    assert "needs an API key" in operator.kvbaton("chat", "hi").stderr
    assert "the API key is wrong" in operator.kvbaton("chat", "hi", "--api-key", "guess").stderr
    assert "needs an API key" in operator.kvbaton("status", env=stranger).stderr
    with_key = stranger | {"KVBATON_API_KEY": operator.api_key}
    assert "needs the cluster secret" in operator.kvbaton("scale", "--decode", 0, env=with_key).stderr

    with httpx.Client(base_url=f"http://{hosts[0].address}:8000", trust_env=False, timeout=30) as http:
        assert [http.get(path).status_code for path in ("/health", "/v1/models")] == [200, 401]
    for host, port in [(hosts[0], 6381), *((host, 6377) for host in hosts)]:
        with pytest.raises(AuthenticationError), Redis(host.address, port) as redis:
            redis.keys()


def test_every_other_port_of_every_host_wants_the_secret(hosts, running):
    for host in hosts:
        for port, program in host.listeners().items():
            if program == "ray::RuntimeEnv":
                assert httpx.get(f"http://{host.address}:{port}/", trust_env=False, timeout=30).status_code == 401
            elif port not in (22, 50051, 8000, 6377, 6381):
                with grpc.insecure_channel(f"{host.address}:{port}", CHANNEL_OPTIONS) as channel:
                    codes = {channel.unary_unary(name).future(b"", timeout=30).code() for name in INTERNAL_CALLS}
                assert codes - {grpc.StatusCode.UNIMPLEMENTED} == {grpc.StatusCode.UNAUTHENTICATED}, (port, program)


@pytest.mark.parametrize("placement", ["auto", "split"])
def test_the_ratio_changes_under_traffic_and_no_model_is_loaded_again(operator, client, reference, placement):
    pids = sorted((process["host"], process["pid"]) for process in processes(client))
    with operator.pinned(placement), Traffic(client, reference) as traffic:
        for prefill, decode in ((0, 2), (1, 1)):
            assert operator.kvbaton("scale", "--prefill", prefill, "--decode", decode).returncode == 0
            roles = sorted(worker["role"] for worker in client.status()["workers"])
            assert roles == ["decode"] * decode + ["prefill"] * prefill
    assert sorted((process["host"], process["pid"]) for process in processes(client)) == pids
    assert ("setting" in reasons(traffic)) == (placement == "split")  # `auto` had the workers' rates to forecast by


def test_a_refused_rollout_leaves_the_head_as_it_was(operator, hosts):
    operator.ensure_up(AS_SHIPPED)
    files = [hosts[0].home / name for name in (".kvbaton/src/settings.yaml", "ray_bootstrap_config.yaml")]
    before = [file.read_text() for file in files]
    operator.write_settings({"routers: 1": "routers: 2"})
    operator.edit("deploy/cluster.yaml", f", {hosts[2].address}]", "]  # one fewer")
    done = operator.ray("up", "--no-restart")
    operator.edit("deploy/cluster.yaml", "]  # one fewer", f", {hosts[2].address}]")
    assert (done.returncode, "error: worker_ips cannot change in a rollout" in done.stdout) == (1, True)
    assert [file.read_text() for file in files] == before


def test_a_rollout_of_new_code_and_settings_fails_no_request(operator, client, hub, reference):
    before = {process["version"].rpartition(".")[0] for process in processes(client)}
    operator.edit("router/api/status.py", '"serving":', '"new": True, "serving":')
    operator.write_settings(ROLLED_OUT)
    operator.reboot()
    with Traffic(client, reference):
        assert operator.ray("up", "--no-restart").returncode == 0
    (after,) = {process["version"].rpartition(".")[0] for process in processes(client)}
    assert (after in before, client.status()["new"], len(hub.downloads)) == (False, True, 2)
    soon(lambda: router_hosts(client) == ["host1", "host2"], 60)
    with operator.pinned("split"):
        assert_split_over_two_hosts(client, reference, "ray")


def test_a_second_cluster_on_the_same_ray_sends_its_kv_over_the_interface_it_is_given(operator, hosts, reference):
    operator.ensure_up(ROLLED_OUT)
    settings = f"{{cluster: second, model: {NAME}, kv_interface: kv0, redis_port: 6382, host: 0.0.0.0, "
    settings += "grpc_port: 20052, http_port: 8001, allow_anonymous: true, ray_address: auto, placement: split}"
    (hosts[0].home / "second.yaml").write_text(settings)
    assert operator.ray("exec", "kvbaton serve --config second.yaml").returncode == 0
    before = hosts[2].bytes_received("kv0")
    with Client(f"{hosts[0].address}:20052") as client:
        timings = assert_split_over_two_hosts(client, reference, "grpc")
    assert hosts[2].bytes_received("kv0") - before > timings.transfer_bytes
    assert operator.ray("exec", "kvbaton stop --config second.yaml").returncode == 0


def test_the_cluster_serves_on_without_its_only_decode_host(operator, hosts, reference):
    operator.ensure_up(ROLLED_OUT)
    second_router, key = f"{hosts[1].address}:50051", operator.api_key
    with Client(operator.address, api_key=key) as client, Client(second_router, api_key=key) as second:
        soon(lambda: router_hosts(client) == ["host1", "host2"], 60)
        with (
            operator.pinned("split", second_router),
            Traffic(client, reference, streams=1) as auto,
            Traffic(second, reference, streams=1) as split,
        ):
            hosts[2].power_off()
        assert [traffic.timings[-1].placement for traffic in (auto, split)] == ["colocated"] * 2
        assert ["setting" in reasons(traffic) for traffic in (auto, split)] == [False, True]
        soon(lambda: any(re.search("decode .* died", event["text"]) for event in client.status()["events"]), 120)


def test_a_host_that_reboots_comes_back_by_itself(operator, hosts, reference):
    operator.ensure_up()
    hosts[2].reboot()
    with Client(operator.address, api_key=operator.api_key) as client:
        soon(lambda: any(re.search("decode .* died", event["text"]) for event in client.status()["events"]), 120)
        soon(lambda: time.sleep(1) or not client.status()["problems"], 240)
        assert "host3" in {process["host"] for process in processes(client)}


def test_no_secret_is_in_a_log_or_a_command_line(operator, hosts, running):
    secrets = [operator.secret, operator.api_key, HUB_TOKEN]
    secrets += [derive(operator.secret, purpose) for purpose in ("admin", "redis", "state", "workers")]
    logs = [path for host in hosts for path in host.tmp.glob("ray/session_2*/logs/**/*") if path.is_file()]
    logs += [path for host in hosts for path in host.home.glob(f"{LOGS}/*")]
    logs += [path for host in hosts for path in host.home.glob(".kvbaton/**/*.log")]
    texts = [path.read_text(errors="replace") for path in logs]
    texts += [operator.transcript, *hosts[0].processes(), *hosts[1].processes()]
    assert any("Started the prefill worker" in text for text in texts[: len(logs)])
    assert [secret for secret in secrets if any(secret in text for text in texts)] == []


def test_ray_down_leaves_nothing_on_any_host(operator, hosts, running):
    hosts[2].power_on()
    assert all(any("ray::" in line for line in host.processes()) for host in hosts[:2])
    assert operator.ray("down").returncode == 0
    assert [(host.processes(), list(host.listeners())) for host in hosts] == [([], [22])] * 3
    assert not any("kvbaton" in table.read_text() for host in hosts for table in host.crontabs.iterdir())
    assert not any((host.home / ".kvbaton/state").exists() for host in hosts)
    kept = [(host.home / LOGS / "kvbaton.log").read_text() for host in hosts]
    assert [bool(re.search(r"default/\S+ Logging as process \d+", text)) for text in kept] == [True] * 3
