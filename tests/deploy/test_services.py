"""The systemd unit, the Dockerfile and the KubeRay manifest, as far as they can be tried without their platforms."""

import asyncio
import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from typer.main import get_command

from kvbaton import Client
from kvbaton.cli import app
from kvbaton.cluster.launch.local import STOP_SECONDS
from kvbaton.cluster.launch.logs import log_setup
from kvbaton_core.settings_loader import load_settings
from kvbaton_core.tenants import TenantFile
from kvbaton_core.usage import usage_path
from tests.support.engines import GREEDY
from tests.support.programs import KVBATON, missing, need_program
from tests.support.waiting import soon

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
KEY = "the-only-key-of-this-cluster"
OBJECTS = list(yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text()))
BY_KIND = {each["kind"]: each for each in OBJECTS}
RAY = BY_KIND["RayCluster"]["spec"]
HEAD, WORKER = (group["template"]["spec"] for group in (RAY["headGroupSpec"], *RAY["workerGroupSpecs"]))
_RUN_RAY = """
import os, pathlib, sys
from kvbaton.cluster.local_ray import private_ray
with private_ray(pathlib.Path(sys.argv[1]), os.environ["RAY_AUTH_TOKEN"]):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def instructions(name):
    """The arguments of each such instruction in the Dockerfile."""
    return re.findall(rf"(?m)^{name} (.*)", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""))


def variables(assignments):
    return dict(word.split("=", 1) for word in shlex.split(assignments))


def load(monkeypatch, file, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return load_settings(file)


def kept_files(settings):
    return log_setup(settings).path, usage_path(settings.usage_file, settings.cluster)


def write_config_map(folder):
    for name, text in BY_KIND["ConfigMap"]["data"].items():
        (folder / name).write_text(text)
    return folder / "settings.yaml"


def volume_with(pod, path):
    (mount,) = [each for each in pod["containers"][0]["volumeMounts"] if Path(path).is_relative_to(each["mountPath"])]
    return next(volume for volume in pod["volumes"] if volume["name"] == mount["name"])


def test_the_unit_runs_serve_keeps_its_state_and_allows_for_the_drain(monkeypatch):
    (unit := configparser.ConfigParser()).read(DEPLOY / "kvbaton.service")
    service = unit["Service"]
    _, command, *flags = shlex.split(service["ExecStart"])
    parsed = get_command(app).commands[command].make_context(command, flags).params
    assert (command, list(parsed["config"])) == ("serve", ["/etc/kvbaton/settings.yaml"])
    settings = load(monkeypatch, DEPLOY / "one-host.yaml", variables(service["Environment"]))
    for path in (*kept_files(settings), Path(settings.api_key_file).expanduser(), Path(os.environ["HF_HOME"])):
        assert path.is_relative_to(f"/var/lib/{service['StateDirectory']}")
    assert (service["KillMode"], service["Type"]) == ("mixed", "notify")
    assert int(service["TimeoutStopSec"]) > settings.drain_seconds + STOP_SECONDS


def test_the_image_has_its_files_keeps_its_state_and_is_not_root(monkeypatch):
    environment = variables(" ".join(instructions("ENV")))
    assert f"deploy/one-host.yaml {environment['KVBATON_CONFIG']}" in instructions("COPY")
    settings = load(monkeypatch, DEPLOY / "one-host.yaml", environment)
    for path in (*kept_files(settings), Path(settings.api_key_file).expanduser(), Path(environment["HF_HOME"])):
        assert any(map(path.is_relative_to, json.loads(*instructions("VOLUME"))))
    assert instructions("EXPOSE") == [f"{settings.http_port} {settings.grpc_port}"]
    assert json.loads(*instructions("ENTRYPOINT")) + json.loads(*instructions("CMD")) == [
        *("tini", "--", "kvbaton", "serve")
    ]
    for stage in (DEPLOY / "Dockerfile").read_text().split("\nFROM ")[1:]:
        assert re.findall(r"(?m)^USER (\d+)", stage)[-1] == str(HEAD["securityContext"]["runAsUser"])

    included = set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["tool"]["importlinter"]["root_packages"], project["project"]["readme"], "pyproject.toml"}
    needed |= set(re.findall(r"/opt/kvbaton/([\w/]+\.sh)", str([instructions("RUN"), OBJECTS])))
    assert (needed - included, [name for name in included if not (ROOT / name).exists()]) == (set(), [])
    assert all(os.access(ROOT / name, os.X_OK) for name in needed if name.endswith(".sh"))


def test_the_manifest_agrees_with_its_settings(monkeypatch, tmp_path):
    environment = variables(" ".join(instructions("ENV"))) | {"KVBATON_PORT": "tcp://127.0.0.1:8000"}
    settings = load(monkeypatch, write_config_map(tmp_path), environment)
    TenantFile.read(tmp_path / Path(settings.tenant_file).name)
    (group,), (head,), (worker,) = RAY["workerGroupSpecs"], HEAD["containers"], WORKER["containers"]
    assert (RAY["rayVersion"], settings.expect_hosts) == (version("ray"), [str(1 + group["replicas"])])
    assert group["replicas"] == settings.prefill + settings.decode
    assert int(worker["resources"]["limits"]["nvidia.com/gpu"]) == settings.prefill_gpus == settings.decode_gpus

    ports = {port["name"]: port["containerPort"] for port in head["ports"]}
    served = [ports[port["targetPort"]] for port in BY_KIND["Service"]["spec"]["ports"]]
    assert served == [settings.http_port, settings.grpc_port]
    assert str(worker["ports"][0]["containerPort"]) == group["rayStartParams"]["node-manager-port"]

    for paths, kind in (
        ([settings.api_key_file, settings.token_source.removeprefix("file:")], "secret"),
        ([settings.tenant_file, environment["KVBATON_CONFIG"]], "configMap"),
        ([*kept_files(settings), environment["HF_HOME"]], "persistentVolumeClaim"),
    ):
        assert all(kind in volume_with(HEAD, path) for path in paths)
    assert all(volume_with(pod, "/dev/shm")["emptyDir"]["medium"] == "Memory" for pod in (HEAD, WORKER))
    grace = min(pod["terminationGracePeriodSeconds"] for pod in (HEAD, WORKER))
    assert settings.drain_seconds + STOP_SECONDS < int(worker["command"][-1]) < grace
    assert head["startupProbe"]["periodSeconds"] * head["startupProbe"]["failureThreshold"] > settings.join_seconds


async def test_the_probes_need_no_key_and_tell_alive_from_ready(start_cluster):
    cluster = await start_cluster(api_key=KEY)
    address, (head,) = cluster.router.record.http, HEAD["containers"]
    _, *health_check = json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2].replace("8000", address[10:]))

    async def passes():
        async with httpx.AsyncClient(base_url=f"http://{address}", trust_env=False) as http:
            paths = [head[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "readiness", "liveness")]
            probes = [(await http.get(path)).is_success for path in paths]
        return [*probes, await asyncio.to_thread(subprocess.call, [sys.executable, *health_check]) == 0]

    assert await passes() == [False, False, True, False]
    await cluster.add_worker("decode")
    assert await passes() == [True] * 4


def complaints(program, *arguments):
    done = subprocess.run([need_program(program), *arguments], capture_output=True, text=True, timeout=120)
    return done.returncode, (done.stdout + done.stderr).strip()


@pytest.mark.slow
def test_systemd_accepts_the_unit(tmp_path):
    installed_here = (DEPLOY / "kvbaton.service").read_text().replace("/opt/kvbaton/bin/kvbaton", KVBATON)
    (unit := tmp_path / "kvbaton.service").write_text(installed_here)
    assert complaints("systemd-analyze", "verify", unit) == (0, "")


@pytest.mark.slow
def test_linters_accept_the_dockerfile_and_the_pods_script():
    assert complaints("dockerfile-utils", "lint", "--json", DEPLOY / "Dockerfile") == (0, "[]")
    assert complaints("shellcheck", DEPLOY / "pod.sh") == (0, "")


@pytest.mark.slow
def test_the_manifest_fits_the_schemas_of_kubernetes(tmp_path):
    """KubeRay's own schema is in no package, so the objects inside the RayCluster are taken out and checked."""
    objects = [each for each in OBJECTS if each["kind"] != "RayCluster"]
    inner = [("Pod", HEAD), ("Pod", WORKER), ("Service", RAY["headGroupSpec"]["headService"]["spec"])]
    objects += [{"apiVersion": "v1", "kind": kind, "metadata": {"name": "inner"}, "spec": spec} for kind, spec in inner]
    (file := tmp_path / "objects.yaml").write_text(yaml.safe_dump_all(objects))
    status, output = complaints("kubernetes-validate", "--strict", file)
    assert (status, output.count(" passed for "), len(output.splitlines())) == (0, len(objects), len(objects)), output


@contextmanager
def running_pod(pod, folder, environment, wrapper=()):
    """Runs the pod's command from the checkout, with `folder` as its volume. Its output goes to `folder / output`."""
    _, _, script, *arguments = pod["containers"][0]["command"]
    environment |= {"HOME": str(folder), "XDG_STATE_HOME": str(folder)}
    environment |= {"PATH": f"{Path(KVBATON).parent}:{os.environ['PATH']}"}
    command = [*wrapper, script.replace("/opt/kvbaton", str(ROOT)), *arguments]
    with (folder / "output").open("w") as output:
        process = psutil.Popen(command, env=os.environ | environment, stdout=output, stderr=output, cwd=folder)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def names_of(processes):
    """Leaves out those that have ended since they were listed."""
    names = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            names[process] = process.name()
    return names


def named(parent, start):
    return [each for each, name in names_of(parent.children(recursive=True)).items() if name.startswith(start)]


@pytest.fixture
def local_ray():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        command = [sys.executable, "-c", _RUN_RAY, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ray:
            yield ray.stdout.readline().strip(), psutil.Process(ray.pid)


@pytest.mark.slow
def test_the_head_deploys_prints_its_logs_and_drains_on_sigterm(local_ray, tiny_model, redis_program, tmp_path):
    (ray_address, ray), (grpc, http, redis) = local_ray, (20051, 20080, 20379)  # below those that Ray is given
    settings = yaml.safe_load((file := write_config_map(tmp_path)).read_text())
    settings |= dict.fromkeys(("token_source", "prefill_gpus", "decode_gpus", "host"))
    settings |= {"model": str(tiny_model), "engine": "builtin", "dtype": "float32", "prefill": 0, "expect_hosts": 1}
    settings |= {"ray_address": ray_address, "grpc_port": grpc, "http_port": http, "redis_port": redis}
    settings |= {"api_key_file": "~/api-keys", "tenant_file": "~/tenants.yaml", "log_dir": f"{tmp_path}/kvbaton/logs"}
    file.write_text(yaml.safe_dump(settings | {"usage_file": str(tmp_path / "usage")}))
    (tmp_path / "api-keys").write_text(KEY)
    environment = {"KVBATON_CONFIG": str(file), "KUBERAY_GEN_RAY_START_CMD": "echo ray start --block --head"}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # all on loopback
    output = (tmp_path / "output").read_text

    with running_pod(HEAD, tmp_path, environment) as pod, Client(f"127.0.0.1:{grpc}", api_key=KEY) as client:
        soon(lambda: "kvbaton is ready" in output() or pod.poll() is not None, 180)
        assert pod.poll() is None, output()
        soon(lambda: list(names_of(pod.children()).values()) == ["tail"], 60)
        (worker,) = named(ray, "ray::Worker")
        stream = iter(client.generate([1, 2, 3], max_tokens=1000, **GREEDY))
        tokens = len(next(stream).token_ids)
        worker.suspend()  # so that the answer is sure to be open
        pod.terminate()
        soon(lambda: not any(each.laddr.port == http and not each.raddr for each in psutil.net_connections()), 60)
        worker.resume()
        assert tokens + sum(len(chunk.token_ids) for chunk in stream) == 1000
        assert pod.wait(60) == 0

    first, *lines = output().splitlines()
    logged = [json.loads(line) for line in lines if line.startswith("{")]
    assert (first, [line for line in lines if not line.startswith("{")]) == (
        "ray start --head",
        ["Stopped 4 processes"],
    )
    assert {line["source"].partition("-")[0] for line in logged} == {"serve", "supervisor", "redis0", "r0", "w0"}
    assert ("kvbaton.access" in [line["logger"] for line in logged], KEY in output()) == (True, False)


@pytest.mark.slow
def test_a_worker_pod_outlasts_its_worker_after_sigterm(tmp_path):
    if sys.platform != "linux" or os.geteuid():
        missing("a namespace of processes takes root, on Linux")
    shutil.copy(need_program("sleep"), tmp_path / "ray::WorkerActor")
    environment = {"KUBERAY_GEN_RAY_START_CMD": "./ray::WorkerActor 300 &"}
    with running_pod(WORKER, tmp_path, environment, ["unshare", "--pid", "--fork", "--mount-proc"]) as pod:
        (worker,), (script,) = soon(lambda: named(pod, "ray::")), pod.children()
        soon(lambda: script.terminate() or named(pod, "sleep"))
        assert (pod.poll(), worker.status()) == (None, psutil.STATUS_SLEEPING)
        worker.kill()
        pod.wait(20)
