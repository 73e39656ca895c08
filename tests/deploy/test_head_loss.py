"""The head is cut off, reboots and is replaced, while another host's router serves. The tests share one cluster."""

import time

import pytest

from kvbaton import Client
from tests.support.engines import GREEDY, prompt_of
from tests.support.traffic import Traffic
from tests.support.waiting import soon

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]
# Ray's workers give a silent head twice gcs_rpc_server_reconnect_timeout_s, which is the longest of its usual limits.
AWAY_SECONDS = 2 * 60 + 10
SETTINGS = {"routers: 1": "routers: 2", "transport: auto": "transport: ray", "placement: auto": "placement: split"}
SETTINGS["~/.kvbaton/api-keys"] = "/tmp/api-keys"  # unlike real hosts, these have their homes at different paths


def keys_on(host):
    return host.tmp / "api-keys"


def first_key(host):
    return keys_on(host).read_text().split()[0]


@pytest.fixture(scope="module")
def client(operator, hosts):
    """For the router on the second host alone."""
    operator.ensure_up(SETTINGS)
    with Client(f"{hosts[1].address}:50051", api_key=first_key(hosts[0])) as client:
        yield client


def pids(client, *hosts):
    status, names = client.status(), [host.name for host in hosts]
    return {it["id"]: it["pid"] for it in status["routers"] + status["workers"] if it["host"] in names}


def supervisors(host):
    return sum(line.startswith("ray::Supervisor") for line in host.processes())


def wait_until_whole(client, *router_hosts):
    def is_whole():
        time.sleep(1)
        status = client.status()
        routers = sorted(router["host"] for router in status["routers"])
        return not status["problems"] and routers == [host.name for host in router_hosts]

    soon(is_whole, 180)


def wait_until_unsupervised(client):
    soon(lambda: time.sleep(1) or any("supervisor has been silent" in it for it in client.status()["problems"]), 60)


def test_a_head_that_is_cut_off_steps_down_and_adopts_everything_when_it_is_back(operator, hosts, client, reference):
    head, before = hosts[0], pids(client, *hosts)
    with Traffic(client, reference, streams=1, pause=2) as traffic:
        head.cut_off()
        time.sleep(AWAY_SECONDS)
        assert supervisors(head) == 0
        wait_until_unsupervised(client)
        traffic.wait_for_more()
        assert (traffic.timings[-1].placement, traffic.timings[-1].recomputed_n) == ("split", 0)
        head.reconnect()
        wait_until_whole(client, *hosts[:2])
        assert operator.kvbaton("scale", "--prefill", 0, "--decode", 2).returncode == 0
    assert (pids(client, *hosts), supervisors(head)) == (before, 1)


def test_a_head_that_reboots_comes_back_by_itself(operator, hosts, client, reference):
    before = pids(client, *hosts[1:])
    with Traffic(client, reference, streams=1, pause=2):
        hosts[0].reboot()
        wait_until_unsupervised(client)
        wait_until_whole(client, *hosts[:2])
        with Client(operator.address, api_key=first_key(hosts[0])) as on_the_head, Traffic(on_the_head, reference):
            pass
    assert pids(client, *hosts[1:]) == before


def test_a_new_head_adopts_the_cluster_and_the_old_one_leaves(operator, hosts, client, reference):
    old, new = hosts[0], hosts[2]
    assert operator.kvbaton("scale", "--prefill", 0, "--decode", 2).returncode == 0
    added_key = "a-key-added-while-it-ran"
    keys_on(new).write_text("a-key-that-was-revoked-long-ago\n")
    keys_on(old).write_text(f"{first_key(old)}\n{added_key} sales\n")
    soon(lambda: any("1 added" in event["text"] for event in client.status()["events"]))
    before, prompt = pids(client, *hosts[1:]), prompt_of(300, "cached under the old head")
    client.generate(prompt, max_tokens=1, **GREEDY).result()

    with Traffic(client, reference, streams=1, pause=2):
        old.cut_off()
        operator.name_head(new, [hosts[1]])
        assert operator.ray("up").returncode == 0
        old.reconnect()
        soon(lambda: time.sleep(1) or not old.processes(), 60)
        wait_until_whole(client, *hosts[1:])

    assert list(map(supervisors, hosts)) == [0, 0, 1]
    assert before.items() < pids(client, *hosts).items()
    assert [worker["role"] for worker in client.status()["workers"]] == ["decode"] * 2
    assert client.generate(prompt, max_tokens=1, **GREEDY).result().usage.cached_tokens > 250
    assert keys_on(new).read_text() == keys_on(old).read_text()
    with Client(operator.address, api_key=added_key) as on_the_head, Traffic(on_the_head, reference):
        pass
    assert operator.ray("down").returncode == 0
    assert [host.processes() for host in hosts] == [[]] * 3
