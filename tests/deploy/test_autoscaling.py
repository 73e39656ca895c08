"""Ray's own autoscaler adds a listed host when the traffic rises, and releases it when the traffic has fallen."""

import re
import time

import pytest

from kvbaton import Client
from tests.support.engines import GREEDY, prompt_of
from tests.support.traffic import Traffic
from tests.support.waiting import soon

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]
IDLE_SECONDS = 12
STREAMS = 8


def runs_ray(host):
    return any("raylet" in line for line in host.processes())


def events(client):
    return "\n".join(event["text"] for event in client.status()["events"])


def worker_on(client, host):
    ready = (each for each in client.status()["workers"] if each["state"] == "ready")
    return next((each["id"] for each in ready if each["host"] == host.name), None)


def until(check, seconds):
    """Asks seldom, since the hosts need the cores."""
    return soon(lambda: check() or time.sleep(1), seconds)


def test_a_host_is_added_for_the_traffic_released_after_it_and_can_be_used_again(lab, operator, hosts, reference):
    head, added, spare = hosts
    ray_limits = f"min_workers: 0\nmax_workers: 1\nidle_timeout_minutes: {IDLE_SECONDS / 60}"
    operator.edit("deploy/cluster.yaml", "# min_workers: .*\n# idle_timeout_minutes: .*", ray_limits)
    settings = {
        # A few streams are too much for one worker, and bursts count for little, so the need falls soon after them.
        r"prefill: 1 .*\ndecode: 1 .*": "tpot: 0.1ms\nttft: 10min",
        "placement: auto": "placement: colocated",
        r"# min_workers: .*\n# max_workers: .*": "min_workers: 1\nmax_workers: 2",
        r"# kv_store: .*": f"kv_store: {lab.folder / 'store'}",  # which every host sees
        r"# kv_host_cache: .*": "kv_host_cache: 50MB",
    }
    operator.ensure_up(settings)
    with Client(operator.address, api_key=operator.api_key) as client:
        assert (bool(worker_on(client, head)), runs_ray(added), runs_ray(spare)) == (True, False, False)
        with Traffic(client, reference, STREAMS):
            worker = until(lambda: worker_on(client, added), 240)
            joined_at = time.monotonic()
        assert re.search("The traffic .*\nThere is no room for 1 of the workers, so Ray is asked", events(client))

        prompt = prompt_of(700, "known only to the added worker")
        with operator.pinned("colocated", workers=[worker]):
            assert client.generate(prompt, max_tokens=4, **GREEDY).result().timings.decode_worker == worker
            time.sleep(3)  # so that the supervisor is sure to hear of the pin, after which it forgets the burst
        with Traffic(client, reference, streams=1, pause=1):
            until(lambda: not runs_ray(added), 400)
        print(events(client))
        assert re.search(
            rf"Draining the \w+ worker {worker}\n(.*\n)*No worker is left on {added.address}", events(client)
        )
        assert "died" not in events(client)
        assert time.monotonic() - joined_at > 3 * IDLE_SECONDS  # so its worker, which reserves nothing, kept it
        answer = client.generate(prompt, max_tokens=4, **GREEDY).result()
        assert (answer.choices[0].token_ids, answer.timings.restored_n) == (reference.greedy(prompt, 4), 688)
        assert (client.status()["problems"], runs_ray(spare)) == ([], False)

        first = worker_on(client, head)
        operator.write_settings(settings | {"max_workers: 2": "max_workers: 3"})
        assert operator.ray("up", "--no-restart").returncode == 0
        assert (worker_on(client, head), client.status()["scaling"]["max_workers"]) == (first, 3)
        with Traffic(client, reference, STREAMS):
            until(lambda: worker_on(client, added), 240)  # though Ray may not grant a third worker's host
    assert operator.ray("down").returncode == 0
