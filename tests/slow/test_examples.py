"""The examples, run as their README says, on one `kvbaton serve` that was installed from a wheel."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys

import httpx
import pytest

from kvbaton import Client
from tests.support.checkout import ROOT, UNSHADOWED
from tests.support.programs import need_program, run_kvbaton
from tests.support.served import Served
from tests.support.waiting import eventually, soon

pytestmark = pytest.mark.slow
KEY = "key-of-the-examples"


@pytest.fixture(scope="module")
def served(tiny_model, from_wheel):
    programs, _ = from_wheel
    settings = {"placement": "split", "api_key": KEY}
    with Served(tiny_model, [programs / "kvbaton"], cwd=programs.parent, env=UNSHADOWED, **settings) as served:
        yield served


@pytest.fixture
def variables(served):
    return {"KVBATON_ADDRESS": served.address, "KVBATON_API_KEY": KEY}


@pytest.fixture(scope="module", params=["python", "node"])
def chat_client(request, tmp_path_factory):
    """The command for a copy that has nothing of kvbaton beside it but the public proto."""
    folder = tmp_path_factory.mktemp("client")
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "proto/kvbaton/v1").mkdir(parents=True)
    shutil.copy(ROOT / "proto/kvbaton/v1/inference.proto", folder / "proto/kvbaton/v1")
    if request.param == "python":
        assert not re.search(r"(import|from) kvbaton", (folder / "examples/chat.py").read_text())
        return [sys.executable, folder / "examples/chat.py"]
    quiet = "--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"
    subprocess.run([need_program("npm"), "install", "--prefix", folder / "examples/node", *quiet], check=True)
    return [need_program("node"), folder / "examples/node/chat.mjs"]


def run(*command, env):
    done = subprocess.run(list(map(str, command)), env=os.environ | env, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_command_that_start_up_suggests_works(served, from_wheel):
    suggested = served.wait_for(r"another terminal:\n +(.+)\n")[1]
    assert suggested.startswith(f"KVBATON_API_KEY=... {from_wheel[0] / 'kvbaton'} ")
    command = f"{suggested.replace('...', KEY)} --max-tokens 4"
    assert b"| transfer " in subprocess.run(command, shell=True, input=b"", capture_output=True, check=True).stderr


def test_a_chat_client_streams_two_turns_cancels_and_is_refused(chat_client, variables):
    printed = run(*chat_client, env=variables)
    _, second_turn = map(int, re.findall(r"\[TTFT \d+ ms, (\d+) tokens cached\]", printed))
    assert second_turn > 0
    assert "[refused: the prompt has" in printed
    records = json.loads(run_kvbaton("requests", "--json", "--limit", 3, env=variables).stdout)
    assert [record["outcome"] for record in records] == ["ok", "ok", "cancelled"]


async def test_a_chat_client_waits_as_long_as_a_busy_cluster_asks(chat_client, start_cluster):
    cluster = await start_cluster("decode", max_requests=1)
    cluster.workers[0].gate.allow(0)
    in_the_way = cluster.client.generate("Hi", max_tokens=1)
    await eventually(lambda: cluster.dispatcher.active_requests)
    client = await asyncio.create_subprocess_exec(*chat_client, cluster.router.record.grpc, stdout=subprocess.PIPE)
    try:
        await client.stdout.readuntil(b"[busy: trying again in 1000 ms]")
        cluster.dispatcher.settings = cluster.settings.model_copy(update={"max_requests": 8})
        cluster.workers[0].gate.allow()
        await in_the_way.result()
        assert (await client.communicate())[0].count(b"[TTFT") == 2
        assert client.returncode == 0
    finally:
        if client.returncode is None:
            client.kill()


@pytest.mark.parametrize(("sure", "ending"), [(0, "drafted"), (1.1, "left for a person")])
def test_the_decision_pipeline(variables, sure, ending):
    printed = run(sys.executable, ROOT / "examples/triage.py", "--sure", sure, env=variables)
    assert len(re.findall(rf"  (billing|shipping|technical) \d+%, urgent \d+%: {ending}", printed)) == 3


def test_the_pool_ratio_experiment_puts_the_pools_back(served, variables):
    load = "--input", 64, "--output", 4, "--rate", 20, "--requests", 5
    printed = run(sys.executable, ROOT / "examples/pool_ratio.py", *load, env=variables)
    assert re.findall(r"^(\d:\d) +\d+% +[\d,]+ ms +[\d,.]+ ms$", printed, re.MULTILINE) == ["0:2", "1:1"]

    def pools_are_back():
        with Client(served.address, api_key=KEY) as client:
            return sorted(worker["role"] for worker in client.status()["workers"]) == ["decode", "prefill"]

    soon(pools_are_back)


def test_the_page_reaches_a_router_that_ray_runs(served):
    page = httpx.get(f"http://{served.http_address}/", headers={"accept": "text/html"}, trust_env=False)
    assert "<title>kvbaton</title>" in page.text
