"""`kvbaton serve` starts, refuses and stops cleanly."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest
from redis import Redis

from kvbaton import Client
from kvbaton_core.rpc.network import listen
from kvbaton_core.tiers.folder import HOST_MEMORY, host_path
from tests.support.engines import GREEDY, prompt_of
from tests.support.served import Served, refusal, survivors
from tests.support.tiers import segment_files
from tests.support.waiting import soon


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_a_taken_port(flag):
    with listen("127.0.0.1", 0, flag) as taken:
        port = taken.getsockname()[1]
        assert refusal(flag, port) == f"error: port {port} on 127.0.0.1 is already in use; choose another with {flag}"


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(404, "RepoNotFound", "unknown model nobody/nothing"), (403, "GatedRepo", "is gated"), (403, "", "answered 403")],
)
def test_a_model_that_the_hub_does_not_give(tmp_path, status, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        assert message in refusal("--model", "nobody/nothing", env=env)
        hub.shutdown()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "does not run the architecture GPT2LMHeadModel"),
        ({"intermediate_size": 10**11}, "too little"),
    ],
)
def test_a_model_that_cannot_run_here(tiny_model, tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny_model / "config.json").read_text()) | config))
    assert message in refusal("--model", tmp_path)


def test_vllm_when_it_is_not_installed(tiny_model):
    if find_spec("vllm"):
        pytest.skip("vLLM is installed")
    assert "vLLM is not installed; run `make vllm`" in refusal("--model", tiny_model, "--engine", "vllm")


def test_a_folder_that_is_missing_or_incomplete(tiny_model, tmp_path):
    assert "there is no model folder at" in refusal("--model", tmp_path / "missing")
    shutil.copytree(tiny_model, tmp_path / "partial", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "has no model.safetensors" in refusal("--model", tmp_path / "partial")


def test_a_redis_that_does_not_answer_is_named_without_its_password():
    with listen("127.0.0.1", 0, "") as unused:
        port = unused.getsockname()[1]
    line = refusal("--redis-url", f"redis://user:hunter2@127.0.0.1:{port}/0")
    assert (f"cannot use Redis at redis://127.0.0.1:{port}/0" in line, "hunter2" in line) == (True, False)


def test_a_redis_that_refuses_writes(redis_url):
    with Redis.from_url(redis_url) as redis:
        redis.execute_command("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+@read", "+@connection")
    assert "cannot use Redis at" in refusal("--redis-url", redis_url.replace("//", "//reader:secret@"))


def test_the_launcher_and_the_supervisor_import_no_engine():
    modules = "kvbaton.cli, kvbaton.cluster.launch.local, kvbaton.cluster.launch.rollout"
    code = f"import sys, {modules}; print({{'torch', 'transformers', 'numba', 'fastapi'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_damaged_weights_are_one_line_even_though_a_worker_finds_them(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "damaged")
    os.truncate(tmp_path / "damaged" / "model.safetensors", 5000)
    assert "cannot read" in refusal("--model", tmp_path / "damaged", "--prefill", 0)


def test_with_no_redis_program_no_kernels_and_a_router_py_in_the_way(tiny_model, reference, tmp_path):
    (tmp_path / "router.py").write_text("raise SystemExit('the wrong router')")
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    env = {"PATH": str(tmp_path), "NUMBA_DISABLE_JIT": "1"}
    tiers = {"kv_store": "kv"} | ({"kv_host_cache": "20MB"} if HOST_MEMORY.is_dir() else {})
    with Served(tiny_model, cwd=tmp_path, env=env, placement="split", **tiers) as served:
        with Client(served.address) as client:
            prompt = prompt_of(100, "fallback")
            answer = client.generate(prompt, max_tokens=8, **GREEDY).result()
            assert (answer.choices[0].token_ids, answer.timings.placement) == (reference.greedy(prompt, 8), "split")
            assert client.status()["totals"]["requests"] == 1
        soon(lambda: segment_files(tmp_path / "kv"))
        in_memory = host_path(served.settings["cluster"])
        assert (f"in {tmp_path / 'kv'} (" in served.output, in_memory.exists()) == (True, HOST_MEMORY.is_dir())
        assert served.output.count("in-memory registry") == 1
        assert "core_worker.cc" not in served.output
        assert "PyTorch on cpu (no kernels: NUMBA_DISABLE_JIT is set)" in served.output

        processes = served.descendants()
        served.process.terminate()
        assert (served.process.wait(30), survivors(processes)) == (0, [])
        assert (in_memory.exists(), bool(segment_files(tmp_path / "kv"))) == (False, True)


@pytest.mark.parametrize("moment", ["Starting Ray", "Loading"])
def test_a_signal_during_start_up_leaves_nothing(tiny_model, moment):
    with Served(tiny_model) as served:
        served.wait_for(moment)
        time.sleep(1.5)
        processes = served.descendants()
        served.process.terminate()
        assert (served.process.wait(30), survivors(processes), "Traceback" in served.output) == (0, [], False)
