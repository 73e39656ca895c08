"""One `kvbaton serve`, whose processes are killed, moved and drained. Each test sets the pools that it needs."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from grpc import StatusCode

from kvbaton import Client, KvbatonError
from tests.support.engines import GREEDY, prompt_of
from tests.support.programs import run_kvbaton
from tests.support.served import Served, survivors
from tests.support.traffic import Traffic
from tests.support.waiting import soon

SECONDS = 120
KEY, REVOKED = "a" * 16, "b" * 16


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("access") / "keys"
    path.write_text(f"{KEY}\n{REVOKED}\n")
    return path


@pytest.fixture(scope="module")
def running_cluster(tiny_model, redis_program, key_file):
    """Returns the shared cluster, and starts another if a test has ended it."""
    with ExitStack() as stack:
        started = []

        def running():
            if not started or started[-1].process.poll() is not None:
                started.append(stack.enter_context(Served(tiny_model, decode=2, api_key_file=key_file)))
                started[-1].wait_for("kvbaton is ready")
            return started[-1]

        yield running


@pytest.fixture
def served(running_cluster):
    return running_cluster()


@pytest.fixture
def client(served):
    with Client(served.address, api_key=KEY) as client:
        yield client


def ready(client, kind="workers"):
    """By id. None while no router answers."""
    try:
        return {each["id"]: each for each in client.status()[kind] if each["state"] == "ready"}
    except KvbatonError:
        return None


def only_router(client):
    """Waits for the record of any killed router to expire."""
    (router,) = soon(lambda: len(routers := ready(client, "routers") or {}) == 1 and routers, SECONDS).values()
    return router


def roles(client):
    return sorted(worker["role"] for worker in (ready(client) or {}).values())


def admin(served, *arguments):
    done = run_kvbaton(*arguments, "--address", served.address)
    return done.stderr or done.returncode


def is_admitted(served, key):
    with Client(served.address, api_key=key) as client:
        try:
            return bool(client.list_models())
        except KvbatonError as error:
            if error.code is not StatusCode.UNAUTHENTICATED:
                raise
            return False


def set_pools(served, client, prefill, decode):
    assert admin(served, "scale", "--prefill", prefill, "--decode", decode) == 0
    soon(lambda: roles(client) == ["decode"] * decode + ["prefill"] * prefill, SECONDS)


def test_a_killed_worker_and_a_killed_router_are_replaced_on_the_same_ports(served, client, reference):
    set_pools(served, client, prefill=1, decode=2)
    worker = next(worker for worker in ready(client).values() if worker["role"] == "decode")
    router = only_router(client)
    os.kill(worker["pid"], signal.SIGKILL)
    served.wait_for(f"decode worker {worker['id']} died")
    assert client.generate([1, 2, 3], max_tokens=8, **GREEDY).result().choices[0].token_ids == reference.greedy(
        [1, 2, 3], 8
    )
    os.kill(router["pid"], signal.SIGKILL)
    served.wait_for(rf"(?s)router {router['id']} died.*Started the router")
    soon(lambda: roles(client) == ["decode", "decode", "prefill"], SECONDS)
    assert worker["id"] not in ready(client)


def test_workers_follow_the_traffic_until_the_operator_sets_a_ratio(served, client, reference):
    set_pools(served, client, prefill=1, decode=2)
    before, deadline = ready(client).keys(), time.monotonic() + SECONDS
    assert (admin(served, "scale", "--workers", 3), client.status()["roles_move"]) == (0, True)

    def send_documents(sender):
        while roles(client) != ["decode", "prefill", "prefill"] and time.monotonic() < deadline:
            client.generate(prompt_of(900, (sender, time.monotonic())), max_tokens=2).result()

    with Traffic(client, reference, streams=1), ThreadPoolExecutor() as senders:
        list(senders.map(send_documents, range(4)))
    assert (ready(client).keys(), roles(client)) == (before, ["decode", "prefill", "prefill"])
    served.wait_for(r"(?s)The traffic keeps .* 2 prefill and 1 decode.*Moved the decode worker")
    assert (admin(served, "scale", "--prefill", 1, "--decode", 2), client.status()["roles_move"]) == (0, False)


def test_scaling_moves_a_worker_and_a_restarted_supervisor_remembers(served, client, reference, key_file):
    set_pools(served, client, prefill=1, decode=2)
    before = ready(client).keys()
    (supervisor,) = [process for process in served.descendants() if "ray::Supervisor" in " ".join(process.cmdline())]
    with Traffic(client, reference):
        assert admin(served, "scale", "--prefill", 2, "--decode", 1) == 0
        assert is_admitted(served, REVOKED)
        key_file.write_text(KEY)
        soon(lambda: not is_admitted(served, REVOKED), SECONDS)
        key_file.unlink()
        supervisor.kill()
        soon(lambda: "The supervisor restarted" in [event["text"] for event in client.status()["events"]], SECONDS)
    assert (ready(client).keys(), roles(client)) == (before, ["decode", "prefill", "prefill"])
    assert client.status()["pools"] == {"prefill": 2, "decode": 1}

    router = only_router(client)  # which this supervisor did not start
    os.kill(router["pid"], signal.SIGKILL)
    served.wait_for(rf"(?s)router {router['id']} died.*Started the router")
    soon(lambda: ready(client), SECONDS)  # on the same port
    assert [is_admitted(served, key) for key in (KEY, REVOKED, None)] == [True, False, False]
    soon(lambda: "api_key_file was not reloaded" in str(client.status()["problems"]), SECONDS)
    key_file.write_text(KEY)
    soon(lambda: client.status()["problems"] == [], SECONDS)


def test_a_drained_worker_is_replaced_unless_its_pool_is_to_shrink(served, client, reference):
    set_pools(served, client, prefill=2, decode=1)
    before = sorted(ready(client).values(), key=lambda worker: worker["role"])
    with Traffic(client, reference):
        assert admin(served, "drain", before[0]["id"]) == 0
        assert before[0]["id"] not in ready(client)
        soon(lambda: "decode" in roles(client), SECONDS)
        assert admin(served, "drain", before[1]["id"], "--no-replace") == 0
    assert (roles(client), client.status()["pools"]) == (["decode", "prefill"], {"prefill": 1, "decode": 1})
    soon(lambda: not {worker["pid"] for worker in before[:2]} & {process.pid for process in served.descendants()})


def test_a_replacement_that_is_slow_to_load_holds_up_no_other_and_no_scaling(served, client):
    set_pools(served, client, prefill=1, decode=1)
    workers = {worker["role"]: worker for worker in ready(client).values()}

    def worker_processes():
        named = {
            it.pid: it for it in psutil.process_iter(["name", "ppid"]) if it.info["name"].startswith("ray::Worker")
        }
        # A worker's child has its name until it has started its own program.
        return {it for it in named.values() if it.info["ppid"] not in named} & set(served.descendants())

    before = worker_processes()
    os.kill(workers["prefill"]["pid"], signal.SIGKILL)
    (slow,) = soon(lambda: worker_processes() - before, SECONDS)
    slow.suspend()
    os.kill(workers["decode"]["pid"], signal.SIGKILL)
    soon(lambda: roles(client) == ["decode"] and not ready(client).keys() & {workers["decode"]["id"]}, SECONDS)
    soon(lambda: "the prefill pool has 0 of 1 worker: w" in str(client.status()["problems"]))
    assert (admin(served, "scale", "--prefill", 0), survivors([slow], SECONDS)) == (0, [])


def test_scaling_does_not_wait_for_a_worker_that_dies_meanwhile(served, client):
    set_pools(served, client, prefill=1, decode=1)
    worker = next(worker for worker in ready(client).values() if worker["role"] == "prefill")
    (redis,) = [process for process in served.descendants() if process.name() in ("redis-server", "valkey-server")]
    logged = len(served.output)
    with ThreadPoolExecutor() as elsewhere:
        redis.suspend()  # so the supervisor is still waiting for the router to see the worker's new role
        try:
            scaling = elsewhere.submit(admin, served, "scale", "--prefill", 0, "--decode", 2)
            soon(lambda: f"Moved the prefill worker {worker['id']}" in served.output[logged:], SECONDS)
            os.kill(worker["pid"], signal.SIGKILL)
            served.wait_for(f"worker {worker['id']} died")
        finally:
            redis.resume()
    assert (scaling.result(), client.status()["pools"]) == (0, {"prefill": 0, "decode": 2})


def test_scaling_replaces_a_worker_that_dies_as_it_is_moved(served, client):
    set_pools(served, client, prefill=1, decode=1)
    worker = next(worker for worker in ready(client).values() if worker["role"] == "prefill")
    os.kill(worker["pid"], signal.SIGSTOP)
    with ThreadPoolExecutor() as elsewhere:
        scaling = elsewhere.submit(admin, served, "scale", "--prefill", 0, "--decode", 2)
        time.sleep(2)  # nothing shows that the supervisor has called the frozen worker
        os.kill(worker["pid"], signal.SIGKILL)
    assert scaling.result() == 0
    soon(lambda: roles(client) == ["decode", "decode"], SECONDS)


def test_an_impossible_wish_is_refused_and_changes_nothing(served, client):
    set_pools(served, client, prefill=1, decode=1)
    before = ready(client).keys()
    assert "there is no worker 'w9'; the workers are w" in admin(served, "drain", "w9")
    assert "needs at least one worker" in admin(served, "scale", "--prefill", 0, "--decode", 0)
    assert "too little" in admin(served, "scale", "--decode", 4096)
    assert (ready(client).keys(), client.status()["pools"]) == (before, {"prefill": 1, "decode": 1})


def test_ctrl_c_leaves_nothing(served):
    folder, processes = Path(served.wait_for(r"private \S+ at unix://(\S+)")[1]).parent, served.descendants()
    os.killpg(served.process.pid, signal.SIGINT)  # a terminal signals the whole group
    assert (served.process.wait(30), survivors(processes), folder.exists()) == (0, [], False)
    assert "Traceback" not in served.output
