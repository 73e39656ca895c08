"""However `kvbaton serve` ends, nothing runs on, and its logs say what happened."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from kvbaton import Client, KvbatonError
from kvbaton.cluster.launch import run_folder
from kvbaton_core.tiers.folder import HOST_MEMORY, host_path
from tests.support.engines import GREEDY, prompt_of
from tests.support.served import Served, survivors
from tests.support.waiting import soon

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /dev/shm and Linux's names of processes")
_HOLD_A_FOLDER = """
import os, pathlib, subprocess, sys
from kvbaton.cluster.launch import run_folder
with run_folder.run_folder(pathlib.Path(sys.argv[1])) as folder:
    subprocess.Popen(["sleep", "300"], env=os.environ | run_folder.marks(folder))
    print(folder, flush=True)
    sys.stdin.read()
"""
_DIE_SLOWLY = """
import pathlib, sys, threading
from kvbaton.cluster.launch import watchdog
failed, seen = threading.Event(), iter([None] * 3)
def fail():
    failed.set()
    raise watchdog.ray.exceptions.RayError
watchdog.dead_ray_process = lambda: next(seen, "gcs_server") if failed.is_set() else None
watchdog.ray.nodes = fail
with watchdog.Watchdog(pathlib.Path(sys.argv[1])):
    threading.Event().wait(60) if "watchdog" in sys.argv[2] else fail()
"""


class OneWorker(Served):
    def __init__(self, model, logs, **settings):
        super().__init__(model, prefill=0, kv_host_cache="20MB", log_dir=logs, **settings)
        self.logs = logs
        self.tier = host_path(self.settings["cluster"])

    def __enter__(self):
        self.wait_for("kvbaton is ready")
        self.folder = Path(self.wait_for(r"unix://(\S+)/redis.sock")[1])
        self.processes = {*self.descendants(), *run_folder.marked_processes(self.folder)}
        assert self.tier.exists()
        return self

    def process_named(self, name):
        found = []
        for each in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):  # such as a worker that has just crashed
                if each.name().startswith(name):
                    found.append(each)
        (process,) = found
        return process

    def assert_nothing_is_left(self):
        assert survivors(self.processes, 10) == []
        assert (self.folder.exists(), self.tier.exists()) == (False, False)

    def log(self, name="kvbaton.log"):
        return (self.logs / name).read_text()


def test_sigterm_lets_a_stream_finish_and_stdout_is_a_json_log(tiny_model, reference, redis_program, tmp_path):
    prompt, notices = prompt_of(40, "sigterm"), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    notices.bind(systemd := f"\0{tmp_path.name}-{os.getpid()}")
    settings = {"log_format": "json", "log_stdout": True, "env": {"NOTIFY_SOCKET": f"@{systemd[1:]}"}}
    with notices, OneWorker(tiny_model, tmp_path / "logs", **settings) as served:
        address, url = served.wait_for(r'"grpc": "(\S+)", "http": "(\S+)"').groups()
        worker = served.process_named("ray::Worker")
        with Client(address) as client:
            stream = iter(client.generate(prompt, max_tokens=1000, **GREEDY))
            tokens = list(next(stream).token_ids)
            worker.suspend()  # so that the answer is sure to be open
            assert client.status()["active_requests"] == 1
            os.killpg(served.process.pid, signal.SIGTERM)
            soon(lambda: refuses_connections(url))
            served.process.terminate()  # `timeout` too signals both the group and the process
            worker.resume()
            tokens += [token for chunk in stream for token in chunk.token_ids]
        assert (len(tokens), tokens[:20]) == (1000, reference.greedy(prompt, 20))
        assert served.process.wait(25) == 0  # well before drain_seconds
        served.assert_nothing_is_left()
        assert [notices.recv(99, socket.MSG_DONTWAIT) for _ in range(2)] == [b"READY=1", b"STOPPING=1"]
        printed = [json.loads(line) for line in served.output.splitlines()]

    kept = [json.loads(line) for line in served.log().splitlines()]
    assert {line["source"].partition("-")[0] for line in kept} == {"serve", "supervisor", "r0", "w0"}
    assert (printed[-1]["message"], kept[-1]["message"]) == ("Stopped", "Stopped")
    assert f"Logs are kept in {served.logs}" in [line["message"] for line in printed]
    access = [json.loads(line) for line in served.log("access.log").splitlines()]
    assert access and access == [line for line in printed if line["logger"] == "kvbaton.access"]


def refuses_connections(url):
    try:
        return not httpx.get(f"{url}/health/ready", trust_env=False)
    except httpx.TransportError:
        return True


@pytest.mark.slow
def test_a_stream_that_outlasts_drain_seconds_gets_an_error(tiny_model, redis_program, tmp_path):
    with OneWorker(tiny_model, tmp_path, drain_seconds=1) as served, Client(served.address, resume_seconds=1) as client:
        stream = iter(client.generate([1, 2, 3], max_tokens=2000, **GREEDY))
        next(stream)
        served.process_named("ray::Worker").suspend()
        served.process.terminate()
        with pytest.raises(KvbatonError):
            list(stream)
        assert served.process.wait(21) == 0
        served.assert_nothing_is_left()


@pytest.mark.parametrize("name", ["raylet", pytest.param("gcs_server", marks=pytest.mark.slow)])
def test_serve_fails_when_ray_dies(tiny_model, redis_program, tmp_path, name):
    with OneWorker(tiny_model, tmp_path) as served:
        with Client(served.address) as client:
            client.generate([1, 2, 3], max_tokens=1).result()
        soon(lambda: (tmp_path / "access.log").exists() and served.log("access.log"))
        doomed = served.process_named(name)  # now, since a child that it forks has its name for a moment
        served.process_named("ray::Worker").send_signal(signal.SIGSEGV)
        soon(lambda: "printed: Fatal Python error: Segmentation fault" in served.log())
        doomed.kill()
        assert served.process.wait(20) == 1
        served.assert_nothing_is_left()
        assert f"error: Ray's {name} has died, so the cluster stops\n" in served.output
        assert f"Ray's {name} has died, so the cluster stops\n" in served.log()
        assert served.log("access.log") not in served.output


@pytest.mark.parametrize("first_sign", ["a call of the watchdog's fails", "the cluster's own work fails"])
def test_a_death_is_named_although_its_effects_show_first(tmp_path, first_sign):
    done = subprocess.run([sys.executable, "-c", _DIE_SLOWLY, tmp_path, first_sign], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("error: Ray's gcs_server has died, so the cluster stops\n")


@pytest.mark.slow
def test_nothing_runs_on_when_serve_is_killed(tiny_model, redis_program, tmp_path):
    with OneWorker(tiny_model, tmp_path) as served:
        served.process.kill()
        served.assert_nothing_is_left()


def test_a_start_clears_what_a_killed_cluster_left_and_no_live_one(tmp_path):
    def start(cluster):
        (tier := host_path(f"{cluster}-{os.getpid()}")).mkdir(exist_ok=True)
        command = [sys.executable, "-c", _HOLD_A_FOLDER, tier]
        serve = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        folder = Path(serve.stdout.readline().strip())
        return serve, folder, tier, run_folder.marked_processes(folder)

    def state(_, folder, tier, marked):
        return folder.exists(), tier.exists(), len(survivors(marked))

    assert HOST_MEMORY.is_dir()
    live, killed, killed_namesake = start("live"), start("killed"), start("live")
    for serve, *_, marked in (killed, killed_namesake):
        for cleaner in set(psutil.Process(serve.pid).children()) - set(marked):
            cleaner.kill()
        serve.kill()
        serve.wait()
    run_folder.clear_abandoned()
    assert [state(*each) for each in (live, killed, killed_namesake)] == [
        (True, True, 1),
        (False, False, 0),
        (False, True, 0),
    ]
    live[0].kill()
    soon(lambda: state(*live) == (False, False, 0))


def test_a_folder_of_the_users_own_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "PARENT", tmp_path)
    (tmp_path / "kvbaton-notes").mkdir()
    (lock := tmp_path / "kvbaton-notes" / "lock").touch()
    run_folder.clear_abandoned()
    assert lock.exists()
